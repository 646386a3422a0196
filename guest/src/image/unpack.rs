//! Writing a tar's entries under a directory, with their owners, modes, times and attributes.
//!
//! A link in the way is followed. It can lead no further than this guest's own root.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, lchown, symlink},
    },
    path::{Component, Path, PathBuf},
};

use nix::{
    errno::Errno,
    fcntl::AT_FDCWD,
    sys::{
        stat::{Mode, UtimensatFlags, utimensat},
        time::TimeSpec,
    },
    unistd::mkfifo,
};
use tar::{Archive, Entry, EntryType};

use super::tree::{children, remove};
use crate::{
    failure::{Context, Result, invalid},
    kernel,
};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";
/// The kernel's filesystems are mounted over these.
pub const KERNEL_DIRS: [&str; 3] = ["dev", "proc", "sys"];

/// Applies a container image's layer, whose whiteouts remove what earlier ones brought.
pub fn layer(tar: impl Read, root: &Path) -> Result<()> {
    let mut own = HashSet::new();
    each_entry(tar, |path, entry| {
        if KERNEL_DIRS.iter().any(|dir| path.starts_with(dir)) {
            return Ok(());
        }
        let target = root.join(path);
        let name = path.file_name().unwrap_or_default().as_bytes();
        match name.strip_prefix(WHITEOUT) {
            Some(b"" | b"." | b"..") => Err(invalid("the archive has a whiteout of no file")),
            Some(OPAQUE) => {
                let dir = target.with_file_name("");
                let is_mounted = |it: &PathBuf| KERNEL_DIRS.iter().any(|d| *it == root.join(d));
                let hidden = children(&dir).unwrap_or_default().into_iter();
                (hidden.filter(|it| !is_mounted(it))).try_for_each(|it| hide(&it, &own))
            }
            Some(hidden) => hide(&target.with_file_name(OsStr::from_bytes(hidden)), &own),
            None => {
                for path in target.ancestors() {
                    if !own.insert(path.to_owned()) {
                        break;
                    }
                }
                write(entry, root, &target)
            }
        }
    })
}

pub fn plain(tar: impl Read, root: &Path) -> Result<()> {
    each_entry(tar, |path, entry| write(entry, root, &root.join(path)))
}

/// A whiteout spares what its own layer has written, in whichever order they come.
fn hide(path: &Path, own: &HashSet<PathBuf>) -> Result<()> {
    if !own.contains(path) {
        return remove(path);
    }
    if path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
        return children(path)?.iter().try_for_each(|it| hide(it, own));
    }
    Ok(())
}

fn each_entry<R: Read>(
    tar: R,
    mut visit: impl FnMut(&Path, &mut Entry<R>) -> Result<()>,
) -> Result<()> {
    for entry in Archive::new(tar).entries().map_err(broken)? {
        let mut entry = entry.map_err(broken)?;
        let path = relative(&entry.path().map_err(broken)?)?;
        let is_note = entry.header().entry_type() == EntryType::XGlobalHeader;
        if !is_note && path.file_name().is_some() {
            visit(&path, &mut entry)?;
        }
    }
    Ok(())
}

pub fn relative(path: &Path) -> Result<PathBuf> {
    if path.components().any(|part| part == Component::ParentDir) {
        let path = path.display();
        return Err(invalid(format!("{path} leads out of the archive")));
    }
    let is_name = |part: &Component| matches!(part, Component::Normal(_));
    Ok(path.components().filter(is_name).collect())
}

fn broken(error: io::Error) -> bulkhead_protocol::guest::Failure {
    // The parser quotes the header that it could not read, which may be anything.
    let cause = error.to_string();
    let cause: String = cause
        .chars()
        .take_while(|&it| it != ':')
        .take(100)
        .collect();
    invalid(format!("the archive is not a whole tar file: {cause}"))
}

fn write(entry: &mut Entry<impl Read>, root: &Path, target: &Path) -> Result<()> {
    let kind = entry.header().entry_type();
    // Old archives mark a directory by its name alone.
    let is_dir = kind.is_dir() || kind.is_file() && entry.path_bytes().ends_with(b"/");
    let link = entry.link_name().map_err(broken)?.unwrap_or_default();
    let link = link.into_owned();
    let linked = || Ok(root.join(relative(&link)?));
    if kind.is_hard_link() && linked()? == target {
        return Ok(());
    }
    let present = target.symlink_metadata().ok();
    let stays = is_dir && present.as_ref().is_some_and(|it| it.is_dir());
    match (present, target.parent()) {
        (Some(_), _) if !stays => remove(target)?,
        (None, Some(parent)) if !parent.is_dir() => {
            fs::create_dir_all(parent).at("make", parent)?;
        }
        _ => {}
    }
    match kind {
        _ if stays => {}
        _ if is_dir => fs::create_dir(target).at("make", target)?,
        EntryType::Link => return fs::hard_link(linked()?, target).at("link", target),
        EntryType::Symlink => symlink(&link, target).at("link", target)?,
        EntryType::Fifo => mkfifo(target, Mode::empty()).at("make", target)?,
        // They would name another machine's devices.
        EntryType::Char | EntryType::Block => return Ok(()),
        _ => {
            let mut file = File::create_new(target).at("write", target)?;
            let mut buffered = io::BufWriter::with_capacity(buffer_for(entry.size()), &mut file);
            let written = io::copy(entry, &mut buffered).at("write", target)?;
            io::Write::flush(&mut buffered).at("write", target)?;
            if written < entry.size() {
                return Err(broken(io::ErrorKind::UnexpectedEof.into()));
            }
        }
    }
    describe(entry, target)
}

