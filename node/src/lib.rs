//! The node runs sandboxes' VMs on one host, as root, at the server's request.
//!
//! | Module | Job |
//! |---|---|
//! | `api`, `server`, `heartbeat`, `answer`, `lease`, `identity` | Talking to the server |
//! | `store` | Reaching the snapshot store |
//! | `adopt`, `watchdog`, `fence` | Dealing with what a dead node leaves |
//! | `sandbox` | The task that owns a sandbox's VM |
//! | `templates`, `pool` | Having something to restore, or something restored already |
//! | `vm`, `guest` | Launching, capturing and talking to one VM |
//! | `gateway` | Running the gateway, and handing it each VM's sockets |
//! | `vmm`, `storage`, `network` | What a VM is made of |
//!
//! VMs and containers outlive this process. The next one finds them by their cgroups and mounts.

mod adopt;
mod answer;
mod api;
mod built;
mod error;
mod fence;
mod gateway;
mod guest;
mod heartbeat;
pub mod host;
mod identity;
mod initramfs;
mod instance;
mod lease;
mod network;
mod pool;
mod sandbox;
mod server;
mod storage;
mod store;
mod system;
mod templates;
mod vm;
mod vmm;
mod watchdog;

use std::{
    collections::{BTreeMap, HashSet},
    ffi::OsString,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bulkhead_net::cluster::{self, Address, Credentials};
pub use error::Error;
pub use gateway::{GatewayCommand, relay::relay_socket};
pub use identity::NodeIdentity;
use nix::sys::stat::{Mode, umask};
pub use server::{Server, ServerError};
pub use templates::IMPORTED_IMAGE;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
pub use vmm::versions::vmm_versions;
pub use watchdog::watchdog;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    error::{Context, Result},
    gateway::{Gateway, relay},
    instance::Instance,
    lease::RunLease,
    pool::Pool,
    sandbox::{Sandboxes, SavedVms},
    storage::Storage,
    store::StoreAccess,
    system::{MIB, cgroup::Cgroup, files},
    templates::Templates,
    vm::Launcher,
};

/// Clones share their snapshot's pages, and most guests touch a fraction of their memory.
const MEMORY_OVERCOMMIT: u64 = 3;
const DEFAULT_RESERVE_MIB: u64 = 2048;
/// How long the making of spares holds back after one was taken, so as not to slow its start.
const REFILL_DELAY: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Config {
    /// Holds the tenants' containers and the templates' boot snapshots.
    pub dir: PathBuf,
    /// Where the site's store is, if it is a directory on this host.
    pub store_dir: PathBuf,
    pub listen: SocketAddr,
    pub server: Address,
    /// As in the file that `dir` has of it, which the node replaces when it renews.
    pub identity: NodeIdentity,
    pub images: Images,
    /// More templates, which may come and go: a directory for each, with its [`IMPORTED_IMAGE`].
    pub imported_dir: PathBuf,
    pub vmm: VmmChoice,
    pub firecracker_dir: Option<PathBuf>,
    /// For the memory images that those versions made, which no other can load.
    pub older_firecracker_dirs: Vec<PathBuf>,
    /// What sandboxes' memory sizes may add up to. By default, three times the host's memory.
    pub memory_mib: Option<u64>,
    /// Disk that neither containers nor snapshots may take.
    pub reserve_mib: Option<u64>,
    /// The arguments with which this program runs [`watchdog`] for `dir`.
    pub watchdog_arguments: Vec<OsString>,
    pub gateway: GatewayCommand,
}

