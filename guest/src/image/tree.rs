//! Small operations on directory trees, none of which follows a link.

use std::{
    fs::{self, Metadata},
    io,
    os::unix::fs::{MetadataExt, lchown, symlink},
    path::{Path, PathBuf},
};

use crate::{
    account::Account,
    failure::{Context, Result},
};

pub fn children(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(dir).at("list", dir)?;
    let paths: io::Result<_> = entries.map(|entry| Ok(entry?.path())).collect();
    paths.at("list", dir)
}

/// Whatever is there, if anything is.
pub fn remove(path: &Path) -> Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path).at("remove", path),
        Ok(_) => fs::remove_file(path).at("remove", path),
        Err(_) => Ok(()),
    }
}

/// Visits a directory before what is in it.
pub fn walk(path: &Path, visit: &mut impl FnMut(&Path, &Metadata) -> Result<()>) -> Result<()> {
    let found = path.symlink_metadata().at("read", path)?;
    visit(path, &found)?;
    if found.is_dir() {
        children(path)?.iter().try_for_each(|it| walk(it, visit))?;
    }
    Ok(())
}

/// Copies what `wanted` picks, unless it is there already.
pub fn copy(from: &Path, to: &Path, wanted: impl Fn(&Metadata) -> bool) -> Result<()> {
    walk(from, &mut |path, found| {
        let target = to.join(path.strip_prefix(from).unwrap_or(path));
        if !wanted(found) || target.symlink_metadata().is_ok() {
            return Ok(());
        }
        let copied = || {
            if found.is_symlink() {
                symlink(fs::read_link(path)?, &target)?;
            } else if found.is_dir() {
                fs::create_dir_all(&target)?;
                fs::set_permissions(&target, found.permissions())?;
            } else if found.is_file() {
                fs::copy(path, &target)?;
            } else {
                return Ok(());
            }
            lchown(&target, Some(found.uid()), Some(found.gid()))
        };
        copied().at("copy", path)
    })
}

pub fn give(path: &Path, owner: &Account) -> Result<()> {
    let (uid, gid) = (owner.uid.as_raw(), owner.gid.as_raw());
    lchown(path, Some(uid), Some(gid)).at("set the owner of", path)
}

/// Only the directories that were missing become the owner's.
pub fn make_for(dir: &Path, owner: &Account) -> Result<()> {
    if dir.is_dir() {
        return Ok(());
    }
    dir.parent().map_or(Ok(()), |up| make_for(up, owner))?;
    // `new/..` is there by now.
    if dir.is_dir() {
        return Ok(());
    }
    fs::create_dir(dir).at("make", dir)?;
    give(dir, owner)
}
