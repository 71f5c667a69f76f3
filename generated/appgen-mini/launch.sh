#!/usr/bin/env bash
# Written by expspec 0.1.0 for the experiment with digest c0ef72362eeae372c5c493cec5884fb0d463b483a47237774ffa5498ae9f5991.
#
#   bash launch.sh RUN_DIR [--resume]
#
# Checks every pin, trains, and verifies; the exit code is the verdict. SIGTERM saves a checkpoint and stops.
set -euo pipefail

refuse() {
  printf '%s\n' "$@" >&2
  exit 2
}

if [[ $# -lt 1 || $# -gt 2 || ${2:---resume} != --resume || -z $1 || $1 == --* ]]; then
  refuse "usage: bash $0 RUN_DIR [--resume]"
fi
bundle=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
run_dir=$1
[[ $run_dir == /* ]] || run_dir=$PWD/$run_dir
export EXPSPEC_NODE_RANK=0

export HF_HUB_DISABLE_TELEMETRY=1
export PYTHONDONTWRITEBYTECODE=1
export TOKENIZERS_PARALLELISM=false
export CUDA_VISIBLE_DEVICES=''
cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > 1 ? cores / 1 : 1))}

python=${EXPSPEC_PYTHON:-python3}
if [[ -z ${EXPSPEC_PYTHON:-} ]] && program=$(command -v expspec) && [[ -x ${program%/*}/python ]]; then
  python=${program%/*}/python
fi
"$python" -P -c 'import expspec' 2>/dev/null ||
  refuse "$python has no expspec. Run this bundle's install.sh, or set EXPSPEC_PYTHON to another Python."

# Wait for a background command. Bash would not run traps during a foreground one.
await() {
  child=$!
  while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done
  status=0
  wait "$child" || status=$?
}

# Once the run is prepared, a file asks every rank to save at the next step and stop.
child='' prepared='' stopping=''
ask_to_stop() {
  stopping=1
  if [[ $prepared ]]; then
    : >>"$run_dir/stop-requested"
  elif [[ $child ]]; then
    kill "$child" 2>/dev/null || true
  fi
}
trap ask_to_stop TERM
trap 'ask_to_stop; trap "kill -QUIT \$child" INT' INT

verdict() {
  [[ ${EXPSPEC_VERIFY:-1} == 1 ]] || exit 0
  echo 'Verifying the run.' >&2
  exec "$python" -P -m expspec verify "$bundle" "$run_dir"
}

prepare() {
  "$python" -P -m expspec.runtime.prepare "$bundle" "$run_dir" "$@" >&2 &
  await
  [[ $status != 10 ]] || verdict
  if [[ $status != 0 && $stopping ]]; then
    echo 'The job was stopped before it started.' >&2
    exit 3
  fi
  [[ $status == 0 ]] || exit "$status"
  prepared=1
  [[ -z $stopping ]] || ask_to_stop
}

prepare "${@:2}"

# The run has its own copy of the bundle, which no later compile can change.
bundle=$run_dir/bundle
# With a world size of 1, `accelerate launch` is not needed.
(
  trap '' TERM INT
  exec "$python" -P -m expspec.runtime.node "$run_dir" \
    "$python" "$bundle/train.py" "$run_dir"
) >&2 &
await

verdict
