#!/bin/bash
# The `code-interpreter-v1` template: `disk.ext4`. It is `base` with IPython, pandas, matplotlib and our server.
#
# usage: code-interpreter.sh OUTPUT_DIRECTORY BASE, where BASE is the name of base's directory beside that one

# Whatever it mounts is gone when it ends.
[[ -v IN_OWN_MOUNTS ]] || IN_OWN_MOUNTS=1 exec unshare --mount bash "$0" "$@"

# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

packages=(python3-ipykernel python3-jupyter-client python3-matplotlib python3-munkres python3-pandas)
# Those depend on 150 MB that nothing here loads: a debugger, Tk, a browser's scripts and tools to edit fonts.
unneeded='libjs-jquery, libjs-jquery-ui, python3-debugpy, python3-fs (= 99), python3-lxml (= 99), python3-pil.imagetk,
    python3-sympy, python3-ufolib2 (= 99), python3-unicodedata2 (= 99), unicode-data (= 99)'

work=$root/var/tmp/recipe
# In memory, since writing and deleting 30,000 files would take longer than all the rest.
mount -t tmpfs -o mode=755,size=2g recipe "$root"
trap 'umount --recursive "$root"; rmdir "$root"' EXIT
mkdir "$root/.base"
mount -o loop,ro,noload "$out/../${2:?}/disk.ext4" "$root/.base"
cp --archive "$root/.base/." "$root"
umount "$root/.base"
rmdir "$root"/{.base,lost+found}
mount --bind /dev "$root/dev"
mkdir -p "$work"/{lists,archives}/partial "$work"/{none,stand-in/DEBIAN}

cat >"$work/stand-in/DEBIAN/control" <<END
Package: bulkhead-stand-in
Version: 1
Architecture: all
Maintainer: Bulkhead
Provides: $unneeded
Description: stands in for dependencies that the code interpreter does not load
END
dpkg-deb --build "$work/stand-in" "$work/stand-in.deb"
inside() {
    chroot "$root" env --ignore-environment PATH=/usr/sbin:/usr/bin LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive "$@" >&2
}
inside dpkg --install /var/tmp/recipe/stand-in.deb

# The host's apt downloads, since it knows the host's way to a mirror.
mirror=${BULKHEAD_DEBIAN_MIRROR:-$PUBLIC_MIRROR}
sources "$mirror" "${BULKHEAD_DEBIAN_SECURITY_MIRROR:-${mirror%/}-security}" >"$work/sources.list"
apt=(apt-get --quiet --yes)
for option in Dir::State::{status="$root/var/lib/dpkg/status",lists="$work/lists",extended_states="$work/states"} \
    Dir::Cache="$work" Dir::Etc::{sourcelist="$work/sources.list",{sourceparts,preferencesparts}="$work/none"} \
    Dir::Etc::trusted=/usr/share/keyrings/debian-archive-keyring.gpg APT::Architecture{,s}=amd64 \
    APT::Sandbox::User=root Acquire::Languages=none Debug::NoLocking=true; do
    apt+=(--option "$option")
done
"${apt[@]}" update --error-on=any >&2
"${apt[@]}" install --download-only --no-install-recommends "${packages[@]}" >&2
inside dpkg --force-unsafe-io --unpack --recursive /var/tmp/recipe/archives
# The libraries' own tests are a third of them. The packages' lists tell the compiler which files there are.
tests='/usr/lib/python3/dist-packages/(pandas|matplotlib|numpy|mpl_toolkits)(/.*)?/tests'
find "$root/usr/lib/python3" -regextype posix-extended -regex ".*$tests" -prune -exec rm -r {} +
sed --regexp-extended --in-place "\#^$tests(/|\$)#d" "$root"/var/lib/dpkg/info/python3-{pandas,matplotlib,numpy}*.list
inside dpkg --force-unsafe-io --configure --pending
rm -r "$work"

server=/usr/lib/python3/dist-packages/bulkhead_interpreter
install -D --mode=644 --target-directory="$root$server" "$(dirname "$0")"/*.py
inside python3 -m compileall -q "$server"
# A kernel finds what `pip install` adds only if the directory was there when it started.
# shellcheck disable=SC2016 # The inner shell runs it.
inside setpriv --reuid=user --regid=user --clear-groups env HOME=/home/user sh -ec '
    mkdir -p "$(python3 -m site --user-site)"; python3 -c "import matplotlib.font_manager"'

install -D --mode=644 /dev/stdin "$root/etc/bulkhead/image.json" <<'END'
{
  "version": 1,
  "start": "while :; do /usr/bin/python3 -I -m bulkhead_interpreter; sleep 1; done",
  "ready": "test -e /dev/shm/.bulkhead-interpreter/ready"
}
END

umount "$root/dev"
make_image "$out/disk.ext4"
