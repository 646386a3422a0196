#!/bin/bash
# A flat apt repository with all that a Debian 12 host may lack, and a list of what each role needs.

# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../recipes/common.sh"

echo age ca-certificates curl jq libcryptsetup12 passwd >"$out/common.list"
echo postgresql >"$out/database.list"
echo btrfs-progs e2fsprogs kmod nftables >"$out/node.list"
echo fuse3 qemu-system-x86 >"$out/emulation.list"
read -ra packages < <(xargs < <(cat "$out"/*.list))

mirror=${BULKHEAD_DEBIAN_MIRROR:-$PUBLIC_MIRROR}
sources "$mirror" "${BULKHEAD_DEBIAN_SECURITY_MIRROR:-${mirror%/}-security}" >"$root/sources.list"
mkdir -p "$root"/{lists,archives}/partial "$root/none"
touch "$root/status"
apt=(apt-get --quiet=2 --yes)
for option in Dir::State::{status="$root/status",lists="$root/lists",extended_states="$root/states"} \
    Dir::Cache="$root" Dir::Etc::{sourcelist="$root/sources.list",{sourceparts,preferencesparts}="$root/none"} \
    Dir::Etc::trusted=/usr/share/keyrings/debian-archive-keyring.gpg APT::Architecture{,s}=amd64 \
    APT::Sandbox::User="$(id --user --name)" Acquire::Languages=none Debug::NoLocking=true; do
    apt+=(--option "$option")
done

"${apt[@]}" update --error-on=any
# The base system comes too: a newer library can insist on the same version of its siblings.
"${apt[@]}" install --download-only --no-install-recommends '?essential' apt systemd-sysv udev "${packages[@]}"

for package in "$root"/archives/*.deb; do
    name=${package##*/}
    mv "$package" "$out/${name//%3a/-}"
done
cd "$out"
dpkg-scanpackages --hash=sha256 --type deb . >Packages 2>"$root/log" || ! cat "$root/log" >&2
