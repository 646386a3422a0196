//! Labels on files, kept in the extended attributes in which programs written for E2B look for them.

use std::{collections::BTreeMap, fs::File, path::Path};

use bulkhead_protocol::guest::FailureKind;

use crate::failure::{Context, Result, invalid};

const PREFIX: &str = "user.e2b.";

/// Those that the user may read.
pub fn of(path: &Path) -> BTreeMap<String, String> {
    let label = |attribute: std::ffi::OsString| {
        let name = attribute.to_str()?.strip_prefix(PREFIX)?.to_owned();
        let value = xattr::get_deref(path, &attribute).ok()??;
        Some((name, String::from_utf8(value).ok()?))
    };
    let attributes = xattr::list_deref(path).into_iter().flatten();
    attributes.filter_map(label).collect()
}

pub fn set(file: &File, labels: &BTreeMap<String, String>) -> Result<()> {
    use xattr::FileExt;
    for (name, value) in labels {
        let set = file.set_xattr(format!("{PREFIX}{name}"), value.as_bytes());
        set.context("label the file")
            .map_err(|failure| match failure.kind {
                // ext4 has one block for all of a file's attributes.
                FailureKind::DiskFull => invalid("a file's metadata must fit into 4 KiB"),
                _ => failure,
            })?;
    }
    Ok(())
}
