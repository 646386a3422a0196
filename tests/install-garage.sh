#!/bin/bash
# Makes DIR/bin/garage, the S3 server that the tests start: the `garage` on PATH, or else
# conda-forge's build.
#
# usage: install-garage.sh DIR

set -euo pipefail

if [[ -x $1/bin/garage ]] || command -v garage >/dev/null; then
    exit
elif ! command -v micromamba >/dev/null; then
    echo "The tests need an S3 server. Put \`garage\` 2 on PATH, or \`micromamba\` to have it installed." >&2
    exit 1
fi
echo "Installing Garage from conda-forge into $1"
micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge 'garage>=2.2,<3'
