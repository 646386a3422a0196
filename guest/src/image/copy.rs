//! A build's copy step: a tar is unpacked aside, and part of it is moved into place.

use std::{
    fs::{self, Permissions},
    io::Read,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use bulkhead_protocol::guest::Placement;

use super::{tree, unpack};
use crate::{
    account::{Account, Accounts},
    failure::{Context, Result, invalid},
};

const STAGING: &str = "/.bulkhead-copy";

pub fn copy(tar: impl Read, placement: &Placement) -> Result<()> {
    let accounts = Accounts::load();
    let owner = match &placement.owner {
        Some(owner) => accounts.find_as_in_image(owner)?,
        None => accounts.find(None)?,
    };
    let target = super::resolve(&placement.destination)?;
    let staging = Path::new(STAGING);
    fs::create_dir(staging).at("make", staging)?;
    let placed =
        unpack::plain(tar, staging).and_then(|()| place(staging, placement, target, &owner));
    placed.and(tree::remove(staging))
}

/// As in a Dockerfile: a directory's contents go into the destination, and a file goes into it if
/// it is a directory or ends in a slash.
fn place(staging: &Path, placement: &Placement, target: PathBuf, owner: &Account) -> Result<()> {
    let source = source_in(staging, placement)?;
    tree::walk(&source, &mut |path, found| {
        tree::give(path, owner)?;
        let mode = placement
            .mode
            .map_or(found.permissions(), Permissions::from_mode);
        match found.is_symlink() {
            true => Ok(()),
            false => fs::set_permissions(path, mode).at("set the mode of", path),
        }
    })?;
    let is_dir = source.is_dir() && !source.is_symlink();
    if !is_dir && !target.is_dir() && !placement.destination.ends_with('/') {
        tree::make_for(target.parent().unwrap_or(&target), owner)?;
        return merge(&source, &target);
    }
    tree::make_for(&target, owner)?;
    let moved = match is_dir {
        true => tree::children(&source)?,
        false => vec![source],
    };
    merge_all(&moved, &target)
}

/// If the archive holds just what a pattern matched, the pattern stands for its directory.
fn source_in(staging: &Path, placement: &Placement) -> Result<PathBuf> {
    let source = &placement.source;
    let named = unpack::relative(Path::new(source))?;
    let is_plain = |part: &&std::ffi::OsStr| !part.to_string_lossy().contains(['*', '?', '[', '{']);
    let directory: PathBuf = named.iter().take_while(is_plain).collect();
    std::iter::once(named)
        .chain(placement.is_selected.then_some(directory))
        .map(|path| staging.join(path))
        .find(|path| path.symlink_metadata().is_ok())
        .ok_or_else(|| invalid(format!("the archive has no {source}")))
}

fn merge_all(sources: &[PathBuf], dir: &Path) -> Result<()> {
    let into = |source: &PathBuf| merge(source, &dir.join(source.file_name().unwrap_or_default()));
    sources.iter().try_for_each(into)
}

fn merge(source: &Path, target: &Path) -> Result<()> {
    if source.is_dir() && !source.is_symlink() && target.is_dir() {
        return merge_all(&tree::children(source)?, target);
    }
    fs::rename(source, target).at("write", target)
}

#[cfg(test)]
mod tests {
    use nix::unistd::{getgid, getuid};

    use super::*;

    /// Copies from an archive of `src/a` and `src/sub/b`, beside an `out/sub/kept`.
    fn copied(source: &str, destination: &str) -> Result<Vec<String>> {
        let dir = tempfile::tempdir().unwrap();
        let (staging, out) = (dir.path().join("staging"), dir.path().join("out"));
        for file in ["staging/src/a", "staging/src/sub/b", "out/sub/kept"] {
            let file = dir.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        let owner = Accounts::load().find_as_in_image(&format!("{}:{}", getuid(), getgid()))?;
        let placement = Placement {
            source: source.into(),
            is_selected: !source.ends_with(".env"),
            destination: destination.into(),
            owner: None,
            mode: None,
        };
        let target = out.join(destination).components().collect();
        place(&staging, &placement, target, &owner)?;
        let mut files = Vec::new();
        tree::walk(&out, &mut |path, found| {
            let name = path.strip_prefix(&out).unwrap().display().to_string();
            files.extend(found.is_file().then_some(name));
            Ok(())
        })?;
        files.sort();
        Ok(files)
    }

    #[test]
    fn files_directories_and_patterns_land_as_in_a_dockerfile() {
        assert_eq!(copied("src/a", "new/x").unwrap(), ["new/x", "sub/kept"]);
        assert_eq!(copied("src/a", "new/").unwrap(), ["new/a", "sub/kept"]);
        assert_eq!(copied("./src/a", "sub").unwrap(), ["sub/a", "sub/kept"]);
        for source in ["src", "src/", "src/*", "src/**/*.txt"] {
            assert_eq!(copied(source, ".").unwrap(), ["a", "sub/b", "sub/kept"]);
        }
        assert_eq!(
            copied("", "n").unwrap(),
            ["n/src/a", "n/src/sub/b", "sub/kept"]
        );
        for source in ["nothing", "../out", "src/*.env"] {
            assert!(copied(source, ".").is_err(), "{source}");
        }
    }
}
