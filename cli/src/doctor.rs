//! `bulkhead doctor`: what this host lacks, and how to mend it.

use std::{fmt, fs, path::Path, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use bulkhead_kms::KeyFile;
use bulkhead_node::host::{encryption, find_program};
use bulkhead_offline_bundle::{Installation, Role};
use bulkhead_protocol::node::{Encryption, VmmKind};
use bulkhead_server::admin::{KeyDetails, KeyState};
use serde::Serialize;

use crate::{
    admin, backup,
    config::ConfigFile,
    data_dir::DataDir,
    host,
    images::{GuestOptions, Vmm},
    roles::{postgres, server},
};

const GIB: u64 = 1024 * 1024 * 1024;
const ENOUGH_DISK_GIB: u64 = 10;
const APPLIANCE_TIMEOUT: Duration = Duration::from_secs(10);
const EMULATION: &str = "QEMU's emulation is slow, and no security boundary";
const NODE_CHECKS: [&str; 8] = [
    "programs",
    "kvm",
    "firecracker",
    "encryption",
    "btrfs",
    "tun",
    "cgroups",
    "images",
];
const SERVER_CHECKS: [&str; 2] = ["appliance_key", "backups"];

#[derive(Debug, clap::Args)]
pub struct Doctor {
    /// Print the checks as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    guests: GuestOptions,
    #[command(flatten)]
    config: ConfigFile,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// Bulkhead runs, but not as it should in production.
    Warning,
    /// Bulkhead does not run.
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    status: Status,
    pub detail: String,
}

impl Check {
    pub fn new(name: &'static str, otherwise: Status, finding: Result<String>) -> Self {
        let (status, detail) = match finding {
            Ok(detail) => (Status::Ok, detail),
            Err(error) => (otherwise, format!("{error:#}")),
        };
        Self {
            name,
            status,
            detail,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.status == Status::Failed
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = format!("{:?}", self.status).to_lowercase();
        write!(f, "{status:8} {:14} {}", self.name, self.detail)
    }
}

impl Doctor {
    pub fn of(guests: GuestOptions, config: ConfigFile) -> Self {
        Self {
            json: false,
            guests,
            config,
        }
    }

    /// Fails if any check does.
    pub async fn run(mut self, dir: &DataDir) -> Result<ExitCode> {
        self.guests
            .settle(&self.config.load(dir).unwrap_or_default());
        let checks = self.checks(dir).await;
        let ok = !checks.iter().any(Check::has_failed);
        if self.json {
            println!("{:#}", serde_json::json!({ "ok": ok, "checks": checks }));
        } else {
            checks.iter().for_each(|check| println!("{check}"));
        }
        Ok(if ok {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }

    pub async fn checks(&self, dir: &DataDir) -> Vec<Check> {
        use Status::{Failed, Warning};
        let role = installed_role(dir).unwrap_or(Role::AllInOne);
        let without_firecracker = if self.guests.vmm == Vmm::Firecracker {
            Failed
        } else {
            Warning
        };
        let checks = [
            (
                "root",
                Failed,
                host::require_root().map(|()| "running as root".into()),
            ),
            (
                "programs",
                Failed,
                host::require_node_programs(self.guests.vmm).map(|()| "all installed".into()),
            ),
            ("configuration", Failed, self.configuration(dir, role)),
            ("kvm", without_firecracker, kvm()),
            ("firecracker", Warning, self.firecracker()),
            ("encryption", Failed, containers()),
            ("btrfs", Failed, btrfs()),
            ("tun", Failed, device("/dev/net/tun", "tun")),
            ("cgroups", without_firecracker, cgroups()),
            (
                "swap",
                Warning,
                swap(&fs::read_to_string("/proc/swaps").unwrap_or_default()),
            ),
            ("disk", Warning, disk(dir.path())),
            ("images", Warning, self.images()),
            ("appliance_key", Warning, self.appliance_key(dir)),
            ("backups", Warning, backups(dir)),
            ("store", Failed, store(dir).await),
            ("tenant_keys", Warning, tenant_keys(dir).await),
            ("appliance", Warning, appliance(dir).await),
        ];
        let needless: &[_] = match role {
            Role::AllInOne => &[],
            Role::Server => &NODE_CHECKS,
            Role::Node => &SERVER_CHECKS,
        };
        let check = |(name, otherwise, finding)| match needless.contains(&name) {
            true => Check::new(name, otherwise, Ok("not needed in this host's role".into())),
            false => Check::new(name, otherwise, finding),
        };
        checks.map(check).into()
    }

    fn configuration(&self, dir: &DataDir, role: Role) -> Result<String> {
        let config = self.config.load(dir)?;
        server::site_certificate(&config)?;
        config.module_access()?;
        Ok(match config.database_url {
            _ if !role.has_server() => "for a node alone".into(),
            Some(_) => "with an outside PostgreSQL".into(),
            None => format!(
                "with a private PostgreSQL from {}",
                postgres::find_programs(dir)?.display()
            ),
        })
    }

    fn appliance_key(&self, dir: &DataDir) -> Result<String> {
        let Some(holder) = self.config.load(dir)?.appliance_key else {
            bail!(
                "it is a plain file in {}, which is weaker and does not protect a stolen host: have Vault, an HSM or a systemd credential hold it, with [appliance_key] in the configuration",
                dir.server().display()
            );
        };
        let (file, holder) = (KeyFile::in_dir(&dir.server()), holder.describe());
        ensure!(
            file.is_wrapped()? || !file.path().exists(),
            "it is still a plain file: restart the appliance to move it to {holder}"
        );
        Ok(format!("held by {holder}"))
    }

    fn firecracker(&self) -> Result<String> {
        ensure!(
            self.guests.has_firecracker(),
            "not found: with KVM, `bulkhead prepare` fetches it; --firecracker-dir names a local copy"
        );
        Ok("found, with its jailer".into())
    }

    fn images(&self) -> Result<String> {
        ensure!(
            self.guests.has_images(),
            "the guest kernel or a template is not built: run `bulkhead prepare`"
        );
        Ok(format!("built, in {}", self.guests.cache.dir.display()))
    }
}

/// `None` unless the installer set up this data directory.
fn installed_role(dir: &DataDir) -> Option<Role> {
    let state = Installation::on_this_host().state().ok()??;
    (state.data_dir == dir.path()).then_some(state.role)
}

fn kvm() -> Result<String> {
    if let Err(error) = host::require_kvm() {
        bail!("{error}. Until then sandboxes run on QEMU. {EMULATION}");
    }
    Ok("the CPU virtualises, and /dev/kvm opens".into())
}

pub fn containers() -> Result<String> {
    device("/dev/loop-control", "loop")?;
    if encryption() == Encryption::DmCrypt {
        return Ok("LUKS through dm-crypt".into());
    }
    device("/dev/fuse", "fuse")
        .context("the kernel has no dm-crypt, and FUSE cannot stand in for it")?;
    Ok("LUKS through qemu-storage-daemon; a kernel with dm-crypt is faster, and returns freed space".into())
}

pub fn btrfs() -> Result<String> {
    let loaded = fs::read_to_string("/proc/filesystems")?.contains("\tbtrfs\n");
    let loadable = || {
        let mut modprobe = std::process::Command::new(find_program("modprobe")?);
        modprobe
            .args(["--quiet", "--dry-run", "btrfs"])
            .status()
            .ok()
            .filter(|status| status.success())
    };
    ensure!(
        loaded || loadable().is_some(),
        "the kernel has no btrfs: boot one that does, such as Debian's"
    );
    Ok("the kernel has it".into())
}

pub fn device(path: &str, module: &str) -> Result<String> {
    ensure!(
        Path::new(path).exists(),
        "{path} is missing: run `modprobe {module}`"
    );
    Ok(format!("{path} exists"))
}

pub fn cgroups() -> Result<String> {
    let controllers = fs::read_to_string("/sys/fs/cgroup/cgroup.controllers").unwrap_or_default();
    ensure!(
        ["cpu", "memory", "pids"]
            .iter()
            .all(|needed| controllers.split_whitespace().any(|name| name == *needed)),
        "no cgroup v2 with the cpu, memory and pids controllers: boot with systemd.unified_cgroup_hierarchy=1"
    );
    Ok("version 2".into())
}

pub fn swap(swaps: &str) -> Result<String> {
    let areas = swaps
        .lines()
        .skip(1)
        .filter_map(|line| line.split_whitespace().next());
    let on_disk: Vec<_> = areas
        .filter(|area| !area.starts_with("/dev/zram"))
        .collect();
    ensure!(
        on_disk.is_empty(),
        "guests' memory and keys can be swapped to {}: unless that is encrypted, run `swapoff -a`",
        on_disk.join(", ")
    );
    Ok("none on disk".into())
}

pub fn disk(dir: &Path) -> Result<String> {
    let free_gib = host::free_bytes(dir)? / GIB;
    let free = format!("{free_gib} GiB free for {}", dir.display());
    ensure!(
        free_gib >= ENOUGH_DISK_GIB,
        "only {free}: make room, or choose another --data-dir"
    );
    Ok(free)
}

fn backups(dir: &DataDir) -> Result<String> {
    host::require_programs(&[backup::AGE])?;
    backup::public_key(dir)?;
    Ok("a recovery key has been issued".into())
}

async fn store(dir: &DataDir) -> Result<String> {
    let admin = admin::Client::new(dir.path());
    let Ok(Ok(status)) = tokio::time::timeout(APPLIANCE_TIMEOUT, admin.store()).await else {
        return Ok("not checked, since no appliance answers".into());
    };
    let place = admin::store::describe(&status);
    match status.fault {
        Some(fault) => bail!("it should be {place}, but {fault}"),
        None => Ok(place),
    }
}

async fn tenant_keys(dir: &DataDir) -> Result<String> {
    let admin = admin::Client::new(dir.path());
    let Ok(Ok(keys)) = tokio::time::timeout(APPLIANCE_TIMEOUT, admin.keys(None)).await else {
        return Ok("not checked, since no appliance answers".into());
    };
    let count = |test: fn(&KeyDetails) -> bool| keys.iter().filter(|key| test(key)).count();
    let inactive = count(|key| key.status.state != KeyState::Active);
    let (weaker, all) = (count(|key| key.status.warning.is_some()), keys.len());
    ensure!(
        inactive == 0,
        "{inactive} of {all} revoked or unreachable: see `bulkhead key status`"
    );
    ensure!(
        weaker == 0,
        "the appliance holds {weaker} of {all}, which is weaker than a key that its tenant can take away: see `bulkhead key set`"
    );
    Ok("all active, and held by their tenants".into())
}

async fn appliance(dir: &DataDir) -> Result<String> {
    let admin = admin::Client::new(dir.path());
    let Ok(nodes) = tokio::time::timeout(APPLIANCE_TIMEOUT, admin.nodes())
        .await
        .context("it does not answer")?
    else {
        return Ok(format!("none answers in {}", dir.path().display()));
    };
    let vmms: Vec<_> = nodes
        .iter()
        .filter_map(|node| Some((&node.name, node.vmm?)))
        .collect();
    let described: Vec<_> = vmms
        .iter()
        .map(|(name, vmm)| format!("node {name} runs sandboxes on {vmm}"))
        .collect();
    let described = described.join("; ");
    ensure!(!vmms.is_empty(), "it runs, but no node has reported yet");
    ensure!(
        vmms.iter().all(|(_, vmm)| *vmm == VmmKind::Firecracker),
        "{described}. {EMULATION}"
    );
    Ok(described)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_swap_on_a_disk_is_a_risk() {
        let in_memory = "Filename\tType\tSize\n/dev/zram0\tpartition\t1024\n";
        assert!(swap(in_memory).is_ok());
        let error = swap(&format!("{in_memory}/swapfile\tfile\t2048\n")).unwrap_err();
        assert!(
            error.to_string().contains("swapped to /swapfile:"),
            "{error}"
        );
    }
}
