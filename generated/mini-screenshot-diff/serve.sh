#!/usr/bin/env bash
# Written by expspec 0.1.0. Serves the trained model on loopback; `expspec serve` tests the same server.
#
#   [PORT=8000] bash serve.sh MODEL_FOLDER
#
# Serving code paths are relative to the spec's folder: start there, or set EXPSPEC_ROOT to it.
set -euo pipefail

if [[ $# != 1 || ! -d $1 || ! ${PORT:-1} =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: [PORT=8000] bash $0 MODEL_FOLDER" >&2
  exit 2
fi
model=$(CDPATH='' cd -- "$1" && pwd)
if [[ ! -f $model/config.json ]]; then
  echo "$1 is not a full model. Merge the adapter first: expspec merge RUN_DIR --out FOLDER" >&2
  exit 2
fi
host=127.0.0.1
port=${PORT:-8000}
cd -- "${EXPSPEC_ROOT:-.}"

export HF_HUB_DISABLE_TELEMETRY=1
export PYTHONDONTWRITEBYTECODE=1
export VLLM_HOST_IP=127.0.0.1
export VLLM_NO_USAGE_STATS=1
export HF_HUB_OFFLINE=1
export CUDA_VISIBLE_DEVICES=''

exec transformers serve "$model" --host "$host" --port "$port" --device cpu
