#!/bin/bash
# Makes the OCI layout `oci` in the current directory, with the tags `amd64` and `arm64`.
# Without a root filesystem it is as bare as Alpine: BusyBox, with no bash and no certificates.
#
# usage: bake.sh [ROOT.tar]

set -euo pipefail

root=${1:-root.tar}
if (($# == 0)); then
    mkdir -p root/{bin,etc}
    cp /bin/busybox root/bin/
    for applet in $(/bin/busybox --list); do
        [[ $applet == busybox ]] || ln -s busybox "root/bin/$applet"
    done
    echo root:x:0:0::/root:/bin/sh >root/etc/passwd
    echo root:x:0: >root/etc/group
    tar -C root -cf "$root" .
fi

mkdir -p {lower,upper}/srv/app
echo old | tee lower/srv/app/{kept,gone} >/dev/null
echo new >upper/srv/app/kept
touch upper/srv/app/.wh.gone

umoci init --layout oci
umoci new --image oci:amd64
umoci raw add-layer --image oci:amd64 "$root"
for layer in lower upper; do
    tar -C $layer --owner=4321 --group=8765 --numeric-owner -cf $layer.tar srv
    umoci raw add-layer --image oci:amd64 $layer.tar
done
umoci config --image oci:amd64 --architecture amd64 --os linux --config.user 4321:8765 --config.workingdir /srv/app \
    --config.env A=1 --config.env B=1 --config.env C=1
umoci config --image oci:amd64 --tag arm64 --architecture arm64
