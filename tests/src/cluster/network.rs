//! Machines on one switch. Each is a network namespace with no name and no route out.

use std::{
    net::Ipv4Addr,
    ops::Deref,
    sync::atomic::{AtomicU8, Ordering},
};

use crate::{
    Namespace,
    isolation::{assert_isolated, ip},
};

/// A bridge in the tests' own namespace, which has the first address on it.
#[derive(Debug)]
pub struct Switch {
    number: u8,
    hosts: AtomicU8,
}

#[derive(Debug)]
pub struct Machine {
    pub address: Ipv4Addr,
    namespace: Namespace,
}

impl Switch {
    pub(super) fn new() -> Self {
        static COUNT: AtomicU8 = AtomicU8::new(0);
        assert_isolated();
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        ip(&format!("link add name switch{number} up type bridge"));
        ip(&format!(
            "address add 10.200.{number}.1/24 dev switch{number}"
        ));
        let hosts = AtomicU8::new(2);
        Self { number, hosts }
    }

    pub fn plug_in(&self) -> Machine {
        let (number, host) = (self.number, self.hosts.fetch_add(1, Ordering::Relaxed));
        let (address, port) = (
            Ipv4Addr::new(10, 200, number, host),
            format!("port{number}-{host}"),
        );
        let namespace = Namespace::empty();
        namespace.link("eth0", &port);
        namespace.ip(&format!("address add {address}/24 dev eth0"));
        ip(&format!("link set {port} master switch{number} up"));
        Machine { address, namespace }
    }
}

impl Deref for Machine {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Machine {
    /// Silently drops every packet to or from these addresses, until [`Self::reconnect`].
    pub async fn cut_off_from(&self, others: &[Ipv4Addr]) {
        let others = Vec::from_iter(others.iter().map(ToString::to_string)).join(", ");
        self.nft(&format!(
            "table ip cut {{
                 chain in {{ type filter hook input priority 0; ip saddr {{ {others} }} drop; }};
                 chain out {{ type filter hook output priority 0; ip daddr {{ {others} }} drop; }};
             }}"
        ))
        .await;
    }

    pub async fn reconnect(&self) {
        self.nft("delete table ip cut").await;
    }
}
