//! QEMU's `microvm` under software emulation, for hosts where Firecracker cannot run.

use std::{
    ffi::OsStr,
    path::PathBuf,
    process::{Command, Stdio},
};

use async_trait::async_trait;
use bulkhead_protocol::{
    Part, Slot,
    guest::{CONTROL, EGRESS},
    node::{Platform, Size, VmmKind},
};
use nix::unistd::Pid;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    BYTES_PER_SECOND, DISK_OPERATIONS_PER_SECOND, KERNEL_ARGUMENTS, Launch, Machine, Pages, Vmm,
    drives,
    jail::{self, Jail},
    mac_address,
    private_pages::PrivatePages,
    qemu_jail,
};
use crate::{
    error::{Context, Result},
    guest::PATIENCE,
    host,
    network::Namespace,
    system::{self, blocking, files, process::Process, qmp::Qmp},
};

const PROGRAM: &str = "qemu-system-x86_64";

#[derive(Debug)]
pub struct Qemu {
    program: PathBuf,
    platform: Platform,
}

impl Qemu {
    pub fn find() -> Result<Self> {
        let found = host::require_program(PROGRAM)?;
        let program = found.canonicalize().on("find", &found)?;
        let version = system::run_at(&program, b"", |qemu| qemu.arg("--version"))?;
        Ok(Self {
            program,
            platform: super::platform(VmmKind::Qemu, &version),
        })
    }
}

/// Paths are relative to the jail. A restore reads the device state from standard input.
pub fn arguments(size: Size, launch: Launch) -> Vec<String> {
    let Size {
        vcpus, memory_mib, ..
    } = size;
    let mut options = vec![
        (
            "-machine",
            "microvm,memory-backend=ram,rtc=on,suppress-vmdesc=on".to_owned(),
        ),
        ("-accel", "tcg,tb-size=128".to_owned()),
        ("-cpu", "max".to_owned()),
        ("-smp", vcpus.to_string()),
        ("-m", memory_mib.to_string()),
        (
            "-object",
            format!(
                "memory-backend-file,id=ram,mem-path={},size={memory_mib}M,share=off,dump=off,merge=off",
                jail::MEMORY
            ),
        ),
        (
            "-sandbox",
            "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny".to_owned(),
        ),
        ("-display", "none".to_owned()),
        ("-action", "reboot=shutdown".to_owned()),
        (
            "-chardev",
            format!("file,id=console,path={},append=on", jail::CONSOLE),
        ),
        ("-serial", "chardev:console".to_owned()),
        ("-qmp", format!("unix:{},server=on,wait=off", jail::SOCKET)),
        // The saved state has no configuration section for a restore to expect.
        ("-global", "migration.send-configuration=off".to_owned()),
        // No switch has to learn that the guest has moved, and telling one keeps the guest busy.
        ("-global", "migration.announce-rounds=0".to_owned()),
        ("-global", "virtio-mmio.force-legacy=off".to_owned()),
    ];
    for name in drives() {
        // Only snapshots outlast a crash, so the guest's flushes would protect nothing.
        let drive = format!(
            "id={name},file={name},format=raw,if=none,cache=unsafe,werror=report,file.locking=off,\
             throttling.bps-total={BYTES_PER_SECOND},throttling.iops-total={DISK_OPERATIONS_PER_SECOND}"
        );
        options.extend([
            ("-drive", drive),
            ("-device", format!("virtio-blk-device,drive={name}")),
        ]);
    }
    for link in [CONTROL, EGRESS] {
        let (tap, mac) = (link.tap, mac_address(link.guest_mac));
        options.extend([
            (
                "-netdev",
                format!("tap,id={tap},ifname={tap},script=no,downscript=no"),
            ),
            (
                "-device",
                format!("virtio-net-device,netdev={tap},mac={mac}"),
            ),
        ]);
    }
    match launch {
        Launch::Boot => options.extend([
            ("-kernel", jail::KERNEL.to_owned()),
            ("-initrd", jail::INITRAMFS.to_owned()),
            ("-append", kernel_arguments()),
        ]),
        Launch::Restore => options.push(("-incoming", "fd:0".to_owned())),
    }
    let flags = ["-nodefaults", "-no-user-config"].map(str::to_owned);
    flags
        .into_iter()
        .chain(
            options
                .into_iter()
                .flat_map(|(name, value)| [name.to_owned(), value]),
        )
        .collect()
}

