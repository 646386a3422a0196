//! A command's variables: the defaults, then the image's, the sandbox's and its own.

use std::{collections::BTreeMap, ffi::OsStr, path::Path};

use bulkhead_protocol::guest::{CommandSpec, DEFAULT_PATH, ImageSettings};

use crate::{account::Account, image, trust, wake::Identity};

/// `image` is the text of `/etc/environment`.
pub fn layer<'a>(
    account: &'a Account,
    shell: &'a Path,
    image: &'a str,
    settings: &'a ImageSettings,
    identity: &'a Identity,
    spec: &'a CommandSpec,
) -> BTreeMap<&'a str, &'a OsStr> {
    let defaults = [
        ("PATH", DEFAULT_PATH),
        ("LANG", "C.UTF-8"),
        ("USER", &account.name),
        ("LOGNAME", &account.name),
    ];
    let text = defaults
        .into_iter()
        .chain(trust::VARIABLES)
        .chain(spec.terminal.map(|_| ("TERM", "xterm-256color")))
        .chain(image.lines().filter_map(assignment))
        .chain(settings.env.iter())
        .chain(
            identity
                .sandbox
                .iter()
                .map(|id| ("BULKHEAD_SANDBOX_ID", id.as_str())),
        )
        .chain(identity.env.iter())
        .chain(spec.env.iter());
    let mut layered: BTreeMap<_, _> = [
        ("HOME", account.home.as_os_str()),
        ("SHELL", shell.as_os_str()),
    ]
    .into_iter()
    .chain(text.map(|(name, value)| (name, OsStr::new(value))))
    .collect();
    if image::sets_path(settings) {
        layered.insert(image::KEPT_PATH, layered["PATH"]);
    }
    layered
}

/// Reads a line as `pam_env` does: one pair of quotes is removed, and nothing is expanded.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let line = line.trim();
    let (name, value) = line
        .strip_prefix("export ")
        .unwrap_or(line)
        .split_once('=')?;
    if name.is_empty() || name.contains(['#', ' ', '\t']) || line.contains('\0') {
        return None;
    }
    let unquoted = ['"', '\'']
        .into_iter()
        .find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
    Some((name, unquoted.unwrap_or(value)))
}

#[cfg(test)]
mod tests {
    use bulkhead_protocol::Env;
    use nix::unistd::{Gid, Uid};

    use super::*;

    fn env(pairs: &[(&str, &str)]) -> Env {
        let owned = pairs
            .iter()
            .map(|&(name, value)| (name.into(), value.into()));
        owned.collect::<BTreeMap<_, _>>().try_into().unwrap()
    }

    #[test]
    fn each_layer_goes_over_the_one_before() {
        let account = Account {
            name: "user".into(),
            uid: Uid::from_raw(1000),
            gid: Gid::from_raw(1000),
            groups: Vec::new(),
            home: "/home/user".into(),
            shell: "/bin/sh".into(),
        };
        let sandbox = Identity {
            sandbox: None,
            env: env(&[("B", "2"), ("C", "2")]),
        };
        let spec = CommandSpec {
            env: env(&[("C", "3")]),
            ..CommandSpec::shell("true")
        };
        let image = "A=1\nB=1\nC=1\nPATH=/opt/bin";
        let settings = ImageSettings {
            env: env(&[("B", "0"), ("D", "4")]),
            ..ImageSettings::default()
        };
        let image = &format!("{image}\nD=1");
        let layered = layer(&account, &account.shell, image, &settings, &sandbox, &spec);
        assert_eq!(layered["D"], "4");
        assert_eq!(
            ["A", "B", "C", "PATH", "HOME"].map(|name| layered[name]),
            ["1", "2", "3", "/opt/bin", "/home/user"]
        );
        assert!(!layered.contains_key("TERM"));
    }

    #[test]
    fn quotes_and_comments_are_understood() {
        assert_eq!(assignment("export A=\"b=c $d\""), Some(("A", "b=c $d")));
        assert_eq!(assignment("A='"), Some(("A", "'")));
        for line in ["#A=1", "# A=1", "", "=1", "A", "A=\0"] {
            assert_eq!(assignment(line), None);
        }
    }
}
