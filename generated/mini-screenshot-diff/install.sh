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

# Run a command that downloads. If EXPSPEC_RETRY_PAUSES lists seconds to wait, try again after a network error, and
# return 75 if it lasts. pip reports an index that is down as a missing package, and only its log has the cause.
retrying() {
  local pauses=${EXPSPEC_RETRY_PAUSES:-} pause log code
  local network='(Connection|Protocol|Proxy)Error|(Read|Connect)Timeout|IncompleteRead|too many (429|5..) error'
  network+='|HTTP error (429|5..)|: (429 Client|5.. Server) Error|Connection timed out|incomplete-download'
  network+='|error sending request|status (client error \(429|server error)'
  network+='|Could not resolve host|Failed to connect to|returned error: (429|5..)|early EOF'
  if [[ -z $pauses ]]; then
    "$@"
    return
  fi
  for pause in ${pauses//[^0-9]/ } last; do
    log=$(mktemp) code=0
    { PIP_LOG=$log "$@" 2>&1 >&3 | tee -a "$log" >&2; } 3>&1 || code=$?
    if [[ $code == 0 ]] || ! grep -qaE "$network" "$log"; then
      rm -f "$log"
      return "$code"
    fi
    rm -f "$log"
    [[ $pause != last ]] || break
    echo "The install met a network error. Retrying in $pause s." >&2
    sleep "$pause"
  done
  echo 'The install cannot reach its packages. This is no verdict on the experiment.' >&2
  return 75
}

is_installed() { [[ $("$python" -P -m expspec --version 2>/dev/null) == 'expspec 0.1.0' ]]; }
add() {
  if "$python" -m pip --version >/dev/null 2>&1; then
    retrying "$python" -m pip install "$@"
  else
    retrying uv pip install --python "$python" "$@"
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
