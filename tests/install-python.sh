#!/bin/bash
# Makes DIR/bin/python, with the packages that some of the tests need.
#
# usage: install-python.sh REQUIREMENTS DIR

set -euo pipefail

if cmp -s "$1" "$2/requirements.txt"; then
    exit
elif ! python3 -m venv --clear "$2"; then
    echo "The tests need Python 3.10 or later, with \`venv\` (Debian's python3-venv)." >&2
    exit 1
fi
echo "Installing $1 from PyPI into $2"
"$2/bin/pip" install --quiet --disable-pip-version-check --requirement "$1"
cp "$1" "$2/requirements.txt"
