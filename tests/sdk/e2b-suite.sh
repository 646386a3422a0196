#!/bin/bash
# Runs E2B's own synchronous Python tests, with the SDK of their release, against a new appliance.
# A test counts if it fails without a server. At least 95% of those must pass with one.
#
# usage: e2b-suite.sh BULKHEAD E2B_CHECKOUT [PYTEST_ARGUMENT...]

set -euo pipefail

here=$(realpath "$(dirname "$0")")
bulkhead=$(realpath "$1")
domain=sandboxes.test

if [[ ! -v suite ]]; then
    package=${2:-}/packages/python-sdk
    [[ -d $package/tests/sync ]] || { echo "Name a checkout of e2b-dev/E2B: make test-e2b E2B=DIR" >&2; exit 2; }
    suite=$(mktemp -d /var/tmp/bulkhead-e2b.XXXXXX)
    chmod 755 "$suite"
    cp -r "$package"/{tests,pytest.ini} "$suite"
    version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$package/pyproject.toml")
    python3 -m venv "$suite/python"
    "$suite/python/bin/pip" install --quiet "e2b==$version" pytest pytest-asyncio pytest-timeout
    echo "The tests of e2b $version. The logs stay in $suite."
    exec env -i PATH="$PATH" HOME="$HOME" suite="$suite" unshare --net --mount "$0" "$@"
fi
shift 2
cd "$suite"

ip link set lo up
dnsmasq --keep-in-foreground --conf-file=/dev/null --no-resolv --pid-file= --listen-address=127.0.0.1 \
    --bind-interfaces --address="/$domain/127.0.0.1" &
trap 'jobs -p | xargs -r kill; wait' EXIT
echo nameserver 127.0.0.1 >resolv.conf
mount --bind resolv.conf /etc/resolv.conf

# Their 30 s are too few for a build under emulation.
run() {
    python/bin/pytest --timeout=600 -rA --tb=short --quiet "$@" || true
}
outcomes() {
    sed -nE "s/^($1) (tests[^ ]*::.*)/\2/p" "$2" | sed 's/ - .*//' | sort -u
}

mapfile -t public < <(grep '^tests' "$here/e2b-suite-public.txt")
E2B_API_KEY=e2b_00 E2B_DOMAIN=bulkhead.invalid E2B_CONNECTION_RETRIES=0 \
    run tests/sync "${public[@]/#/--deselect=}" "$@" >without-server.log
mapfile -t counted < <(outcomes 'FAILED|ERROR' without-server.log)

echo "sandbox_domain = \"$domain\"" >bulkhead.toml
export BULKHEAD_DATA_DIR=$suite/appliance
"$bulkhead" up --config bulkhead.toml >appliance.log 2>&1 &
until grep -q '^Bulkhead is ready' appliance.log; do
    kill -0 $!
    sleep 1
done
# E2B's default.
"$bulkhead" tenant set default --public-ports by_default >/dev/null
# shellcheck source=/dev/null
source appliance/client.env
run "${counted[@]}" >with-server.log

outcomes PASSED with-server.log >passed
printf '%s\n' "${counted[@]}" | grep -vxFf passed | sed 's/^/not passed: /' || true
passed=$(wc -l <passed)
echo "$passed of the ${#counted[@]} tests that need a server passed."
echo "$(outcomes PASSED without-server.log | wc -l) pass without one, and ${#public[@]} call public hosts."
((${#counted[@]} > 0 && passed * 100 >= ${#counted[@]} * 95))
