//! What must hold before the installer changes anything.

use std::{fs, net::TcpListener, path::Path, process::Stdio, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use bulkhead_node::host::{encryption, total_memory_mib};
use bulkhead_offline_bundle::{Installation, Manifest, Release, require_room};
use bulkhead_protocol::node::Encryption;
use serde_json::json;
use time::OffsetDateTime;
use tokio::{process::Command, time::timeout};

use super::{appliance::Appliance, packages, say};
use crate::{
    doctor::{
        self, Check,
        Status::{Failed, Warning},
    },
    images,
    roles::server,
};

/// What the packages take once they are installed.
const PACKAGES_BYTES: u64 = 1024 * 1024 * 1024;
/// A little under 4 and 2 GiB, of which the kernel keeps some.
const NODE_MEMORY_MIB: u64 = 3584;
const SERVER_MEMORY_MIB: u64 = 1792;
/// For a hardware clock that is set to local time.
const CLOCK_SLACK: Duration = Duration::from_hours(24);
const BOOT_PATIENCE: Duration = Duration::from_secs(120);

/// An appliance that is installed already holds its own port, and may have filled its disk.
pub fn before_unpacking(
    appliance: &Appliance,
    manifest: &Manifest,
    host: &Installation,
    is_first: bool,
) -> Result<()> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let has_node = appliance.state.role.has_node();
    let has_systemd = Path::new("/run/systemd/system").exists();
    let mut checks = vec![
        Check::new(
            "system",
            Failed,
            system(&read("/etc/os-release"), has_systemd),
        ),
        Check::new(
            "clock",
            Failed,
            clock(OffsetDateTime::now_utc(), manifest.label.created),
        ),
        Check::new("memory", Failed, memory(total_memory_mib()?, has_node)),
        Check::new("swap", Warning, doctor::swap(&read("/proc/swaps"))),
    ];
    if appliance.state.role.has_server() {
        checks.push(Check::new(
            "configuration",
            Failed,
            configuration(appliance),
        ));
    }
    if is_first {
        checks.extend([
            Check::new("port", Failed, port(appliance)),
            Check::new("disk", Failed, doctor::disk(appliance.dir.path())),
            Check::new("system disk", Failed, room_for_programs(manifest, host)),
        ]);
    }
    if has_node {
        checks.extend([
            Check::new("btrfs", Failed, doctor::btrfs()),
            Check::new("tun", Failed, doctor::device("/dev/net/tun", "tun")),
            Check::new("cgroups", Failed, doctor::cgroups()),
            Check::new("encryption", Failed, containers(appliance)),
        ]);
    }
    if appliance.needs_kvm() {
        checks.push(Check::new("cpu", Failed, kvm()));
    }
    report(&checks)
}

pub async fn of_release(appliance: &Appliance, release: &Release) -> Result<()> {
    let mut checks = vec![Check::new(
        "packages",
        Failed,
        packages::rehearse(release, appliance),
    )];
    if appliance.needs_kvm() {
        checks.push(Check::new("kvm", Failed, boot(release).await));
    }
    report(&checks)
}

pub fn report(checks: &[Check]) -> Result<()> {
    checks.iter().for_each(|check| say(&check.to_string()));
    ensure!(
        !checks.iter().any(Check::has_failed),
        "a check failed, so nothing was changed"
    );
    Ok(())
}

fn system(os_release: &str, has_systemd: bool) -> Result<String> {
    let has = |field| {
        os_release
            .lines()
            .any(|line| line.replace('"', "") == field)
    };
    ensure!(
        has("ID=debian") && has("VERSION_ID=12"),
        "the bundle's packages are for Debian 12"
    );
    ensure!(has_systemd, "systemd is not running");
    Ok("Debian 12, with systemd".into())
}

/// With no network there is nothing else to compare the clock with.
fn clock(now: OffsetDateTime, bundle_made: OffsetDateTime) -> Result<String> {
    let shown = format!("{} {:02}:{:02} UTC", now.date(), now.hour(), now.minute());
    ensure!(
        now + CLOCK_SLACK >= bundle_made,
        "it says {shown}, but the bundle was made on {}: set it, or no client will accept the certificates",
        bundle_made.date()
    );
    Ok(shown)
}