fn buffer_for(bytes: u64) -> usize {
    usize::try_from(bytes.clamp(8 << 10, 256 << 10)).unwrap_or_default()
}

/// The owner comes first, since changing it clears the set-id bits and capabilities.
fn describe(entry: &mut Entry<impl Read>, target: &Path) -> Result<()> {
    let header = entry.header();
    // Some writers leave these fields blank.
    let id = |id: io::Result<u64>| id.ok().and_then(|id| u32::try_from(id).ok());
    lchown(target, id(header.uid()), id(header.gid())).at("set the owner of", target)?;
    if !header.entry_type().is_symlink() {
        let mode = Permissions::from_mode(header.mode().map_err(broken)? & 0o7777);
        fs::set_permissions(target, mode).at("set the mode of", target)?;
    }
    let time = TimeSpec::new(header.mtime().unwrap_or_default().cast_signed(), 0);
    let no_follow = UtimensatFlags::NoFollowSymlink;
    utimensat(AT_FDCWD, target, &time, &time, no_follow).at("set the time of", target)?;

    for extension in entry
        .pax_extensions()
        .map_err(broken)?
        .into_iter()
        .flatten()
    {
        // The parser cannot split a value with a line break, and the others are still good.
        let Ok(extension) = extension else { continue };
        if let Some(name) = extension.key_bytes().strip_prefix(b"SCHILY.xattr.") {
            match kernel::set_link_attribute(target, name, extension.value_bytes()) {
                // Another system's, such as `com.apple.provenance`, or one that no link can have.
                Err(Errno::EOPNOTSUPP | Errno::EPERM) => {}
                set => set.at("set an attribute of", target)?,
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use tar::{Builder, Header};

    use super::*;

    /// Each entry is `dir/`, `file=text`, `link->target` or `link=>target` for a hard one.
    fn tar(entries: &[&str]) -> Vec<u8> {
        let mut builder = Builder::new(Vec::new());
        for entry in entries {
            let marks = [
                ("->", EntryType::Symlink),
                ("=>", EntryType::Link),
                ("=", EntryType::Regular),
            ];
            let split = |(mark, kind)| Some((entry.split_once(mark)?, kind));
            let found = marks.into_iter().find_map(split);
            let ((name, rest), kind) = found.unwrap_or(((entry, ""), EntryType::Directory));
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(kind);
            header.set_mode(0o4755);
            header.set_mtime(1_000_000);
            header.set_uid(nix::unistd::getuid().as_raw().into());
            header.set_gid(nix::unistd::getgid().as_raw().into());
            let data = if kind.is_file() { rest } else { "" };
            if !kind.is_file() && !kind.is_dir() {
                header.set_link_name(rest).unwrap();
            }
            header.set_size(data.len() as u64);
            header.set_cksum();
            builder.append(&header, data.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn files(dir: &Path, root: &Path) -> Vec<String> {
        let mut all = Vec::new();
        for path in children(dir).unwrap() {
            match path.is_dir() && !path.is_symlink() {
                true => all.extend(files(&path, root)),
                false => all.push(path.strip_prefix(root).unwrap().display().to_string()),
            }
        }
        all.sort();
        all
    }

    #[test]
    fn whiteouts_hide_only_what_earlier_layers_brought() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let lower = ["a/old=", "a/sub/old=", "b/gone/x=", "b/kept=", "c/x=", "d="];
        let upper = [
            "./a/sub/new=",
            "a/.wh..wh..opq=",
            "a/later=",
            "b/.wh.gone=",
            "b/.wh.never=",
            "c=",
            "d/",
            "d/x=",
            "proc/x=",
        ];
        layer(&tar(&lower)[..], root).unwrap();
        layer(&tar(&upper)[..], root).unwrap();
        let expected = ["a/later", "a/sub/new", "b/kept", "c", "d/x"];
        assert_eq!(files(root, root), expected);
    }

    #[test]
    fn links_modes_and_times_are_kept() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let lower = ["usr/bin/su=old", "bin->usr/bin", "usr/bin/twin=>usr/bin/su"];
        layer(&tar(&lower)[..], root).unwrap();
        assert_eq!(root.join("bin/su").metadata().unwrap().nlink(), 2);
        layer(&tar(&["bin/su=new"])[..], root).unwrap();
        let read = |name| fs::read_to_string(root.join("usr/bin").join(name)).unwrap();
        assert_eq!(["su", "twin"].map(read), ["new", "old"]);
        let su = root.join("bin/su").metadata().unwrap();
        assert_eq!((su.mode() & 0o7777, su.mtime()), (0o4755, 1_000_000));
    }

    #[test]
    fn a_broken_archive_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let refusal = |bytes: &[u8]| layer(bytes, root.path()).unwrap_err().message;
        assert!(refusal(&tar(&["../out="])).contains("leads out"));
        assert!(refusal(&tar(&["a/.wh...="])).contains("whiteout"));
        assert!(refusal(&tar(&["cut=some text"])[..516]).contains("not a whole tar"));
        assert!(refusal(&[b'x'; 2048]).contains("not a whole tar"));
    }
}
