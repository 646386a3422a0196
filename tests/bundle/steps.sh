#!/bin/bash
# What an operator does inside the VM. run.sh calls one step at a time.

set -eEuo pipefail
shopt -s inherit_errexit
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND" >&2' ERR

data=/var/lib/bulkhead
install=(/root/bulkhead/bin/bulkhead install --key /stick/first.pub)
export BULKHEAD_URL=https://lab:8443 BULKHEAD_CA=$data/ca.pem
BULKHEAD_API_KEY=$(cat /stick/api-key 2>/dev/null || true)
export BULKHEAD_API_KEY

same() {
    [[ $1 == "$2" ]] || ! echo "expected '$2', found '$1'" >&2
}

# Runs a command that must fail, and say $1.
refused() {
    local output
    if output=$("${@:2}" 2>&1) || [[ $output != *"$1"* ]]; then
        echo "expected a refusal with '$1', found: $output" >&2
        return 1
    fi
    grep --fixed-strings "$1" <<<"$output"
}

eventually() {
    local deadline=$((SECONDS + 400))
    until "$@" &>/dev/null; do
        ((SECONDS < deadline))
        sleep 2
    done
}

https() {
    curl --silent --show-error --fail --cacert "$BULKHEAD_CA" "$@"
}

host_state() {
    find /opt /usr/local /etc/systemd/system /var/lib -maxdepth 2 -not -path '/var/lib/systemd/*' | sort
    cat /etc/passwd /var/lib/dpkg/status
}

# Makes a sandbox with a file, and a process that holds $1 in its memory alone. Notes its id under $1.
new_sandbox() {
    https "$BULKHEAD_URL/v1/sandboxes" --header @<(echo "Authorization: Bearer $BULKHEAD_API_KEY") \
        --json '{"idle_timeout_s": 86400}' | jq --raw-output .id >"/stick/$1.id"
    in_sandbox "$1" "echo $1 >note; MARK=$1 setsid sleep 10000000 >/dev/null 2>&1 &"
}

in_sandbox() {
    bulkhead sandbox exec -n "$(cat "/stick/$1.id")" -- sh -c "$2"
}

sandbox() {
    bulkhead sandbox "$2" "$(cat "/stick/$1.id")" "${@:3}"
}

has_its_memory() {
    same "$(in_sandbox "$1" "cat note; grep -sah -o 'MARK=[a-z]*' /proc/[0-9]*/environ; true" | xargs)" "$1 MARK=$1"
}

# Prints the process id of the VMM that runs a sandbox.
vmm_of() {
    local record
    record=$(grep --files-with-matches "$(cat "/stick/$1.id")" /run/bulkhead-*/*/mount/v1/vms/*/*/sandbox.v1.json)
    cat /sys/fs/cgroup/bulkhead-*/"$(basename "${record%/*}")"/cgroup.procs
}

firecracker_version_of() {
    "/proc/$(vmm_of "$1")/exe" --version | sed -n '1s/^Firecracker v//p'
}

verify_with_stock_tools() {
    same "$(ls /sys/class/net)" lo
    same "$(type -p cargo nft psql mkfs.btrfs curl || true)" ''
    mkdir /root/bulkhead
    cd /root/bulkhead
    tar --extract --file /stick/bundle.tar --strip-components=1
    cmp signing-key.pub /stick/first.pub
    openssl pkeyutl -verify -pubin -inkey signing-key.pub -rawin -in SHA256SUMS -sigfile SHA256SUMS.sig
    sha256sum --check --strict --quiet SHA256SUMS
}

refuse_bad_input() {
    local before
    before=$(host_state)
    refused 'cut short' "${install[@]}" <(head -c 20M /stick/bundle.tar)
    refused 'altered or damaged' "${install[@]}" <(head -c 9M /stick/bundle.tar; cat /dev/zero 2>/dev/null || true)
    refused 'signed by the key' "${install[@]}" /stick/newer.tar
    mount -t tmpfs -o size=100M tmpfs /opt
    refused 'MiB free, and this needs' "${install[@]}" /stick/bundle.tar
    umount /opt
    mkdir /root/site
    printf '\xef\xbb\xbfnames = []\r\n[node]\r\nmemory = 1\r\n' >/root/site/bulkhead.toml
    refused 'line 3: unknown field' "${install[@]}" /stick/bundle.tar --data-dir /root/site
    same "$(host_state)" "$before"
}

install_despite_an_interruption() {
    local command=("${install[@]}" /stick/bundle.tar --recovery-key-file /stick/recovery-key) key
    "${command[@]}" &
    until [[ -e /etc/systemd/system/bulkhead.service ]]; do
        kill -0 $!
        sleep 1
    done
    kill -KILL $!
    "${command[@]}" | tee /root/welcome
    key=$(cat /stick/recovery-key)
    [[ -n $key && ! -e $data/client.env ]]
    same "$(bulkhead tenant ls --json | jq length)" 0
    # Debian's PostgreSQL has no cluster of its own, and the manual is in place.
    same "$(pg_lsclusters --no-header)" ''
    [[ -e /usr/local/share/man/man1/bulkhead.1 ]]
    jq --exit-status '.bomFormat == "CycloneDX" and
        (["python3-pandas", "e2b-code-interpreter", "@e2b/code-interpreter"] - [.components[].name] == [])' \
        /opt/bulkhead/current/sbom.cdx.json >/dev/null
    ls /opt/bulkhead/current/{images/code-interpreter-v1-*/disk.ext4,sdks/python/e2b-*.whl,sdks/npm/e2b-*.tgz} >/dev/null
    refused 'belongs to the installed appliance' bulkhead up
    bulkhead doctor
}

