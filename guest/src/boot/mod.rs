//! From the initramfs to a machine that can run commands.
//!
//! The initramfs holds this program, `/dev/console`, and the drivers in `/modules`.

mod network;
mod root;

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
};

pub use network::{connect_network, name_resolver};
use nix::{
    mount::{MsFlags, mount},
    sys::resource::{Resource, setrlimit},
};

use crate::{
    failure::{Context, Result},
    kernel,
};

const NO_DEVICES: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);
const NO_PROGRAMS: MsFlags = NO_DEVICES.union(MsFlags::MS_NOEXEC);

/// Type, mount point, flags and options.
type Filesystem = (&'static str, &'static str, MsFlags, &'static str);

const DEVICES: Filesystem = ("devtmpfs", "/dev", MsFlags::MS_NOSUID, "mode=755,size=4m");
const FILESYSTEMS: [Filesystem; 8] = [
    ("proc", "/proc", NO_PROGRAMS, ""),
    ("sysfs", "/sys", NO_PROGRAMS, ""),
    DEVICES,
    (
        "devpts",
        "/dev/pts",
        MsFlags::MS_NOSUID,
        "gid=5,mode=620,ptmxmode=666",
    ),
    // Killing a process frees nothing in a tmpfs, so together they stay below the workload's limit.
    ("tmpfs", "/dev/shm", NO_DEVICES, "mode=1777,size=50%"),
    ("tmpfs", "/run", NO_DEVICES, "mode=755,size=5%"),
    ("tmpfs", "/run/lock", NO_PROGRAMS, "mode=1777,size=1m"),
    // Without `favordynmods`, each command would wait an RCU grace period to join its cgroup.
    ("cgroup2", "/sys/fs/cgroup", NO_PROGRAMS, "favordynmods"),
];

const LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

const SETTINGS: [(&str, u32); 2] = [
    // The defaults follow the size of memory, and are too small for a tree of npm packages.
    ("/proc/sys/fs/inotify/max_user_watches", 131_072),
    ("/proc/sys/fs/inotify/max_user_instances", 1024),
];

/// The soft and the hard limit, which commands inherit.
const OPEN_FILES: (u64, u64) = (65_536, 1_048_576);

pub fn prepare_machine() -> Result<()> {
    mount_filesystem(DEVICES)?;
    root::load_drivers()?;
    root::switch()?;
    FILESYSTEMS.into_iter().try_for_each(mount_filesystem)?;
    for (link, target) in LINKS {
        symlink(target, link).at("make", link)?;
    }
    // The kernel itself opens null, zero, full, random, urandom, tty and ptmx to everyone.
    if fs::exists("/dev/fuse").unwrap_or(false) {
        fs::set_permissions("/dev/fuse", Permissions::from_mode(0o666))
            .at("open up", "/dev/fuse")?;
    }
    for (path, value) in SETTINGS {
        kernel::set(path, value)?;
    }
    setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES.0, OPEN_FILES.1)
        .context("raise the limit on open files")
}

fn mount_filesystem((kind, path, flags, options): Filesystem) -> Result<()> {
    fs::create_dir_all(path).at("make", path)?;
    mount(Some(kind), path, Some(kind), flags, Some(options)).at("mount", path)
}