fn kernel_arguments() -> String {
    // With addresses randomised, QEMU would translate a program afresh each time that it runs.
    // QEMU 7.2's `cmpxchg16b` can leave garbage in the flags, which crashes the kernel's allocator.
    let arguments = format!("{KERNEL_ARGUMENTS} reboot=t norandmaps clearcpuid=cx16");
    // The guest reads the host's counter. On a busy host it would measure the rate wrongly.
    match host::tsc_khz() {
        Some(khz) => format!("{arguments} tsc=reliable tsc_early_khz={khz}"),
        None => arguments,
    }
}

#[async_trait]
impl Vmm for Qemu {
    fn platform(&self) -> &Platform {
        &self.platform
    }

    fn program_name(&self) -> &OsStr {
        OsStr::new(PROGRAM)
    }

    /// QEMU 7.2 opens the file for writing even to map it privately. A QEMU that a guest has
    /// taken over could spoil that tenant's other clones: one more reason why it is no boundary.
    fn memory_mode(&self) -> u32 {
        0o666
    }

    fn spawn(
        &self,
        jail: &Jail,
        namespace: &Namespace,
        size: Size,
        launch: Launch,
    ) -> Result<Process> {
        let state = match launch {
            Launch::Boot => Stdio::null(),
            // The VMM has not run yet, so its directory can still be trusted.
            Launch::Restore => files::open(&jail.root().join(jail::STATE))?.into(),
        };
        let mut qemu = Command::new(&self.program);
        qemu.args(arguments(size, launch))
            .stdin(state)
            .stdout(jail.console()?)
            .stderr(jail.console()?);
        Process::spawn(qemu, &jail.cgroup, qemu_jail::prepare(jail, namespace)?)
    }

    async fn connect(&self, jail: &Jail, process: &Process) -> Result<Box<dyn Machine>> {
        let qmp = Qmp::negotiate(process.connect(&jail.root(), jail::SOCKET).await?).await?;
        Ok(Box::new(Monitor {
            qmp,
            jail: jail.clone(),
            pid: process.pid(),
            saved: PrivatePages::default(),
        }))
    }
}

#[derive(Debug)]
struct Monitor {
    qmp: Qmp,
    jail: Jail,
    pid: Pid,
    saved: PrivatePages,
}

#[async_trait]
impl Machine for Monitor {
    /// The command line has said it all, but QEMU drops a packet that comes while it loads.
    async fn start(&mut self, _size: Size, _launch: Launch) -> Result<()> {
        let started = Instant::now();
        while self.qmp.execute("query-status", json!({})).await?["status"] == "inmigrate"
            && started.elapsed() < PATIENCE
        {
            sleep(system::poll_interval(started)).await;
        }
        Ok(())
    }

    async fn pause(&mut self) -> Result<()> {
        self.qmp.execute("stop", json!({})).await.map(drop)
    }

    async fn resume(&mut self) -> Result<()> {
        self.qmp.execute("cont", json!({})).await.map(drop)
    }

    async fn save(&mut self, pages: Pages) -> Result<()> {
        // Despite its name this needs no Xen. It is the one command that saves state without RAM.
        let arguments = json!({ "filename": jail::SAVED_STATE, "live": false });
        self.qmp
            .execute("xen-save-devices-state", arguments)
            .await?;

        let known = std::mem::take(&mut self.saved);
        let mut saved = if pages == Pages::Changed {
            known
        } else {
            PrivatePages::default()
        };
        let (pid, target) = (self.pid, self.jail.file(jail::SAVED_MEMORY));
        self.saved = blocking(move || {
            saved
                .update(pid, jail::MEMORY, &files::open_writable(&target)?)
                .to("copy a guest's memory")?;
            Ok(saved)
        })
        .await?;
        Ok(())
    }

    async fn resize_drive(&mut self, slot: Slot, bytes: u64) -> Result<()> {
        self.qmp
            .execute(
                "block_resize",
                json!({ "device": Part::Volume(slot), "size": bytes }),
            )
            .await
            .map(drop)
    }
}
