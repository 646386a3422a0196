//! Describes files and lists directories.

use std::{
    collections::BTreeMap,
    fs::{self, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
};

use bulkhead_protocol::guest::{FailureKind, FileDetails, FileEntry, FileKind};

use crate::{
    account::Accounts,
    failure::{Context, Result},
};

pub fn describe(path: &Path, accounts: &Accounts) -> Result<FileEntry> {
    let own = fs::symlink_metadata(path).at("find", path)?;
    let (metadata, target) = if own.is_symlink() {
        (fs::metadata(path).unwrap_or(own), fs::read_link(path).ok())
    } else {
        (own, None)
    };
    let micros = metadata.mtime().saturating_mul(1_000_000);
    let resolved = target.as_ref().and_then(|_| path.canonicalize().ok());
    Ok(FileEntry {
        details: Box::new(FileDetails {
            uid: metadata.uid(),
            gid: metadata.gid(),
            accessed_unix_seconds: metadata.atime(),
            changed_unix_seconds: metadata.ctime(),
            resolved: resolved.map(|resolved| resolved.display().to_string()),
            labels: super::labels::of(path),
        }),
        path: path.display().to_string(),
        kind: kind(&metadata),
        bytes: metadata.len(),
        mode: mode(&metadata),
        owner: accounts.user_name(metadata.uid()),
        group: accounts.group_name(metadata.gid()),
        modified_unix_micros: micros.saturating_add(metadata.mtime_nsec() / 1000),
        symlink_target: target.map(|target| target.display().to_string()),
    })
}

pub fn kind(metadata: &Metadata) -> FileKind {
    if metadata.is_file() {
        FileKind::File
    } else if metadata.is_dir() {
        FileKind::Directory
    } else {
        FileKind::Other
    }
}

pub fn mode(metadata: &Metadata) -> u32 {
    metadata.mode() & 0o7777
}

/// The first `limit` entries whose names come after `after`. Memory follows `limit`, not the
/// size of the directory.
pub fn list(
    directory: &Path,
    after: Option<&str>,
    limit: u32,
    accounts: &Accounts,
) -> Result<Vec<FileEntry>> {
    let mut page = BTreeMap::new();
    for found in fs::read_dir(directory).at("list", directory)? {
        let found = found.at("list", directory)?;
        let name = found.file_name().display().to_string();
        let fits =
            page.len() < limit as usize || page.keys().next_back().is_some_and(|last| name < *last);
        if !fits || after.is_some_and(|after| name.as_str() <= after) {
            continue;
        }
        // Described now, so that a file that vanishes does not make the page look like the last.
        match describe(&found.path(), accounts) {
            Err(failure) if failure.kind == FailureKind::FileNotFound => continue,
            entry => page.insert(name, entry?),
        };
        if page.len() > limit as usize {
            page.pop_last();
        }
    }
    Ok(page.into_values().collect())
}

/// The first `limit` entries down to `depth`. A directory that cannot be read shows as empty.
pub fn walk(top: &Path, depth: u32, limit: u32, accounts: &Accounts) -> Result<Vec<FileEntry>> {
    let mut levels = vec![list(top, None, limit, accounts)?.into_iter()];
    let mut found = Vec::new();
    while let Some(level) = levels.last_mut()
        && found.len() < limit as usize
    {
        let Some(entry) = level.next() else {
            levels.pop();
            continue;
        };
        let is_directory = entry.kind == FileKind::Directory && entry.symlink_target.is_none();
        if is_directory && levels.len() < depth as usize {
            let below = list(Path::new(&entry.path), None, limit, accounts);
            levels.push(below.unwrap_or_default().into_iter());
        }
        found.push(entry);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn pages_follow_the_order_of_names() {
        let directory = tempfile::tempdir().unwrap();
        for name in ["d", "a", "c", "e", "b"] {
            fs::write(directory.path().join(name), name).unwrap();
        }
        let page = |after| -> String {
            let entries = list(directory.path(), after, 2, &Accounts::load()).unwrap();
            entries
                .iter()
                .filter_map(|entry| entry.path.chars().last())
                .collect()
        };
        assert_eq!(
            [None, Some("b"), Some("d"), Some("e")].map(page),
            ["ab", "cd", "e", ""]
        );
    }

    #[test]
    fn a_link_has_the_kind_of_its_target() {
        let directory = tempfile::tempdir().unwrap();
        for (target, kind) in [(".", FileKind::Directory), ("missing", FileKind::Other)] {
            let link = directory.path().join(format!("to-{target}"));
            symlink(target, &link).unwrap();
            let entry = describe(&link, &Accounts::load()).unwrap();
            assert_eq!(
                (entry.kind, entry.symlink_target.as_deref()),
                (kind, Some(target))
            );
        }
    }
}
