#!/usr/bin/env bash
# Installs expspec 0.1.0 and requirements.txt into the Python that EXPSPEC_PYTHON names, or into python3.
#
#   bash install.sh [WHEEL | CLONE | git+URL@COMMIT]
#
# expspec is not on PyPI: never install it by its name. `expspec compile --wheel` puts a wheel of the installed expspec
# into the bundle, and this script then needs no argument. Without internet, set PIP_NO_INDEX=1 and point
# PIP_FIND_LINKS at a folder that `pip download` has filled.
set -euo pipefail

refuse() {
  printf '%s\n' "$@" >&2
  exit 2
}

bundle=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
python=${EXPSPEC_PYTHON:-python3}
origin=''
[[ ! -f $bundle/expspec-0.1.0-py3-none-any.whl ]] || origin=$bundle/expspec-0.1.0-py3-none-any.whl
origin=${1:-$origin}

is_installed() { [[ $("$python" -P -m expspec --version 2>/dev/null) == 'expspec 0.1.0' ]]; }
add() {
  if "$python" -m pip --version >/dev/null 2>&1; then
    "$python" -m pip install "$@"
  else
    uv pip install --python "$python" "$@"
  fi
}

if [[ -z $origin ]]; then
  is_installed || refuse "$python lacks expspec 0.1.0, which is not on PyPI." \
    'Compile with --wheel, or give this script a wheel, a clone, or git+URL@COMMIT.'
  add -r "$bundle/requirements.txt"
else
  [[ -e $origin || $origin =~ ^[a-z+]+:// ]] || refuse "$origin is not a file, folder or URL."
  [[ ! -e $origin || $origin == /* ]] || origin=$PWD/$origin
  add --force-reinstall --no-deps "$origin"
  add -r "$bundle/requirements.txt" "$origin"
  is_installed || refuse "$origin is not expspec 0.1.0, which compiled this bundle."
fi
