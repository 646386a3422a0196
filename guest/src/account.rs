//! The image's users and groups, read afresh for each request because the workload may add some.

use std::{
    fs::OpenOptions,
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use nix::{
    libc,
    unistd::{Gid, Uid},
};

use crate::{
    failure::{Context, Result, invalid},
    image, kernel,
};

pub const DEFAULT_USER: &str = "user";
/// Serves an image that has no `/etc/passwd`.
const ROOT: &str = "root:x:0:0::/root:/bin/sh";
const MAX_SETTINGS_BYTES: u64 = 4 << 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    pub name: String,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub home: PathBuf,
    pub shell: PathBuf,
}

impl Account {
    /// A relative `path` starts at the home directory, which `~` names too.
    pub fn resolve(&self, path: &str) -> Result<PathBuf> {
        if path.is_empty() || path.contains('\0') {
            return Err(invalid("a path must not be empty or hold a NUL character"));
        }
        let path = Path::new(path);
        let path = path.strip_prefix("~").unwrap_or(path);
        Ok(self.home.join(path).components().collect())
    }

    /// Runs `work` with this account's permissions. It must not be the daemon's main thread.
    pub fn impersonate<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = kernel::set_thread_identity(self.uid, self.gid, &self.groups)
            .context(format_args!("act as {}", self.name))
            .and_then(|()| work());
        kernel::set_thread_identity(Uid::from_raw(0), Gid::from_raw(0), &[])
            .context("become root again")?;
        outcome
    }
}

#[derive(Debug)]
pub struct Accounts {
    passwd: String,
    group: String,
    /// Whom the image names as its user.
    default: Option<String>,
}

impl Accounts {
    pub fn load() -> Self {
        Self {
            passwd: read_settings("/etc/passwd").unwrap_or_default(),
            group: read_settings("/etc/group").unwrap_or_default(),
            default: image::settings().user,
        }
    }

    /// Finds a user by name or number. The default is the image's, or else `user`, or else root.
    pub fn find(&self, user: Option<&str>) -> Result<Account> {
        let Some(user) = user else {
            if let Some(default) = &self.default {
                return self.find_as_in_image(default);
            }
            return self
                .find(Some(DEFAULT_USER))
                .or_else(|_| self.find(Some("0")));
        };
        self.users()
            .filter(|[name, _, uid, ..]| *name == user || *uid == user)
            .find_map(|record| self.account(record))
            .ok_or_else(|| invalid(format!("the sandbox has no user named {user:?}")))
    }

    /// Takes `user` or `user:group`, as container images have it: a number needs no account.
    pub fn find_as_in_image(&self, text: &str) -> Result<Account> {
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let bare = || self.account([user, "", user, "0", "", "/", "/bin/sh"]);
        let mut account = (self.find(Some(user))).or_else(|unknown| bare().ok_or(unknown))?;
        if !group.is_empty() {
            let named = records(&self.group).find(|[name, _, _, _]| *name == group);
            let id = named.map_or(group, |[_, _, id, _]| id).parse();
            let id = id.map_err(|_| invalid(format!("the sandbox has no group named {group:?}")));
            account.gid = Gid::from_raw(id?);
            account.groups = vec![account.gid];
        }
        Ok(account)
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_of(uid, self.users().map(|[name, _, id, ..]| (name, id)))
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_of(gid, records(&self.group).map(|[name, _, id, _]| (name, id)))
    }

    fn users(&self) -> impl Iterator<Item = [&str; 7]> {
        records(&self.passwd).chain(records(ROOT))
    }

    fn account(&self, [name, _, uid, gid, _, home, shell]: [&str; 7]) -> Option<Account> {
        let gid = Gid::from_raw(gid.parse().ok()?);
        let memberships = records(&self.group)
            .filter(|[_, _, _, members]| members.split(',').any(|member| member == name))
            .filter_map(|[_, _, id, _]| id.parse().ok().map(Gid::from_raw))
            .filter(|&group| group != gid);
        Some(Account {
            name: name.to_owned(),
            uid: Uid::from_raw(uid.parse().ok()?),
            gid,
            groups: [gid].into_iter().chain(memberships).collect(),
            home: Path::new("/").join(home),
            shell: shell.into(),
        })
    }
}

fn records<const N: usize>(table: &str) -> impl Iterator<Item = [&str; N]> {
    table
        .lines()
        .filter_map(|line| line.split(':').collect::<Vec<_>>().try_into().ok())
}

fn name_of<'a>(id: u32, mut names: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    names
        .find(|(_, candidate)| candidate.parse() == Ok(id))
        .map_or_else(|| id.to_string(), |(name, _)| name.to_owned())
}

/// Reads a file under `/etc` without waiting or growing for ever, whatever was put in its place.
pub fn read_settings(path: &str) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(4096);
    OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)?
        .take(MAX_SETTINGS_BYTES)
        .read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts(passwd: &str) -> Accounts {
        Accounts {
            passwd: passwd.into(),
            group: "sudo:x:27:other,user\nuser:x:1000:user\nstaff:x:50:username\n".into(),
            default: None,
        }
    }

    const PASSWD: &str = "broken\nuser:x:nan:1::/:\nuser:x:1000:1000:A user:/home/user:/bin/bash\n";

    #[test]
    fn the_default_user_has_its_groups() {
        let user = accounts(PASSWD).find(None).unwrap();
        assert_eq!(user.uid.as_raw(), 1000);
        assert_eq!(user.groups, [1000, 27].map(Gid::from_raw));
        assert_eq!(accounts(PASSWD).find(Some("1000")), Ok(user));
    }

    #[test]
    fn an_image_without_users_still_has_root() {
        assert_eq!(accounts("").find(None).unwrap().name, "root");
        assert!(accounts("").find(Some("user")).is_err());
    }

    #[test]
    fn an_images_user_may_be_numbers_without_an_account() {
        let ids = |text| {
            let account = accounts(PASSWD).find_as_in_image(text).ok()?;
            Some((account.uid.as_raw(), account.gid.as_raw()))
        };
        assert_eq!(ids("user"), Some((1000, 1000)));
        assert_eq!(ids("user:staff"), Some((1000, 50)));
        assert_eq!(ids("65532"), Some((65532, 0)));
        assert_eq!(ids("65532:7"), Some((65532, 7)));
        assert_eq!((ids("nobody"), ids("user:nobody")), (None, None));
    }

    #[test]
    fn an_id_without_a_name_shows_as_its_number() {
        assert_eq!(accounts(PASSWD).group_name(27), "sudo");
        assert_eq!(accounts(PASSWD).user_name(4242), "4242");
    }

    #[test]
    fn relative_paths_start_at_home() {
        let user = accounts(PASSWD).find(None).unwrap();
        let resolved = |path| user.resolve(path).map(|path| path.display().to_string());
        assert_eq!(resolved("./a//b/").unwrap(), "/home/user/a/b");
        assert_eq!(resolved("~//a").unwrap(), "/home/user/a");
        assert_eq!(resolved("~").unwrap(), "/home/user");
        assert_eq!(resolved("~$a.xlsx").unwrap(), "/home/user/~$a.xlsx");
        assert_eq!(resolved("./~").unwrap(), "/home/user/~");
        assert_eq!(resolved("/etc").unwrap(), "/etc");
        assert!(resolved("").is_err() && resolved("a\0b").is_err());
    }
}
