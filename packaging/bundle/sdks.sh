#!/bin/bash
# E2B's SDKs with their dependencies, as PyPI and npm have them, at the versions that the tests use.
# Fills STAGE/sdks and STAGE/licences/sdks.txt, and prints "REGISTRY NAME VERSION LICENCE" for each package.
#
# usage: sdks.sh STAGE

set -euo pipefail
shopt -s inherit_errexit nullglob
umask 022

readonly PYTHONS=(3.11 3.12 3.13 3.14)
tested=$(realpath "$(dirname "$0")/../../tests/sdk")
stage=$(realpath "${1:?usage: $0 STAGE}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$stage"/{licences,sdks/python,sdks/npm/aliases}
: >"$stage/licences/sdks.txt"

# Takes the registry, name, version and licence of the package that is unpacked in $work/package.
record() {
    echo "$*"
    {
        printf '\n======== %s %s (%s): %s\n\n' "$2" "$3" "$1" "$4"
        find "$work/package" -type f -regextype egrep -iregex '.*/(licen[cs]e|copying|notice)[^/]*' -exec cat {} +
    } >>"$stage/licences/sdks.txt"
    rm -r "$work/package"
}

add_wheels() {
    local version wheel platforms=(--platform=manylinux{2014,_2_{17..28}}_x86_64)
    python3 -m venv "$work/venv"
    for version in "${PYTHONS[@]}"; do
        "$work/venv/bin/pip" download --quiet --disable-pip-version-check --dest "$stage/sdks/python" \
            --only-binary=:all: --python-version="$version" "${platforms[@]}" \
            --constraint "$tested/requirements.txt" e2b e2b-code-interpreter >&2
    done
    field() {
        sed --quiet "/^\r\?$/q; s/^$1: \([^\r]*\).*/\1/p" "$work"/package/*.dist-info/METADATA | head -1
    }
    for wheel in "$stage"/sdks/python/*.whl; do
        python3 -m zipfile --extract "$wheel" "$work/package"
        record pypi "$(field Name | tr A-Z_. a-z--)" "$(field Version)" \
            "$(field 'License-Expression' | grep . || field License | grep . || field 'Classifier: License.* :')"
    done
}

add_tarballs() {
    local folder name version integrity licence file
    jq --raw-output '.packages | to_entries[] | select(.key != "") | (.key | sub("^node_modules/"; "")) as $folder
        | "\($folder) \(.value | "\(.name // $folder) \(.version) \(.integrity) \(.license)")"' \
        "$tested/package-lock.json" >"$work/locked"
    while read -r folder name version integrity licence; do
        file=$work/$(cd "$work" && npm pack --silent "$name@$version" </dev/null)
        if [[ sha512-$(openssl dgst -sha512 -binary "$file" | base64 --wrap=0) != "$integrity" ]]; then
            echo "$name $version is not what package-lock.json says." >&2
            exit 1
        fi
        mkdir "$work/package"
        tar --extract --file "$file" --directory "$work/package" --no-same-owner
        record npm "$name" "$version" "$licence"
        # A second version of a package goes by another name, which its own file does not tell.
        if [[ $folder == "$name" ]]; then
            install -m644 "$file" "$stage/sdks/npm"
        else
            install -m644 "$file" "$stage/sdks/npm/aliases/$folder.tgz"
        fi
    done <"$work/locked"
}

add_wheels
add_tarballs
