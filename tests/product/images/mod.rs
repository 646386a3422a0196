//! Templates from images that real tools have made, built with the command line.

mod archives;
mod registries;

use std::{path::PathBuf, process::Stdio};

use bulkhead_tests::{App, Finished, Sandbox, scratch_dir, shared, upstream};
use serde_json::json;
use tokio::{io::AsyncWriteExt, process::Command};

/// A directory with the OCI layout of `bake.sh`.
struct Baked(PathBuf);

impl Baked {
    async fn new(root: Option<PathBuf>) -> Self {
        let baked = Self(scratch_dir());
        let mut bake = Command::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/product/images/bake.sh"
        ));
        Finished::of(bake.args(root).current_dir(&baked.0))
            .await
            .success();
        baked
    }

    /// `skopeo copy` of one of its tags.
    async fn copy(&self, tag: &str, to: &str, options: &[&str]) {
        let mut skopeo = upstream::command("skopeo");
        skopeo.args(["--insecure-policy", "copy", &format!("oci:oci:{tag}"), to]);
        Finished::of(skopeo.args(options).current_dir(&self.0))
            .await
            .success();
    }

    /// Returns the archive's path.
    async fn save(&self, tag: &str, format: &str, options: &[&str]) -> String {
        let path = format!("{}/{tag}-{format}.tar", self.0.display());
        self.copy(tag, &format!("{format}:{path}"), options).await;
        path
    }
}

/// `bulkhead template …`, whose words are split as by a shell.
async fn template(mut cli: Command, line: &str, stdin: &[u8]) -> Finished {
    cli.arg("template").args(shell_words::split(line).unwrap());
    let cli = cli
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = cli.spawn().unwrap();
    child.stdin.take().unwrap().write_all(stdin).await.unwrap();
    child.wait_with_output().await.unwrap().into()
}

#[track_caller]
fn assert_fails(build: &Finished, cause: &str) {
    let last = build.stderr.lines().last().unwrap_or_default();
    let is_told =
        last.starts_with("error: the build failed at step base: ") && last.contains(cause);
    assert!(
        build.code == Some(1) && is_told,
        "`{cause}` is not in {build:?}"
    );
}

/// Starts a sandbox, and checks all that `bake.sh` has put into the image.
async fn assert_is_baked(app: &App, template: &str) -> Sandbox {
    let new = json!({ "template": template, "env": { "B": "2", "C": "2" } });
    let sandbox = app.create_with(new).await;
    let command = "echo $A$B$C $(id -u):$(id -g) $PWD $(ls -A) $(cat kept) && touch mine";
    let ran = sandbox
        .exec(json!({ "command": command, "env": { "C": "3" } }))
        .await;
    assert_eq!(
        (&ran["stdout"], &ran["exit_code"]),
        (&json!("123 4321:8765 /srv/app kept new\n"), &json!(0)),
        "{ran}"
    );
    sandbox
}