fn memory(total_mib: u64, has_node: bool) -> Result<String> {
    let needed = if has_node {
        NODE_MEMORY_MIB
    } else {
        SERVER_MEMORY_MIB
    };
    ensure!(
        total_mib >= needed,
        "{total_mib} MiB, and this role needs {} GiB",
        needed.div_ceil(1024)
    );
    Ok(format!("{total_mib} MiB"))
}

fn configuration(appliance: &Appliance) -> Result<String> {
    server::site_certificate(&appliance.config)?;
    appliance.config.module_access()?;
    Ok(appliance.dir.config().display().to_string())
}

fn port(appliance: &Appliance) -> Result<String> {
    let address = match appliance.state.role.has_server() {
        true => appliance.config.listen(),
        false => appliance
            .config
            .node
            .address
            .context("[node] needs `address`")?,
    };
    TcpListener::bind(address).map_err(|error| server::listen_error(address, &error))?;
    Ok(format!("{address} is free"))
}

fn room_for_programs(manifest: &Manifest, host: &Installation) -> Result<String> {
    require_room(
        &host.dir(),
        manifest.total_bytes().saturating_add(PACKAGES_BYTES),
    )?;
    require_room("/usr".as_ref(), PACKAGES_BYTES)?;
    Ok(format!("room in {} and /usr", host.dir().display()))
}

fn containers(appliance: &Appliance) -> Result<String> {
    ensure!(
        appliance.emulates() || encryption() == Encryption::DmCrypt,
        "the kernel has no dm-crypt: boot one that does, such as Debian's"
    );
    doctor::containers()
}

fn kvm() -> Result<String> {
    crate::host::require_kvm()
        .context("Firecracker cannot run here, though --emulate can, for evaluation")?;
    Ok("it virtualises, and /dev/kvm opens".into())
}

/// Boots the release's kernel with no disk, which takes none of the packages that a node needs.
/// A kernel that gets as far as missing its root has run all of its start-up.
async fn boot(release: &Release) -> Result<String> {
    let firecracker = release.firecracker().context(
        "this is an evaluation bundle, without Firecracker: it runs only under emulation (--emulate)",
    )?;
    let machine = json!({
        "boot-source": {
            "kernel_image_path": images::kernel_in(&release.images())?,
            "boot_args": "console=ttyS0 quiet panic=-1 reboot=k pci=off i8042.noaux i8042.nomux i8042.dumbkbd",
        },
        "drives": [],
        "machine-config": { "vcpu_count": 1, "mem_size_mib": 256 },
    });
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, machine.to_string())?;
    let mut vmm = Command::new(firecracker.join("firecracker"));
    vmm.args(["--no-api", "--level", "Warning", "--config-file"])
        .arg(file.path());
    let output = timeout(
        BOOT_PATIENCE,
        vmm.stdin(Stdio::null()).kill_on_drop(true).output(),
    )
    .await;
    let output = output
        .context("a guest does not boot: in a virtual machine, check its nested virtualisation")?
        .context("cannot run Firecracker")?;
    let console = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if !console.contains("Unable to mount root fs") {
        bail!("a guest did not boot:\n{}", console.trim());
    }
    Ok("Firecracker booted a guest".into())
}

#[cfg(test)]
mod tests {
    use time::macros::datetime;

    use super::*;

    #[test]
    fn a_host_that_cannot_serve_is_told_why() {
        let debian = |version| format!("NAME=\"Debian\"\nVERSION_ID=\"{version}\"\nID=debian\n");
        let made = datetime!(2026-03-01 12:00 UTC);
        for finding in [
            system(&debian(12), true),
            clock(datetime!(2026-03-01 04:00 UTC), made),
            memory(3900, true),
            memory(1900, false),
        ] {
            finding.unwrap();
        }
        for (finding, expected) in [
            (system(&debian(13), true), "for Debian 12"),
            (system(&debian(12), false), "systemd"),
            (
                clock(datetime!(2001-01-01 00:00 UTC), made),
                "made on 2026-03-01",
            ),
            (memory(1900, true), "needs 4 GiB"),
        ] {
            let error = finding.unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
