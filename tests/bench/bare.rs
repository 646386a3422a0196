//! The baseline: the VMM alone, restoring a snapshot from the files that the appliance uses.
//!
//! It has no jail or cgroup, and its taps and disk are made before the clock starts. The guest is
//! not woken.

use std::{
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use bulkhead_protocol::{
    Slot,
    guest::{CONTROL, Channel, EGRESS, Link, PORT, Request},
};
use bulkhead_tests::{Appliance, Namespace, Process, vmm};
use futures::{FutureExt, future::select_ok};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, TcpStream, UnixStream},
    time::sleep,
};

/// A snapshot's directory in the tenant's container.
#[derive(Debug)]
pub struct Files(pub PathBuf);

impl Files {
    /// `id` is a snapshot's, as the API gives it.
    pub fn of(appliance: &Appliance, id: &Value) -> Self {
        let mut all = appliance.in_containers("snapshots").into_iter();
        Self(all.find(|dir| dir.ends_with(id.as_str().unwrap())).unwrap())
    }

    /// Those from which the only VM was restored.
    pub fn behind(appliance: &Appliance) -> Self {
        let is_linked =
            |dir: &PathBuf| dir.join("memory").metadata().is_ok_and(|it| it.nlink() > 1);
        Self(
            appliance
                .in_containers("snapshots")
                .into_iter()
                .find(is_linked)
                .unwrap(),
        )
    }

    /// Takes its memory image out of the page cache, as it is when it has just been made.
    pub fn evict(&self) {
        let memory = File::open(self.0.join("memory")).unwrap();
        posix_fadvise(memory, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
    }
}

/// The VMM's command line.
#[derive(Debug)]
pub struct Bare(Vec<String>);

/// Dropping it ends its VMM and removes its files.
#[derive(Debug)]
pub struct BareVm {
    command: Command,
    process: Option<Child>,
    namespace: Namespace,
    dir: PathBuf,
}

impl Bare {
    /// `example` is a VMM that the appliance has restored.
    pub fn like(example: &Process) -> Self {
        let words = match &*vmm() {
            "firecracker" => "firecracker\0--api-sock\0control.sock".into(),
            _ => fs::read_to_string(format!("/proc/{}/cmdline", example.pid)).unwrap(),
        };
        Self(words.split_terminator('\0').map(String::from).collect())
    }

    pub fn prepare(&self, Files(snapshot): &Files) -> BareVm {
        let dir = snapshot.ancestors().nth(2).unwrap();
        let dir = dir.join(format!("bare-{}", fastrand::u32(..)));
        lay_out_files(snapshot, &dir);
        let namespace = Namespace::empty();
        [CONTROL, EGRESS]
            .iter()
            .for_each(|link| make_tap(&namespace, link));
        let mut command = Command::new(&self.0[0]);
        command
            .args(&self.0[1..])
            .current_dir(&dir)
            .stdout(Stdio::null());
        command.stdin(File::open(dir.join("state")).unwrap());
        BareVm {
            command,
            process: None,
            namespace,
            dir,
        }
    }
}

impl BareVm {
    /// Returns at the guest's first answer.
    pub async fn restore(&mut self) {
        self.process = Some(self.namespace.within(|| self.command.spawn().unwrap()));
        if vmm() == "firecracker" {
            let memory = json!({ "backend_type": "File", "backend_path": "memory" });
            let load =
                json!({ "snapshot_path": "state", "mem_backend": memory, "resume_vm": true });
            self.call("PUT /snapshot/load", load).await;
        } else {
            self.wait_until_qemu_runs().await;
        }
        let ping = Channel::open(connect(&self.namespace).await, Request::Ping).await;
        ping.unwrap().done().await.unwrap();
    }

    /// It would drop a packet that came earlier.
    async fn wait_until_qemu_runs(&self) {
        let mut lines = self.control().await.lines();
        let mut execute = async |command: &str| {
            let request = json!({ "execute": command }).to_string();
            lines.get_mut().write_all(request.as_bytes()).await.unwrap();
            loop {
                let line = lines.next_line().await.unwrap().unwrap();
                let mut line: Value = serde_json::from_str(&line).unwrap();
                if let Some(reply) = line.get_mut("return") {
                    return reply.take();
                }
            }
        };
        execute("qmp_capabilities").await;
        while execute("query-status").await["running"] != true {
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// Firecracker's, into the container. The guest is frozen throughout.
    pub async fn take_full_snapshot(&self) {
        self.call("PATCH /vm", json!({ "state": "Paused" })).await;
        let full = json!({ "snapshot_type": "Full", "snapshot_path": "new-state", "mem_file_path": "new-memory" });
        self.call("PUT /snapshot/create", full).await;
    }

    async fn call(&self, call: &str, body: Value) {
        let (mut control, body) = (self.control().await, body.to_string());
        let request = format!(
            "{call} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        control.write_all(request.as_bytes()).await.unwrap();
        let status = control.lines().next_line().await.unwrap().unwrap();
        assert!(status.starts_with("HTTP/1.1 204"), "{call}: {status}");
    }

    async fn control(&self) -> BufReader<UnixStream> {
        // The directory's own path is too long for a socket's.
        let dir = File::open(&self.dir).unwrap();
        let socket = format!("/proc/self/fd/{}/control.sock", dir.as_raw_fd());
        loop {
            match UnixStream::connect(&socket).await {
                Ok(stream) => return BufReader::new(stream),
                Err(_) => sleep(Duration::from_millis(1)).await,
            }
        }
    }
}

impl Drop for BareVm {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
        fs::remove_dir_all(&self.dir).unwrap();
    }
}

fn lay_out_files(snapshot: &Path, dir: &Path) {
    fs::create_dir(dir).unwrap();
    for shared in ["state", "memory"] {
        fs::hard_link(snapshot.join(shared), dir.join(shared)).unwrap();
    }
    let mut clone = Command::new("cp");
    clone
        .arg("--reflink=always")
        .arg(snapshot.join("disk"))
        .arg(dir);
    assert!(clone.status().unwrap().success());
    for slot in Slot::all() {
        let drive = File::create(dir.join(format!("volume{}", slot.index())));
        drive.unwrap().set_len(1 << 20).unwrap();
    }
}

/// To the guest daemon. Like a node, it makes several attempts, so that a dropped packet does not
/// cost a second.
pub async fn connect(namespace: &Namespace) -> TcpStream {
    let attempts = [0, 100, 300, 700].map(|delay| {
        async move {
            if delay > 0 {
                sleep(Duration::from_millis(delay)).await;
            }
            let socket = namespace.within(TcpSocket::new_v4)?;
            socket.connect((CONTROL.guest_address, PORT).into()).await
        }
        .boxed()
    });
    let (stream, _) = select_ok(attempts).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream.set_zero_linger().unwrap();
    stream
}

fn make_tap(namespace: &Namespace, link: &Link) {
    let mac = |bytes: [u8; 6]| bytes.map(|byte| format!("{byte:02x}")).join(":");
    let (tap, host, guest) = (link.tap, link.host_address, link.guest_address);
    for arguments in [
        format!("tuntap add {tap} mode tap"),
        format!("link set {tap} addrgenmode none"),
        format!("link set {tap} address {} up", mac(link.host_mac)),
        format!("address add {host}/{} dev {tap}", Link::PREFIX_LENGTH),
        format!(
            "neighbour add {guest} lladdr {} dev {tap} nud permanent",
            mac(link.guest_mac)
        ),
    ] {
        namespace.ip(&arguments);
    }
}
