# cargo runs as you. Only the appliance and the tests run as root.

PREFIX ?= /usr/local
# More arguments for `bulkhead up`.
ARGS ?=
# Runs only the tests whose names contain one of these words.
FILTER ?=
# The program that `make bundle` and `make deb` pack, in place of a release build.
BINARY ?=
# A checkout of e2b-dev/E2B, for `make test-e2b`.
E2B ?=
# The last release's program, for `make test-previous`.
PREVIOUS ?=

BUILD_PACKAGES := build-essential libclang-dev libcryptsetup-dev pkg-config
RUN_PACKAGES := age btrfs-progs ca-certificates curl debian-archive-keyring e2fsprogs fuse3 jq kmod mmdebstrap \
	nftables postgresql qemu-system-x86 xz-utils zstd
TEST_PACKAGES := busybox-static chromium-headless-shell cryptsetup-bin docker-registry flake8 iproute2 mypy opensc \
	openssl procps python3 python3-venv rsyslog-openssl shellcheck skopeo softhsm2 umoci

# Where rustup and Debian put programs that may not be on PATH.
export PATH := $(PATH):$(HOME)/.cargo/bin:/usr/sbin:/sbin
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
RELEASE := $(TARGET_DIR)/release/bulkhead
AS_ROOT := $(CURDIR)/packaging/as-root.sh

.PHONY: run install bundle deb test test-long test-crashes test-cluster test-previous test-lab test-e2b test-bundle soak bench bench-lab
.PHONY: lint release debug toolchain test-packages test-peers test-images

run: release
	@packaging/install-packages.sh $(RUN_PACKAGES)
	@exec "$(AS_ROOT)" "$(RELEASE)" up $(ARGS)

install: release
	@packaging/install-packages.sh $(RUN_PACKAGES)
	@install -D "$(RELEASE)" "$(DESTDIR)$(PREFIX)/bin/bulkhead" 2>/dev/null || \
		"$(AS_ROOT)" install -D "$(RELEASE)" "$(DESTDIR)$(PREFIX)/bin/bulkhead"
	@echo "Installed $(DESTDIR)$(PREFIX)/bin/bulkhead"

bundle: $(if $(BINARY),toolchain,release)
	@command -v npm >/dev/null || { echo "The bundle carries packages from npm, so making it needs npm."; exit 1; }
	@packaging/install-packages.sh $(RUN_PACKAGES) openssl python3-venv
	packaging/bundle/make.sh "$(or $(BINARY),$(RELEASE))" dist

deb: $(if $(BINARY),toolchain,release)
	@packaging/install-packages.sh jq
	packaging/deb/make.sh "$(or $(BINARY),$(RELEASE))" dist $(RUN_PACKAGES)

# Downloads and image builds leave cores idle, so they run beside the compiler.
test:
	@$(MAKE) --jobs --no-print-directory test-images test-peers lint
	tests/run.sh short $(FILTER)
	tests/run.sh firecracker-short $(FILTER)

test-long: test-images test-peers
	"$(AS_ROOT)" tests/install-debian.sh "$(abspath $(TARGET_DIR))"
	tests/run.sh long

test-crashes: test-images test-peers
	BULKHEAD_TEST_ALL_CRASHES=1 tests/run.sh short crashes::

test-cluster: test-images test-peers
	@packaging/install-packages.sh haproxy
	RUST_TEST_THREADS=1 tests/run.sh short --nocapture cluster::faults::

test-previous: test-images
	"$(AS_ROOT)" "$(PREVIOUS)" prepare >/dev/null
	BULKHEAD_TEST_PREVIOUS="$(abspath $(PREVIOUS))" tests/run.sh short previous::

test-lab: test-images test-peers
	tests/run.sh firecracker $(FILTER)

test-e2b: test-images
	@packaging/install-packages.sh dnsmasq-base
	"$(AS_ROOT)" tests/sdk/e2b-suite.sh "$(TARGET_DIR)/debug/bulkhead" "$(E2B)"

test-bundle: debug
	tests/bundle/run.sh "$(or $(BINARY),$(TARGET_DIR)/debug/bulkhead)"

soak: test-packages release
	@tests/install-python.sh tests/product/soak/requirements.txt "$(abspath $(TARGET_DIR))/schemathesis"
	"$(AS_ROOT)" "$(RELEASE)" prepare >/dev/null
	tests/run.sh soak $(FILTER)

bench: test-packages release
	@packaging/install-packages.sh restic squid-openssl
	"$(AS_ROOT)" "$(RELEASE)" prepare >/dev/null
	tests/run.sh bench $(FILTER)

bench-lab: test-packages release
	"$(AS_ROOT)" "$(RELEASE)" prepare >/dev/null
	tests/run.sh bench-firecracker $(FILTER)

lint: test-packages
	cargo fmt --all --check
	shellcheck --external-sources .ci/run packaging/*.sh packaging/*/*.sh tests/*.sh tests/*/*.sh
	cd tests && browser/node_modules/.bin/eslint --config browser/eslint.config.mjs browser sdk
	flake8 --max-line-length=120 --exclude=node_modules packaging/interpreter tests/product tests/sdk
	cd packaging/interpreter && mypy bulkhead_interpreter
	cargo clippy --locked --workspace --all-targets -- --deny warnings

release: toolchain
	cargo build --locked --release --package bulkhead

debug: toolchain
	cargo build --locked --workspace --bins --tests

toolchain:
	@command -v cargo >/dev/null || { \
		echo "Bulkhead needs Rust 1.95 or later. Install it from https://rustup.rs, and run make again."; exit 1; }
	@packaging/install-packages.sh $(BUILD_PACKAGES)

tests/%/node_modules: tests/%/package-lock.json
	@command -v npm >/dev/null || { echo "The tests need Node.js 20 or later, with npm."; exit 1; }
	cd $(@D) && npm ci --ignore-scripts --no-audit --no-fund
	@touch $@

test-packages: toolchain tests/browser/node_modules tests/sdk/node_modules
	@packaging/install-packages.sh $(RUN_PACKAGES) $(TEST_PACKAGES)

# The tests have no network, so whatever must be fetched is fetched first.
test-peers: test-packages
	@tests/install-vault.sh "$(abspath $(TARGET_DIR))/vault"
	@tests/install-gitea.sh "$(abspath $(TARGET_DIR))/gitea"
	@tests/install-garage.sh "$(abspath $(TARGET_DIR))/garage"
	@tests/install-python.sh tests/product/connectors/requirements.txt "$(abspath $(TARGET_DIR))/mcp"
	@tests/install-python.sh tests/sdk/requirements.txt "$(abspath $(TARGET_DIR))/sdks"
	@tests/run.sh prepare-lab

test-images: debug test-packages
	@"$(AS_ROOT)" "$(TARGET_DIR)/debug/bulkhead" prepare >/dev/null