sign_in() {
    local link browser=(https --cookie /root/cookies --cookie-jar /root/cookies --location)
    link=$(grep --only-matching 'https://[^ ]*$' /root/welcome)
    [[ $("${browser[@]}" "$BULKHEAD_URL/account") != *'<dt>Role</dt>'* ]]
    "${browser[@]}" --header "Origin: $BULKHEAD_URL" --data '' "$link" >/dev/null
    [[ $("${browser[@]}" "$BULKHEAD_URL/account") == *'<dt>Role</dt><dd>Operator'* ]]
}

run_sandboxes() {
    local vmm
    bulkhead tenant create acme
    BULKHEAD_API_KEY=$(bulkhead api-key create --tenant acme | tee /stick/api-key)
    new_sandbox asleep
    sandbox asleep suspend
    new_sandbox awake
    same "$(bulkhead node ls --json | jq --raw-output '.[] | .vmm, .report.encryption' | xargs)" 'firecracker dm_crypt'
    grep CRYPT-LUKS2 /sys/block/dm-*/dm/uuid

    vmm=$(vmm_of awake)
    grep '^0::/bulkhead-' "/proc/$vmm/cgroup"
    systemctl restart bulkhead-server bulkhead-node
    eventually https "$BULKHEAD_URL/readyz"
    has_its_memory awake
    same "$(vmm_of awake)" "$vmm"
}

come_back_after_a_reboot() {
    eventually https "$BULKHEAD_URL/readyz"
    same "$(systemctl --failed --no-legend)" ''
    for name in asleep awake; do
        same "$(sandbox $name show --json | jq --raw-output .state)" suspended
        sandbox $name resume
        has_its_memory $name
    done
    sandbox asleep suspend
}

back_up() {
    bulkhead backup --output /stick/backup
    refused 'has an appliance already' "${install[@]}" /stick/bundle.tar \
        --restore /stick/backup --recovery-key-file /stick/recovery-key
}

roll_back_a_broken_upgrade() {
    local vmm release
    vmm=$(vmm_of awake)
    release=$(readlink /opt/bulkhead/current)
    refused 'is older than' bulkhead upgrade /stick/older.tar
    refused 'installed already' bulkhead upgrade /stick/bundle.tar
    bulkhead tenant create latest

    bulkhead upgrade /stick/broken.tar --no-backup 2>&1 | tee /root/upgrade || true
    grep 'DROP TABLE' <(journalctl --unit bulkhead-server)
    grep '^error: rolled back' /root/upgrade
    same "$(readlink /opt/bulkhead/current) $(echo /opt/bulkhead/releases/*)" "$release $release"
    same "$(bulkhead tenant ls --json | jq --raw-output '.[].name' | sort | xargs)" 'acme latest'
    has_its_memory awake
    same "$(vmm_of awake)" "$vmm"
    bulkhead audit verify
}

upgrade_under_a_new_key() {
    local vmm old fingerprint
    vmm=$(vmm_of awake)
    old=$(cat /opt/bulkhead/current/firecracker/version)
    fingerprint=$(openssl pkey -pubin -in /stick/second.pub -outform DER | sha256sum | cut -d' ' -f1)
    refused 'signed by the key' bulkhead upgrade /stick/newer.tar
    refused 'does not have that fingerprint' bulkhead bundle trust /stick/first.pub --fingerprint "$fingerprint"
    bulkhead bundle trust /stick/second.pub --fingerprint "$fingerprint"

    bulkhead upgrade /stick/newer.tar
    [[ -s /var/backups/bulkhead-before-upgrade && $(dpkg-query --show jq) == *+update ]]
    eventually https "$BULKHEAD_URL/readyz"
    has_its_memory awake
    same "$(vmm_of awake)" "$vmm"
    bulkhead audit verify

    # The older Firecracker loads what it made, before the upgrade or since, and nothing else.
    same "$(ls /opt/bulkhead/firecracker)" "$old"
    sandbox awake suspend
    for name in asleep awake; do
        sandbox $name resume
        has_its_memory $name
        same "$(firecracker_version_of $name)" "$old"
        sandbox $name rm
    done
    new_sandbox later
    same "$(firecracker_version_of later)" "9${old:1}"
}

