#!/bin/bash
# Runs a test binary on Firecracker, its jailer and dm-crypt, in a VM whose emulated CPU can
# virtualise. The VM has no network device. Needs root.
#
# usage: run.sh BULKHEAD TEST_BINARY [ARGUMENT...]

set -euo pipefail

bulkhead=$1
tests=$2
shift 2
here=$(dirname "$0")
deadline=${BULKHEAD_LAB_DEADLINE:-6h}

fail() {
    echo "lab: $1" >&2
    exit 1
}

firecracker=$(command -v firecracker) || fail "firecracker is not on PATH"
jailer=$(command -v jailer) || fail "jailer is not on PATH"
images=$("$bulkhead" prepare --vmm qemu)
lab=$("$here/prepare.sh")

# One disk brings the programs and images in, and then holds the tests' data.
work=$(mktemp -d /var/tmp/bulkhead-lab.XXXXXX)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/disk/bin" "$work/disk/cache"
cp "$here/init.sh" "$work/disk"
cp "$bulkhead" "$work/disk/bin/bulkhead"
cp "$firecracker" "$jailer" "$work/disk/bin"
cp "$tests" "$work/disk/bin/tests"
# The benchmarks do without it.
vault=$(dirname "$tests")/../../vault/bin/vault
[[ ! -e $vault ]] || cp "$vault" "$work/disk/bin"
xargs --delimiter='\n' cp --archive --target-directory="$work/disk/cache" <<<"$images"
{
    for setting in "${!BULKHEAD_TEST_@}" "${!BULKHEAD_LOG@}" "${!RUST_TEST_@}"; do
        echo "export $setting=${!setting@Q}"
    done
    echo "export BULKHEAD_CACHE_DIR=/lab/cache BULKHEAD_TEST_BINARY=/lab/bin/bulkhead"
    echo "BULKHEAD_TEST_VMM=firecracker tests ${*@Q}"
} >"$work/disk/command"
mkfs.ext4 -q -T largefile -O ^has_journal,^metadata_csum,uninit_bg -d "$work/disk" "$work/disk.ext4" 64G >/dev/null
rm -r "$work/disk"

# The root disk is NVMe because the kernel has that driver built in.
# Emulation is slow at bytewise string copies (erms), at a fifth level of page tables, and at
# translating each program again for every random address.
# The first CPU stays idle. Whenever any CPU restores its FPU, QEMU's `cpu_clear_ignne` rewrites,
# without a lock, the flags in which the first keeps its AMD-V state.
qemu=$lab/qemu/usr
failure=
timeout --foreground "$deadline" "$qemu/bin/qemu-system-x86_64" -L "$qemu/share/qemu" -L "$qemu/share/seabios" \
    -M q35 -accel tcg -cpu max,erms=off,la57=off -smp 3 -m 6G -nodefaults -nic none -display none -no-reboot \
    -kernel "$lab/vmlinuz" \
    -append "root=/dev/nvme0n1 rw init=/init console=ttyS0 panic=-1 mitigations=off norandmaps init_on_alloc=0 isolcpus=0" \
    -drive "file=$lab/root.ext4,format=raw,if=none,id=root,snapshot=on" -device nvme,drive=root,serial=root \
    -drive "file=$work/disk.ext4,format=raw,if=virtio,cache=unsafe,discard=unmap" \
    -serial "file:$work/console" -serial stdio -serial "file:$work/status" </dev/null | tee "$work/output" ||
    failure="QEMU failed, or the deadline of $deadline passed"
[[ -z $failure ]] || echo "lab: $failure" >&2

status=$(tr -cd 0-9 <"$work/status")
[[ $status == 0 ]] && exit
[[ -n $status ]] || tail -n 40 "$work/console" >&2

# QEMU's emulation of AMD-V now and then resets the lab without a word, crashes its kernel, or kills
# a guest. Such a run gets a fresh VM; a steady fault of ours fails every one.
has_crashed() {
    [[ -z $status && -z $failure ]] ||
        grep -qE 'Kernel panic|the last VM to die|a template did not boot' "$work/console" "$work/output"
}

attempt=${LAB_ATTEMPT:-1}
if ((attempt < 5)) && has_crashed; then
    echo "lab: a kernel crashed under the emulator in attempt $attempt of 5;" \
        "the tests that have not passed run again" >&2
    mapfile -t passed < <(sed -nE 's/^test (\S+) \.\.\. (\x1b\[32m)?ok\b.*/--skip=\1/p' "$work/output")
    rm -rf "$work"
    LAB_ATTEMPT=$((attempt + 1)) exec "$0" "$bulkhead" "$tests" "$@" "${passed[@]}"
fi
[[ -n $status ]] || fail "the VM ended before the tests did; above is the end of its console"
exit "$status"