#[derive(Debug)]
pub struct Images {
    /// An ELF image.
    pub kernel: PathBuf,
    /// A directory of modules, named in the order in which they load.
    pub modules: PathBuf,
    pub daemon: &'static [u8],
    /// Each template's ext4 image.
    pub templates: BTreeMap<String, PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VmmChoice {
    /// Firecracker if it boots a guest here, and QEMU otherwise.
    Auto,
    Firecracker,
    Qemu,
}

#[derive(Debug)]
struct Node {
    launcher: Arc<Launcher>,
    templates: Templates,
    storage: Arc<Storage>,
    store: StoreAccess,
    sandboxes: Sandboxes,
    saved: SavedVms,
    pool: Pool,
    gateway: Gateway,
    lease: RunLease,
    memory_mib: u64,
}

/// Serves until `shutdown`, and leaves the VMs running for the next node to adopt.
pub async fn run(config: Config, shutdown: CancellationToken) -> Result<()> {
    // The store's directory is setgid, so that the server's user can delete what the node writes.
    umask(Mode::S_IRWXO);
    files::ensure_dir(&config.dir)?;
    let instance = Instance::at(&config.dir)?;
    let credentials = Credentials::new(&config.identity.identity)?;
    let Some((node, listener)) = shutdown
        .run_until_cancelled(start(&config, &instance, &credentials))
        .await
        .transpose()?
    else {
        return Ok(());
    };
    let address = listener.local_addr().to("find the node's address")?;
    let server = Server::new(&credentials, config.server.clone())?;
    let identity_path = NodeIdentity::path(&config.dir);
    // A connection of its own, so that no flood of the gateway's delays a heartbeat.
    let relayed = cluster::server_client(&credentials, &config.server)?;
    let relay = relay::serve(relay::listen(&instance.dir)?, relayed);
    tracing::info!(%address, vmm = %node.launcher.platform().vmm, encryption = %node.storage.encryption, "the node is ready");
    tokio::select! {
        () = cluster::serve_node(listener, &credentials, api::router(node.clone()), shutdown) => Ok(()),
        failed = watchdog::keep_running(&instance, &config.watchdog_arguments, &node.lease) => failed,
        failed = node.gateway.keep_running(&config.gateway, &node.lease) => failed,
        never = relay => never,
        revoked = heartbeat::run(&node, &server, address) => Err(revoked.into()),
        never = config.identity.clone().keep_renewed(&identity_path, &credentials, &server) => never,
        never = node.pool.refill(&node.launcher) => never,
    }
}

/// Kills every VM of the node in `dir` and closes its containers. That node must not be running.
pub async fn tear_down(dir: &Path) -> Result<()> {
    if !dir.exists() {
        return Ok(());
    }
    let instance = Instance::at(dir)?;
    let cgroup = Cgroup::of(&instance);
    adopt::sweep(&cgroup, &HashSet::new()).await?;
    files::remove_file(&relay_socket(dir))?;
    Storage::close_all(&instance).await?;
    cgroup.destroy().await
}

async fn start(
    config: &Config,
    instance: &Instance,
    credentials: &Credentials,
) -> Result<(Arc<Node>, TcpListener)> {
    let cgroup = Cgroup::of(instance);
    cgroup.create()?;
    let (launcher, templates) = choose_vmm(config, instance, &cgroup).await?;
    let node = Arc::new(Node {
        launcher,
        templates,
        storage: Storage::adopt(
            instance,
            config
                .reserve_mib
                .unwrap_or(DEFAULT_RESERVE_MIB)
                .saturating_mul(MIB),
        )?,
        // A connection of its own, so that no transfer delays a heartbeat.
        store: StoreAccess::new(
            config.store_dir.clone(),
            cluster::server_client(credentials, &config.server)?,
        ),
        sandboxes: Sandboxes::default(),
        saved: SavedVms::open(&instance.dir)?,
        pool: Pool::default(),
        gateway: Gateway::take_over(&cgroup).await?,
        lease: RunLease::start(),
        memory_mib: config
            .memory_mib
            .unwrap_or(host::total_memory_mib()? * MEMORY_OVERCOMMIT),
    });
    // A node that cannot listen must leave the earlier one's watchdog at work.
    let listener = TcpListener::bind(config.listen)
        .await
        .to(&format!("listen on {}", config.listen))?;
    adopt::adopt_or_sweep(&node, &cgroup).await?;
    Ok((node, listener))
}

/// Settles on the first VMM that boots the templates, or has done so before.
async fn choose_vmm(
    config: &Config,
    instance: &Instance,
    cgroup: &Cgroup,
) -> Result<(Arc<Launcher>, Templates)> {
    let Images {
        kernel,
        modules,
        daemon,
        templates,
    } = &config.images;
    let archive = initramfs::build(daemon, modules).on("pack", modules)?;
    let initramfs = instance.dir.join("initramfs");
    fs::write(&initramfs, &archive).on("write", &initramfs)?;
    // The modules name the kernel's build. Its path does not count: each release has its own.
    let kernel_bytes = kernel.metadata().on("find", kernel)?.len();
    let guest_version = xxh3_64(&[&kernel_bytes.to_be_bytes()[..], &archive].concat());

    let attempt = async |vmm: Result<_>| {
        let older = config.older_firecracker_dirs.iter();
        let launcher = Arc::new(Launcher::new(
            vmm?,
            older
                .filter_map(|dir| vmm::firecracker(Some(dir)).ok())
                .collect(),
            kernel.clone(),
            initramfs.clone(),
            cgroup.clone(),
        ));
        let templates = Templates::new(
            &instance.dir,
            templates.clone(),
            config.imported_dir.clone(),
            launcher.clone(),
            guest_version,
        )?;
        templates.prepare().await?;
        Ok((launcher, templates))
    };
    let firecracker = || vmm::firecracker(config.firecracker_dir.as_deref());
    match config.vmm {
        VmmChoice::Firecracker => attempt(firecracker()).await,
        VmmChoice::Qemu => attempt(vmm::qemu()).await,
        VmmChoice::Auto => match attempt(firecracker()).await {
            Ok(chosen) => Ok(chosen),
            Err::<_, Error>(error) => {
                tracing::warn!(
                    reason = error.for_log(),
                    "falling back to QEMU's emulation, which is no security boundary"
                );
                attempt(vmm::qemu()).await
            }
        },
    }
}
