#!/bin/bash
# Runs tests or benchmarks that `make` has prepared. cargo runs as the caller, and what it built as root.
#
# usage: run.sh short|long|firecracker|firecracker-short|soak|bench|bench-firecracker|prepare-lab [FILTER...]

set -euo pipefail

mode=$1
shift
cd "$(dirname "$0")/.."
target=$(realpath "${CARGO_TARGET_DIR:-target}")
as_root=$PWD/packaging/as-root.sh
runner="'$as_root'"
profile=debug
[[ $mode != bench* && $mode != soak ]] || profile=release
export BULKHEAD_TEST_BINARY=$target/$profile/bulkhead

run() {
    cargo --config "target.'cfg(all())'.runner = [$runner]" "$1" --locked "${@:2}"
}

has_kvm() {
    grep -qwE 'vmx|svm' /proc/cpuinfo && [[ -e /dev/kvm ]]
}

has_firecracker() {
    type firecracker jailer &>/dev/null
}

listed_in() {
    grep '^[a-z]' "$1"
}

use_firecracker() {
    if has_kvm; then
        echo "This host has KVM, so Firecracker runs directly."
        export BULKHEAD_TEST_VMM=firecracker
    else
        echo "This host has no KVM, so Firecracker runs in the lab VM."
        runner+=", '$PWD/tests/lab/run.sh', '$BULKHEAD_TEST_BINARY'"
    fi
}

# Each test runs VMs, and an appliance admits only so many.
cores=$(nproc)
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$((cores < 4 ? cores : 4))}

mapfile -t long < <(listed_in tests/long.txt)

case $mode in
short)
    if (($# == 0)); then
        echo "\`make test-long\` runs the ${#long[@]} tests in tests/long.txt."
        echo "\`make test-cluster\`, \`make test-previous\`, \`make soak\` and \`make bench\` run the others that are filtered out."
        set -- "${long[@]/#/--skip=}" --skip=cluster::faults:: --skip=previous:: --skip=soak:: --skip=benchmark::
    fi
    run test --workspace --no-fail-fast -- "$@"
    ;;
long)
    run test --workspace --test product -- --exact "${long[@]}"
    ;;
soak)
    ! has_kvm || use_firecracker
    RUST_TEST_THREADS=1 run test --workspace --test product -- --nocapture "${@:-soak::}"
    ;;
prepare-lab)
    has_kvm || ! has_firecracker || "$as_root" tests/lab/prepare.sh >/dev/null
    ;;
firecracker-short)
    if ! has_kvm && ! has_firecracker; then
        echo "SKIPPED the tests on Firecracker: \`firecracker\` and \`jailer\` are not on PATH."
        exit
    elif ! has_kvm && (($# == 0)); then
        mapfile -t selection < <(listed_in tests/lab/short.txt)
        set -- --exact "${selection[@]}"
        export BULKHEAD_LAB_DEADLINE=${BULKHEAD_LAB_DEADLINE:-20m}
    fi
    ;&
firecracker)
    use_firecracker
    # These need the checkout, its tools or rsyslog, which the lab VM does not have.
    run test --workspace --test product -- --skip browser:: --skip bundle:: --skip sign_in:: --skip rsyslog \
        --skip connectors::gitea:: --skip images:: --skip mcp:: --skip sdk:: --skip cluster:: --skip previous:: \
        --skip soak:: "$@"
    ;;
bench | bench-firecracker)
    # Naming `bulkhead` keeps the features of the release build, so its crates are not compiled again.
    # The nodes of `placement` are simulated, so it needs no VM.
    if [[ $mode == bench ]] && [[ $# == 0 || " $* " == *" placement "* ]]; then
        run test --release --package bulkhead --package bulkhead-server --lib -- --nocapture benchmark::placement
        [[ $* != placement ]] || exit 0
    fi
    if [[ $mode == bench-firecracker ]] || has_kvm; then
        use_firecracker
    fi
    # The lab VM has neither Squid nor the time for a long history, and those figures involve no VM.
    if [[ $mode == bench-firecracker && $# == 0 ]]; then
        set -- memory starts calls snapshots
    fi
    run bench --package bulkhead --package bulkhead-tests --bench bench -- "$@"
    ;;
*)
    echo "unknown mode $mode" >&2
    exit 2
    ;;
esac
