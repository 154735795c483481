#!/bin/sh
# Create an empty .venv in the working directory. Usage: create_venv.sh VERSION PYTHON
# VERSION is the required major.minor version. PYTHON is an interpreter of any version.
set -eu
version=$1
python=$2

# Only an environment that make created is replaced. Releases up to 0.4.0 created a conda one.
if [ -e .venv ] && [ ! -e .venv/.created-by-make ] && [ ! -d .venv/conda-meta ]; then
    echo "error: .venv was not created by make. Move or delete it." >&2
    exit 1
fi

# Some distributions package ensurepip, which venv requires, separately from the interpreter.
is_usable() {
    "$1" -c "import ensurepip, sys; sys.exit(not sys.version.startswith('$version.'))" 2>/dev/null
}

# The previous .venv may be first on PATH, and is about to be deleted.
get_base_executable() {
    "$1" -c "import sys; print(sys._base_executable)"
}

interpreter=.bootstrap/python/bin/python$version
if is_usable "$python"; then
    interpreter=$(get_base_executable "$python")
elif is_usable "python$version"; then
    interpreter=$(get_base_executable "python$version")
elif ! is_usable "$interpreter"; then
    echo "Python $version was not found. Installing it from conda-forge into .bootstrap."
    "$python" -m venv --clear .bootstrap/installer
    .bootstrap/installer/bin/python -m pip install --quiet py-rattler
    .bootstrap/installer/bin/python "$(dirname "$0")/install_python.py" "$version" .bootstrap/python
    rm -rf .bootstrap/installer
fi

rm -rf .venv
mkdir .venv
touch .venv/.created-by-make
"$interpreter" -m venv .venv
