#!/bin/bash
# Makes DIR/debian.tar, a root filesystem like that of Debian's container image, unless it is there.
#
# usage: install-debian.sh DIR

[[ ! -e $1/debian.tar ]] || exit 0
# shellcheck source=packaging/recipes/common.sh
source "$(dirname "$0")/../packaging/recipes/common.sh"

bootstrap --variant=minbase
forget_host
tar -C "$root" --numeric-owner -cf "$out/debian.partial" .
mv "$out/debian.partial" "$out/debian.tar"
