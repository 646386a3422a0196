//! The two links to the host.
//!
//! The egress link is the workload's `eth0`. The control link and the daemon's listener sit in a
//! network namespace that no process is in, so the workload can neither reach nor cut them.

use std::{
    fs::{self, File},
    io,
    net::Ipv4Addr,
    os::fd::AsRawFd,
    thread,
};

use bulkhead_protocol::guest::{CONTROL, EGRESS, Link, PORT};
use futures::TryStreamExt;
use nix::sched::{CloneFlags, unshare};
use rtnetlink::{
    Handle, LinkUnspec, RouteMessageBuilder,
    packet_route::{link::LinkAttribute, neighbour::NeighbourState},
};
use tokio::{
    net::{TcpListener, TcpSocket},
    runtime,
};

use crate::{
    account::read_settings,
    failure::{Context, Result, tolerate},
    kernel,
};

const RESOLV_CONF: &str = "/etc/resolv.conf";
const LOOPBACK_INDEX: u32 = 1;
const BACKLOG: u32 = 1024;
/// So many fit into the 64 KiB that the device takes at once.
const FULL_PACKET_SEGMENTS: u32 = 44;

/// Configures both links, and returns the daemon's listener.
pub async fn connect_network() -> Result<TcpListener> {
    let control = ControlNamespace::create()?;
    let workload = Netlink::open()?;
    silence_ipv6()?;
    workload
        .give_away(CONTROL, &control.namespace)
        .await
        .context("move the control link")?;
    control
        .netlink
        .bring_up(CONTROL, "control")
        .await
        .context("configure the control link")?;
    workload
        .connect_workload()
        .await
        .context("configure the egress link")?;
    tolerate(name_resolver());
    Ok(control.listener)
}

struct ControlNamespace {
    namespace: File,
    netlink: Netlink,
    listener: TcpListener,
}

impl ControlNamespace {
    /// A socket stays in the namespace that it was made in, so one short-lived thread will do.
    fn create() -> Result<Self> {
        let runtime = runtime::Handle::current();
        let thread = thread::spawn(move || {
            let _context = runtime.enter();
            unshare(CloneFlags::CLONE_NEWNET).context("make the control namespace")?;
            silence_ipv6()?;
            // After a restore the host is a new peer, whose ports must not meet old connections.
            kernel::set("/proc/sys/net/ipv4/tcp_max_tw_buckets", 0)?;
            // A busy host looks like a slow link, which would get packets of 3 KiB. Each costs
            // the node and the server a wake-up, and so makes the host busier still.
            kernel::set("/proc/sys/net/ipv4/tcp_min_tso_segs", FULL_PACKET_SEGMENTS)?;
            Ok(Self {
                namespace: File::open("/proc/thread-self/ns/net")
                    .context("open the control namespace")?,
                netlink: Netlink::open()?,
                listener: listen().context("listen on the control link")?,
            })
        });
        thread
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn listen() -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    // Accepted connections inherit this.
    socket.set_nodelay(true)?;
    socket.bind((Ipv4Addr::UNSPECIFIED, PORT).into())?;
    socket.listen(BACKLOG)
}

/// Router solicitations would wake an idle guest. Programs still expect to bind `::1`.
fn silence_ipv6() -> Result<()> {
    if fs::exists("/proc/sys/net/ipv6").unwrap_or(false) {
        kernel::set("/proc/sys/net/ipv6/conf/all/disable_ipv6", 1)?;
        kernel::set("/proc/sys/net/ipv6/conf/lo/disable_ipv6", 0)?;
    }
    Ok(())
}

pub fn name_resolver() -> Result<()> {
    let wanted = format!("nameserver {}\n", EGRESS.host_address);
    if read_settings(RESOLV_CONF).is_ok_and(|present| present == wanted) {
        return Ok(());
    }
    // In many images it is a link to a file that only systemd would make.
    let _ = fs::remove_file(RESOLV_CONF);
    fs::create_dir_all("/etc")
        .and_then(|()| fs::write(RESOLV_CONF, wanted))
        .at("write", RESOLV_CONF)
}

/// Configures the namespace that it was opened in.
struct Netlink(Handle);

impl Netlink {
    fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("open netlink")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    async fn index_of(&self, link: Link) -> io::Result<u32> {
        let address = LinkAttribute::Address(link.guest_mac.into());
        let interfaces: Vec<_> = (self.0.link().get().execute().try_collect())
            .await
            .map_err(io::Error::other)?;
        interfaces
            .iter()
            .find(|interface| interface.attributes.contains(&address))
            .map(|interface| interface.header.index)
            .ok_or_else(|| io::Error::other("no interface has its MAC address"))
    }

    async fn give_away(&self, link: Link, namespace: &File) -> io::Result<()> {
        let moved = LinkUnspec::new_with_index(self.index_of(link).await?)
            .setns_by_fd(namespace.as_raw_fd());
        let request = self.0.link().set(moved.build());
        request.execute().await.map_err(io::Error::other)
    }

    async fn bring_up(&self, link: Link, name: &str) -> io::Result<()> {
        let index = self.index_of(link).await?;
        let interface = || LinkUnspec::new_with_index(index);
        let steps = async {
            self.0
                .link()
                .set(interface().name(name).build())
                .execute()
                .await?;
            self.0
                .link()
                .set(interface().up().build())
                .execute()
                .await?;
            self.0
                .neighbours()
                .add(index, link.host_address.into())
                .link_layer_address(&link.host_mac)
                .state(NeighbourState::Permanent)
                .replace()
                .execute()
                .await?;
            self.0
                .address()
                .add(index, link.guest_address.into(), Link::PREFIX_LENGTH)
                .execute()
                .await
        };
        steps.await.map_err(io::Error::other)
    }

    async fn connect_workload(&self) -> io::Result<()> {
        self.bring_up(EGRESS, "eth0").await?;
        let loopback = LinkUnspec::new_with_index(LOOPBACK_INDEX).up();
        let default_route = RouteMessageBuilder::<Ipv4Addr>::new().gateway(EGRESS.host_address);
        let steps = async {
            self.0.link().set(loopback.build()).execute().await?;
            self.0.route().add(default_route.build()).execute().await
        };
        steps.await.map_err(io::Error::other)
    }
}
