# shellcheck shell=bash
# A VM from image.sh, with no network device. $lab has its image, $work its files, and $qemu the
# lab's emulator.
# Like a USB stick, $work/stick.ext4 is the only way in or out besides the serial ports.

: "${lab:?}" "${work:?}" "${qemu:?}"

make_stick() {
    mkfs.ext4 -q -F -T largefile -O ^has_journal,^metadata_csum,uninit_bg -d "$work/stick" "$work/stick.ext4" 16G >/dev/null
}

new_machine() {
    cp --sparse=always "$lab/root.ext4" "$work/root.ext4"
}

# tests/lab/run.sh explains the options.
power_on() {
    rm -f "$work"/port.{in,out}
    mkfifo "$work"/port.{in,out}
    "$qemu/bin/qemu-system-x86_64" -L "$qemu/share/qemu" -L "$qemu/share/seabios" \
        -M q35 -accel tcg -cpu max,erms=off,la57=off -smp 3 -m 6G -nodefaults -nic none -display none -no-reboot \
        -kernel "$lab/vmlinuz" \
        -append "root=/dev/nvme0n1 rw console=ttyS0 panic=-1 mitigations=off norandmaps init_on_alloc=0 isolcpus=0 systemd.mask=serial-getty@ttyS0.service" \
        -drive "file=$work/root.ext4,format=raw,if=none,id=root,cache=unsafe" -device nvme,drive=root,serial=root \
        -drive "file=$work/stick.ext4,format=raw,if=virtio,cache=unsafe" \
        -serial "file:$work/console" -serial "pipe:$work/port" -pidfile "$work/pid" </dev/null &
    await_status
    in_vm 'udevadm wait /dev/vda && mount /dev/vda /stick'
}

power_off() {
    echo 'systemctl poweroff' >"$work/port.in"
    timeout 20m tail --pid="$(cat "$work/pid")" --follow /dev/null
}

pull_the_plug() {
    [[ ! -e $work/pid ]] || kill "$(cat "$work/pid")"
}

in_vm() {
    echo "$1" 1<>"$work/port.in"
    await_status
}

# Passes a command's output on, and returns its status.
await_status() {
    local line deadline=$((SECONDS + 1800))
    while ((SECONDS < deadline)); do
        if IFS= read -r -t 5 line; then
            [[ $line != *'=== '+([0-9]) ]] || return "${line##*=== }"
            echo "    $line"
        elif [[ ! -e $work/pid ]]; then
            break
        fi
    done <>"$work/port.out"
    tail -n 30 "$work/console" >&2
    echo "The VM has ended or hangs; above is the end of its console." >&2
    return 1
}
