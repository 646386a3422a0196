#!/bin/bash
# Makes bundles, and installs, upgrades and restores from them in VMs that have no network device.
#
# usage: run.sh BULKHEAD

set -euo pipefail

binary=$(realpath "$1")
cd "$(dirname "$0")/../.."
type firecracker jailer >/dev/null
export BULKHEAD_CACHE_DIR=${BULKHEAD_CACHE_DIR:-/var/cache/bulkhead}
lab=$BULKHEAD_CACHE_DIR/minimal-$(cat tests/bundle/image.sh packaging/recipes/common.sh | sha256sum | head -c 16)
qemu=$(packaging/as-root.sh tests/lab/prepare.sh)/qemu/usr
work=$(mktemp -d /var/tmp/bulkhead-bundle-test.XXXXXX)
# shellcheck source=tests/bundle/vm.sh
source tests/bundle/vm.sh
# shellcheck source=tests/bundle/bundles.sh
source tests/bundle/bundles.sh
trap 'pull_the_plug; rm -rf "$work"' EXIT

steps() {
    local step
    for step; do
        echo "[$SECONDS s] $step"
        in_vm "/stick/steps.sh $step" && continue
        in_vm "journalctl --lines=60 --unit='bulkhead*'"
        exit 1
    done
}

if [[ ! -d $lab ]]; then
    echo "Preparing a minimal Debian. This happens once."
    # shellcheck disable=SC2016
    packaging/as-root.sh sh -ec 'rm -rf "$1.partial"; mkdir -p "$1.partial"; "$0" "$1.partial"; mv "$1.partial" "$1"' \
        tests/bundle/image.sh "$lab"
fi
make_bundles
flip_bytes
cp tests/bundle/steps.sh "$work/stick"
make_stick

new_machine
power_on
steps verify_with_stock_tools refuse_bad_input install_despite_an_interruption sign_in run_sandboxes
power_off
power_on
steps come_back_after_a_reboot back_up roll_back_a_broken_upgrade upgrade_under_a_new_key uninstall_and_keep_the_data
power_off

new_machine
power_on
steps verify_with_stock_tools restore_on_an_empty_machine uninstall_and_delete_the_data install_server_and_node_apart \
    install_a_further_server
echo "[$SECONDS s] Every step passed."
