# shellcheck shell=bash
# Sourced by the other scripts: makes a virtual environment with this checkout installed, and activates it.

cd "$(dirname -- "${BASH_SOURCE[0]}")/.." || exit

# usage: environment EXTRAS
environment() {
  local folder=${EXPSPEC_VENV:-.venv} stamp
  stamp=$folder/.installed-$1
  [[ -x $folder/bin/python ]] || "${PYTHON:-python3}" -m venv "$folder"
  # shellcheck disable=SC1091
  source "$folder/bin/activate"
  if ! cat pyproject.toml constraints.txt | cmp -s - "$stamp"; then
    echo "Installing expspec[$1] into $folder ..." >&2
    python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable ".[$1]"
    cat pyproject.toml constraints.txt >"$stamp"
  fi
}
