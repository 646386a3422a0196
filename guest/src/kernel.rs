//! The system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::process::{CommandExt, ExitStatusExt},
    },
    path::Path,
    process::{Command, ExitStatus},
};

use bulkhead_protocol::guest::TerminalSize;
use nix::{
    errno::Errno,
    libc,
    unistd::{self, Gid, Uid},
};
use tokio::io::{Interest, unix::AsyncFd};

use crate::{
    account::Account,
    failure::{Context, Result},
};

mod ioctl {
    use nix::{libc, request_code_write};

    /// `struct rand_pool_info`.
    #[repr(C)]
    pub struct Entropy {
        pub bits: libc::c_int,
        pub bytes: libc::c_int,
        pub data: [u8; 32],
    }

    const RNDADDENTROPY: libc::c_ulong =
        request_code_write!(b'R', 3, size_of::<[libc::c_int; 2]>());

    nix::ioctl_write_ptr_bad!(add_entropy, RNDADDENTROPY, Entropy);
    nix::ioctl_none!(reseed, b'R', 7);
    nix::ioctl_none!(flush_buffers, 0x12, 97);
    nix::ioctl_write_ptr!(resize_ext4, b'f', 16, u64);
    nix::ioctl_write_ptr_bad!(set_window_size, libc::TIOCSWINSZ, libc::winsize);
    nix::ioctl_write_int_bad!(set_controlling_terminal, libc::TIOCSCTTY);
}

/// Writes one of the kernel's settings, under `/proc` or `/sys`.
pub fn set(path: impl AsRef<Path>, value: impl ToString) -> Result<()> {
    fs::write(&path, value.to_string()).at("set", path)
}

