#!/bin/bash
# Makes the offline bundle. docs/bundle.md describes it, and the variables that steer this script.
#
# usage: make.sh BINARY OUTPUT_DIRECTORY

# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../common.sh"

as_root=$packaging/as-root.sh
stage=$work/stage
# An empty cache, unless one is named, so that the bundle has Debian's latest updates.
export BULKHEAD_CACHE_DIR=${BULKHEAD_CACHE_DIR:-$work/cache}

choose_signing_key() {
    if [[ -z ${SIGNING_KEY:-} ]]; then
        SIGNING_KEY=${CARGO_TARGET_DIR:-$checkout/target}/development-signing-key.pem
        mkdir -p "$(dirname "$SIGNING_KEY")"
        [[ -e $SIGNING_KEY ]] || openssl genpkey -algorithm ed25519 -out "$SIGNING_KEY"
        echo "SIGNING_KEY is not set, so this bundle gets the development key $SIGNING_KEY."
    fi
    openssl pkey -in "$SIGNING_KEY" -passin pass: -pubout -out "$work/signing-key.pub"
}

# Prints the directory that has Firecracker, or nothing.
find_firecracker() {
    if [[ -n ${FIRECRACKER_DIR:-} ]]; then
        [[ $FIRECRACKER_DIR == none ]] || realpath --canonicalize-existing "$FIRECRACKER_DIR"
    else
        "$as_root" "$binary" bundle fetch-firecracker || dirname "$(command -v firecracker)" | grep -vx '\.' || true
    fi
}

add_firecracker() {
    local program file
    for program in firecracker jailer; do
        file=$1/$program
        [[ -e $file ]] || file=$(echo "$1/$program"-v*-x86_64)
        install -D "$file" "$stage/firecracker/$program"
    done
    if ldd "$stage/firecracker/firecracker" 2>/dev/null | grep -q '=>'; then
        echo "The jailer needs a statically linked Firecracker, which the one in $1 is not." >&2
        exit 1
    fi
    "$stage/firecracker/firecracker" --version | sed -n '1s/^Firecracker v//p' >"$stage/firecracker/version"
    # Firecracker is under Apache-2.0 too. A release has its own copy, and its notices.
    install -D -m644 "$checkout/LICENSE" "$stage/licences/firecracker/LICENSE"
    find "$1" -maxdepth 2 -type f \( -path "$1/licences/*" -o -path "$1/NOTICE" -o -path "$1/THIRD-PARTY" \) \
        -exec install -m644 --target-directory="$stage/licences/firecracker" {} +
}

add_images() {
    mkdir "$stage/images"
    "$as_root" "$binary" prepare --vmm qemu | xargs --delimiter='\n' ln --symbolic --target-directory="$stage/images"
}

add_packages() {
    mkdir "$stage/packages"
    "$packaging/bundle/packages.sh" "$stage/packages"
}

add_sdks() {
    "$packaging/bundle/sdks.sh" "$stage" >"$work/sdks"
}

# Prints "WHERE NAME VERSION ARCHITECTURE" for each Debian package in the bundle.
debian_packages() {
    local disk name
    # shellcheck disable=SC2016 # These are awk's fields.
    local fields='/^Package:/ { name = $2 } /^Version:/ { version = $2 } /^Architecture:/ { architecture = $2 }
        /^$/ { print where, name, version, architecture }'
    awk -v where=host "$fields" "$stage/packages/Packages"
    for disk in "$stage"/images/*/disk.ext4; do
        name=$(basename "$(dirname "$disk")")
        debugfs -R 'cat /var/lib/dpkg/status' "$disk" 2>/dev/null | awk -v where="template:${name%-*}" "$fields"
    done
    grep --text --only-matching --perl-regexp 'Linux version \K\S+ .* Debian \d\S+(?= \(\d{4}-)' \
        "$stage"/images/kernel-*/vmlinux | awk 'END { print "guest-kernel", "linux-image-" $1, $NF, "amd64" }'
}

add_licences_and_sbom() {
    install -D -m644 "$checkout/LICENSE" "$stage/licences/bulkhead.txt"
    install -m644 "$packaging/bundle/licences.md" "$stage/licences/README.md"
    install -m644 /usr/share/common-licenses/GPL-2 "$stage/licences/linux.txt"
    linked_crates >"$work/crates.json"
    crate_licences "$work/crates.json" >"$stage/licences/rust-crates.txt"
    debian_packages >"$work/debian"
    jq --from-file "$packaging/bundle/sbom.jq" --arg version "$version" --rawfile debian "$work/debian" \
        --rawfile sdks "$work/sdks" \
        --arg firecracker "$(cat "$stage/firecracker/version" 2>/dev/null)" "$work/crates.json" >"$stage/sbom.cdx.json"
}

choose_signing_key
install_program "$stage" site-functions
firecracker=$(find_firecracker)
[[ -z $firecracker ]] || add_firecracker "$firecracker"
add_images
add_packages
add_sdks
add_licences_and_sbom
cp --recursive "$checkout"/{README.md,LICENSE,docs} "$stage"
cp --recursive "$packaging"/{systemd,monitoring,bulkhead.toml} "$stage"

bundle=$dist/bulkhead-$version.tar
fingerprint=$("$binary" bundle pack "$stage" --signing-key "$SIGNING_KEY" --output "$bundle")
cp "$work/signing-key.pub" "$dist"
echo "Made $bundle ($(du --human-readable "$bundle" | cut -f1))."
echo "Send the fingerprint of $dist/signing-key.pub by another route: $fingerprint"
[[ -n $firecracker ]] ||
    echo "This is an EVALUATION bundle: without Firecracker, sandboxes are emulated, which is no security boundary."
