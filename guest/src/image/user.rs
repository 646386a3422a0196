//! Giving an image an account, with none of its own programs.

use std::{
    fs::{self, OpenOptions},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use super::tree;
use crate::{
    account::{Accounts, DEFAULT_USER, read_settings},
    failure::{Context, Result, invalid},
};

const SKELETON: &str = "/etc/skel";
const SUDOERS: &str = "/etc/sudoers.d/user";

/// Only `user` may use sudo, as in `base`.
pub fn add(name: &str) -> Result<()> {
    let is_plain = name.starts_with(|it: char| it.is_ascii_alphabetic() || it == '_')
        && (name.chars()).all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it));
    if !is_plain || Accounts::load().find(Some(name)).is_ok() {
        return Ok(());
    }
    let [passwd, group] = ["/etc/passwd", "/etc/group"].map(read_settings);
    let id = free_id(&[passwd.unwrap_or_default(), group.unwrap_or_default()].join("\n"))?;
    let has_bash = Path::new("/bin/bash").is_file();
    let shell = if has_bash { "/bin/bash" } else { "/bin/sh" };
    let account = format!("{name}:x:{id}:{id}::/home/{name}:{shell}");
    append("/etc/passwd", &account, 0o644)?;
    append("/etc/group", &format!("{name}:x:{id}:"), 0o644)?;
    // PAM lets nobody use sudo who has no line here.
    append("/etc/shadow", &format!("{name}:*::0:99999:7:::"), 0o640)?;
    if name == DEFAULT_USER {
        append(SUDOERS, "user ALL=(ALL:ALL) NOPASSWD: ALL", 0o440)?;
    }

    let user = Accounts::load().find(Some(name))?;
    fs::create_dir_all(&user.home).at("make", &user.home)?;
    if Path::new(SKELETON).is_dir() {
        tree::copy(Path::new(SKELETON), &user.home, |_| true)?;
    }
    tree::walk(&user.home, &mut |path, _| tree::give(path, &user))
}

/// `tables` are lines of users and of groups.
fn free_id(tables: &str) -> Result<u32> {
    let id = |line: &str| line.split(':').nth(2)?.parse().ok();
    let taken: Vec<u32> = tables.lines().filter_map(id).collect();
    let free = (1000..60_000).find(|id| !taken.contains(id));
    free.ok_or_else(|| invalid("the image has no user id left"))
}

fn append(path: &str, line: &str, mode: u32) -> Result<()> {
    let present = read_settings(path).unwrap_or_default();
    let is_open = !present.is_empty() && !present.ends_with('\n');
    let gap = if is_open { "\n" } else { "" };
    let mut options = OpenOptions::new();
    let file = options.append(true).create(true).mode(mode).open(path);
    file.and_then(|mut file| writeln!(file, "{gap}{line}"))
        .at("write", path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_new_id_is_no_users_and_no_groups() {
        assert_eq!(free_id("root:x:0:0::/root:/bin/sh"), Ok(1000));
        assert_eq!(free_id("node:x:1000:1000::/:\nstaff:x:1001:"), Ok(1002));
    }
}
