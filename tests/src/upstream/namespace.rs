//! The upstream hosts' network namespace.

use std::{
    ffi::OsStr,
    net::{Ipv4Addr, Ipv6Addr},
    sync::LazyLock,
};

use tokio::process::Command;

use crate::{Namespace, isolation::ip};

/// A /24 that is set aside for documentation.
pub(super) const PUBLIC: [u8; 3] = [203, 0, 113];
pub(super) const PRIVATE: [u8; 3] = [10, 113, 0];
/// The tests' own end of the link, and so an address of every appliance's host.
pub const APPLIANCE_ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
/// The one IPv6 address of the far end.
pub const IPV6_ADDRESS: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2);

static NAMESPACE: LazyLock<Namespace> = LazyLock::new(|| {
    let namespace = Namespace::empty();
    namespace.link("far", "near");
    namespace.ip(&format!("address add {IPV6_ADDRESS}/64 dev far nodad"));
    for [a, b, c] in [PUBLIC, PRIVATE] {
        ip(&format!("address add {a}.{b}.{c}.1/24 dev near"));
    }
    ip("address add 2001:db8::1/64 dev near nodad");
    ip("link set near up");
    namespace
});

pub fn within<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    NAMESPACE.within(work)
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    NAMESPACE.command(program.as_ref())
}

pub(super) fn add(address: Ipv4Addr) {
    NAMESPACE.ip(&format!("address add {address}/24 dev far"));
}
