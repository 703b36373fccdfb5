#!/usr/bin/env bash
# Builds a development environment, with Megatron for the CPU:  setup_venv.sh FOLDER [PYTHON_VERSION [REQUIREMENT...]]
# By default it takes Python 3.12, which current Megatron needs, and 3.11 where there is no 3.12.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$1
versions=${2:-3.12 3.11}

find_python() {
  local version candidate
  for version in $versions; do
    # A pyenv shim may be on PATH and still refuse to run, so each candidate is tried.
    for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
      if "$candidate" -c 'import ensurepip' 2>/dev/null; then
        echo "$candidate"
        return
      fi
    done
  done
  echo "Found no Python ${versions// / or } with the venv module, on PATH or under pyenv. Install one." >&2
  return 1
}

if [ ! -x "$folder/bin/python" ]; then
  python=$(find_python)
  "$python" -m venv "$folder"
fi
echo "Installing into $folder ($("$folder/bin/python" --version)). The first time, this takes a few minutes."
"$folder/bin/python" -m pip install --quiet --editable '.[test,lint]' "${@:3}"
PIP_QUIET=1 "$folder/bin/python" -m lora_bridge.rehearsal.install
