#!/bin/bash
# Makes the Debian package: the program, for hosts with a network and for developers' machines.
#
# usage: make.sh BINARY OUTPUT_DIRECTORY PACKAGE_THAT_AN_APPLIANCE_NEEDS...

# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/../common.sh"

root=$work/root
docs=$root/usr/share/doc/bulkhead
install_program "$root/usr" vendor-completions
gzip -9 --no-name "$root"/usr/share/man/man1/*
mkdir -p "$docs" "$root/DEBIAN" "$work/debian"
cp --recursive "$checkout"/{README.md,docs,packaging/monitoring} "$docs"
linked_crates >"$work/crates.json"
cat "$checkout/LICENSE" <(crate_licences "$work/crates.json") >"$docs/copyright"

touch "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$binary" 2>/dev/null)
recommends=$(printf '%s, ' "${@:3}")
# dpkg sorts a version with a tilde before the one without, as semantic versions do with a hyphen.
debian_version=${version/-/\~}
cat >"$root/DEBIAN/control" <<END
Package: bulkhead
Version: $debian_version
Architecture: amd64
Maintainer: ${MAINTAINER:-Bulkhead <root@localhost>}
Section: admin
Priority: optional
Installed-Size: $(du --summarize --block-size=1K "$root/usr" | cut -f1)
Depends: ${libraries#shlibs:Depends=}
Recommends: ${recommends%, }
Description: appliance that runs AI agents' code in microVMs
 "bulkhead up" runs an appliance on this host, and needs the recommended
 packages. The commands that call an appliance elsewhere do not.
END
dpkg-deb --root-owner-group -Zzstd -z6 --build "$root" "$dist/bulkhead_${debian_version}_amd64.deb"
