//! The filesystem inside a container.

#![allow(unsafe_code)]

use std::{
    io,
    os::{fd::AsRawFd, unix::process::CommandExt},
    path::Path,
};

use nix::{
    fcntl::{OFlag, open},
    mount::{MsFlags, mount as mount_filesystem},
    sched::{CloneFlags, unshare},
    sys::stat::Mode,
    unistd::mkdir,
};

use crate::{
    error::{Context, Result},
    system::{self, files},
};

/// `struct btrfs_ioctl_dev_info_args`
#[repr(C)]
struct DeviceInfo {
    id: u64,
    uuid: [u8; 16],
    allocated: u64,
    total: u64,
    rest: [u8; 4056],
}

/// `struct btrfs_ioctl_vol_args`
#[repr(C)]
struct VolumeArguments {
    fd: i64,
    text: [u8; 4088],
}

nix::ioctl_write_ptr!(resize, 0x94, 3, VolumeArguments);
nix::ioctl_readwrite!(device_info, 0x94, 30, DeviceInfo);

pub fn format(device: &Path) -> Result<()> {
    // A second copy of the metadata in the same file would protect nothing.
    system::run("mkfs.btrfs", b"", |mkfs| {
        // SAFETY: it makes system calls only.
        unsafe { mkfs.pre_exec(hide_mounts) };
        mkfs.args(["--quiet", "--nodiscard", "--metadata", "single"])
            .arg(device)
    })
    .map(drop)
}

/// `mkfs.btrfs` looks at the file behind every mounted loop device, and gives up if one of those
/// is another container's whose storage daemon has died.
fn hide_mounts() -> io::Result<()> {
    let (none, tmpfs) = (None::<&str>, Some("tmpfs"));
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_filesystem(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    mount_filesystem(tmpfs, "/proc", tmpfs, MsFlags::empty(), none)?;
    mkdir("/proc/self", Mode::S_IRWXU)?;
    open("/proc/self/mounts", OFlag::O_CREAT, Mode::S_IRUSR)?;
    Ok(())
}

/// Compression stays off, or extents could not be compared. Devices and programs stay allowed,
/// since the jails hold both. Freed blocks are discarded, where the device passes that on.
pub fn mount(device: &Path, at: &Path) -> Result<()> {
    mount_filesystem(
        Some(device),
        at,
        Some("btrfs"),
        MsFlags::MS_NOATIME | MsFlags::MS_NOSUID,
        Some("discard"),
    )
    .on("mount", device)
}

/// The part of the device that no block group has taken yet. Unlike free space, this counts
/// writes that are still in the page cache, and it is what metadata needs in order to grow.
pub fn unallocated_bytes(mounted_at: &Path) -> Result<u64> {
    let root = files::open(mounted_at)?;
    let mut info = DeviceInfo {
        id: 1,
        uuid: [0; 16],
        allocated: 0,
        total: 0,
        rest: [0; 4056],
    };
    // SAFETY: the descriptor is open, and `info` has the kernel's layout.
    unsafe { device_info(root.as_raw_fd(), &mut info) }.on("measure", mounted_at)?;
    Ok(info.total.saturating_sub(info.allocated))
}

pub fn grow_to_device(mounted_at: &Path) -> Result<()> {
    let root = files::open(mounted_at)?;
    let mut arguments = VolumeArguments {
        fd: 0,
        text: [0; 4088],
    };
    arguments.text[..3].copy_from_slice(b"max");
    // SAFETY: the descriptor is open, and `arguments` has the kernel's layout.
    unsafe { resize(root.as_raw_fd(), &arguments) }
        .map(drop)
        .on("grow", mounted_at)
}