/// Has the runtime poll a descriptor.
pub fn register(descriptor: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the descriptor is owned, so it stays open, and no caller swaps it for another.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

/// Mixes `seed` into the entropy pool, and makes the generator take it up at once.
pub fn reseed(random: &File, seed: &[u8; 32]) -> nix::Result<()> {
    let entropy = ioctl::Entropy {
        bits: 256,
        bytes: 32,
        data: *seed,
    };
    // SAFETY: `entropy` outlives the call and holds as many bytes as it declares.
    unsafe { ioctl::add_entropy(random.as_raw_fd(), &entropy) }?;
    // SAFETY: the request takes no argument.
    unsafe { ioctl::reseed(random.as_raw_fd()) }.map(drop)
}

/// Moves up to `bytes` into or out of a pipe, by reference to their pages. It never waits for the pipe.
pub fn splice(from: impl AsFd, to: impl AsFd, bytes: usize) -> nix::Result<usize> {
    let (from, to) = (from.as_fd().as_raw_fd(), to.as_fd().as_raw_fd());
    let here = std::ptr::null_mut();
    // SAFETY: both descriptors are open, and the kernel accepts null offsets.
    let moved = unsafe { libc::splice(from, here, to, here, bytes, libc::SPLICE_F_NONBLOCK) };
    Errno::result(moved).map(isize::cast_unsigned)
}

/// Forgets the cached blocks of a drive.
pub fn flush_buffers(drive: &File) -> nix::Result<()> {
    // SAFETY: the request takes no argument.
    unsafe { ioctl::flush_buffers(drive.as_raw_fd()) }.map(drop)
}

pub fn resize_ext4(mount_point: &File, blocks: u64) -> nix::Result<()> {
    // SAFETY: the kernel reads one `u64`, which outlives the call.
    unsafe { ioctl::resize_ext4(mount_point.as_raw_fd(), &blocks) }.map(drop)
}

pub fn resize_terminal(terminal: impl AsFd, size: TerminalSize) -> nix::Result<()> {
    let size = libc::winsize {
        ws_row: size.rows,
        ws_col: size.cols,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: the kernel reads one `winsize`, which outlives the call.
    unsafe { ioctl::set_window_size(terminal.as_fd().as_raw_fd(), &size) }.map(drop)
}

/// Takes any signal, where nix takes only those that have names.
pub fn kill(pid: i32, signal: u8) -> nix::Result<()> {
    // SAFETY: the call takes no pointer.
    Errno::result(unsafe { libc::kill(pid, signal.into()) }).map(drop)
}

/// Collects one dead child. Nix would lose a child that a real-time signal ended.
pub fn reap() -> Option<(u32, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the kernel writes one integer, which outlives the call.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    let pid = u32::try_from(pid).ok().filter(|&pid| pid != 0)?;
    Some((pid, ExitStatus::from_raw(status)))
}

/// Sets the effective ids of this thread alone; the C library's wrappers set every thread's.
/// The real user stays root, so the thread can always come back.
pub fn set_thread_identity(uid: Uid, gid: Gid, groups: &[Gid]) -> nix::Result<()> {
    const KEEP: libc::uid_t = libc::uid_t::MAX;
    let groups: Vec<_> = groups.iter().map(|group| group.as_raw()).collect();
    // SAFETY: the only pointer is to `groups`, which outlives the call and has the length given.
    unsafe {
        Errno::result(libc::syscall(libc::SYS_setresuid, KEEP, 0, KEEP))?;
        Errno::result(libc::syscall(
            libc::SYS_setgroups,
            groups.len(),
            groups.as_ptr(),
        ))?;
        Errno::result(libc::syscall(libc::SYS_setresgid, KEEP, gid.as_raw(), KEEP))?;
        Errno::result(libc::syscall(libc::SYS_setresuid, KEEP, uid.as_raw(), KEEP))?;
    }
    Ok(())
}

/// Lets this thread pass every check on files, under the identity that it has taken on. The power
/// lasts until it next takes on that of a user.
pub fn override_file_permissions() -> nix::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    /// `CAP_DAC_OVERRIDE`, `CAP_DAC_READ_SEARCH` and `CAP_FOWNER`.
    const OVER_FILES: u32 = 0b1110;
    // The header has the version and the thread, and each half of the sets begins with the effective one.
    let (mut header, mut sets) = ([VERSION_3, 0], [0_u32; 6]);
    // SAFETY: both arrays have the size and layout of the kernel's structs, and outlive the calls.
    unsafe {
        Errno::result(libc::syscall(
            libc::SYS_capget,
            &raw mut header,
            &raw mut sets,
        ))?;
        sets[0] |= OVER_FILES;
        Errno::result(libc::syscall(
            libc::SYS_capset,
            &raw mut header,
            &raw const sets,
        ))
        .map(drop)
    }
}

/// Makes the child join a cgroup, lead a session, become `account` and only then enter `cwd`.
pub fn confine(
    command: &mut Command,
    cgroup_procs: File,
    account: &Account,
    cwd: &Path,
    on_terminal: bool,
) -> io::Result<()> {
    let cwd = CString::new(cwd.as_os_str().as_encoded_bytes())?;
    let (uid, gid, groups) = (account.uid, account.gid, account.groups.clone());
    let prepare = move || {
        unistd::write(&cgroup_procs, b"0")?;
        unistd::setsid()?;
        if on_terminal {
            // SAFETY: the request takes an integer.
            unsafe { ioctl::set_controlling_terminal(libc::STDIN_FILENO, 0) }?;
        }
        unistd::setgroups(&groups)?;
        unistd::setgid(gid)?;
        unistd::setuid(uid)?;
        Ok(unistd::chdir(cwd.as_c_str())?)
    };
    // SAFETY: `prepare` only makes system calls: it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
    Ok(())
}

/// Sets an extended attribute of `path` itself, even if that is a link.
pub fn set_link_attribute(path: &Path, name: &[u8], value: &[u8]) -> nix::Result<()> {
    let text = |bytes: &[u8]| CString::new(bytes).or(Err(Errno::EINVAL));
    let (path, name) = (text(path.as_os_str().as_encoded_bytes())?, text(name)?);
    let (bytes, length) = (value.as_ptr().cast(), value.len());
    // SAFETY: both strings end in a NUL, and `bytes` is valid for `length` during the call.
    Errno::result(unsafe { libc::lsetxattr(path.as_ptr(), name.as_ptr(), bytes, length, 0) })
        .map(drop)
}