nothing_is_left() {
    same "$(find /opt /usr/local /etc/systemd/system /run/bulkhead-* /sys/fs/cgroup -name '*bulkhead*' 2>/dev/null || true)" ''
    same "$(cat /sys/block/dm-*/dm/name 2>/dev/null || true)" ''
}

uninstall_and_keep_the_data() {
    bulkhead uninstall
    nothing_is_left
    /root/bulkhead/bin/bulkhead install --key /stick/second.pub /stick/newer.tar
    sandbox later resume
    has_its_memory later
}

# On a terminal, with the default for each question but the last.
restore_on_an_empty_machine() {
    local before
    before=$(host_state)
    head -c 20M /stick/backup >/root/half
    refused 'cannot restore' "${install[@]}" /stick/bundle.tar --restore /root/half --recovery-key-file /stick/recovery-key
    same "$(host_state)" "$before"

    printf '\nyes\n' | script --quiet --return /dev/null --command \
        "${install[*]} /stick/bundle.tar --restore /stick/backup --recovery-key-file /stick/recovery-key"
    sandbox asleep resume
    has_its_memory asleep
    bulkhead audit verify
}

uninstall_and_delete_the_data() {
    refused 'add --unattended' bulkhead uninstall --delete-data
    bulkhead uninstall --delete-data --unattended
    nothing_is_left
    [[ ! -e $data ]]
}

# With no network there is one host, so the server that was installed is then run by hand.
install_server_and_node_apart() {
    local program=(/root/bulkhead/bin/bulkhead --data-dir /srv/server) role
    "${install[@]}" /stick/bundle.tar --role server --data-dir /srv/server --recovery-key-file /root/key
    same "$(systemctl is-active bulkhead-server bulkhead-node | xargs || true)" 'active inactive'
    "${program[@]}" doctor
    "${program[@]}" node token --server 127.0.0.1:8443 >/root/token
    "${program[@]}" tenant create apart
    BULKHEAD_API_KEY=$("${program[@]}" api-key create --tenant apart) BULKHEAD_CA=/srv/server/ca.pem
    bulkhead uninstall
    for role in postgres server; do
        systemd-run "${program[@]}" $role
    done

    eventually https "$BULKHEAD_URL/healthz"
    "${install[@]}" /stick/bundle.tar --token - </root/token
    eventually https "$BULKHEAD_URL/readyz"
    new_sandbox apart
    sandbox apart suspend
    sandbox apart resume
    has_its_memory apart
    bulkhead doctor
}

# Two mounts stand in for the network between it and the server that runs by hand.
install_a_further_server() {
    local first=/srv/server before
    local join=("${install[@]}" /stick/bundle.tar --role server --appliance-key)
    bulkhead uninstall --delete-data --unattended
    refused "shares the site's PostgreSQL" "${join[@]}" $first/server/appliance.key

    mount --bind --mkdir $first/postgres/socket /etc/site-database
    install -D --mode=600 /dev/stdin $data/bulkhead.toml <<'END'
listen = "0.0.0.0:9443"
database_url = "postgres://bulkhead@localhost/postgres?host=/etc/site-database"
END
    before=$(host_state)
    refused 'does not open this database' "${join[@]}" <(printf 'bulkhead-appliance-key-v1:%064d\n' 0)
    refused 'damaged or from a newer version' "${join[@]}" $first/ca.pem
    same "$(host_state)" "$before"

    refused "the site's store should be" "${join[@]}" <(cat $first/server/appliance.key)
    systemctl stop bulkhead-server
    mount --bind $first/store $data/store
    cp $first/recovery-key.pub $data
    "${join[@]}" $first/server/appliance.key
    same "$(stat --format='%U %a' $data/server/appliance.key)" 'bulkhead 600'
    cmp {$first,$data}/ca.pem
    https https://lab:9443/healthz
    bulkhead doctor
    bulkhead tenant create further
    bulkhead backup --output /root/further
    bulkhead restore --check /root/further --recovery-key-file /root/key

    umount --lazy $data/store
    bulkhead uninstall --delete-data --unattended | grep 'PostgreSQL and any bucket are as they were'
    local program=(/root/bulkhead/bin/bulkhead --data-dir "$first")
    same "$("${program[@]}" tenant ls --json | jq --raw-output '.[].name' | sort | xargs)" 'apart further'
    "${program[@]}" audit verify
}

"$1"
