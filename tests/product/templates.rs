//! Template packs: `bulkhead template`.

use std::{fs, path::PathBuf, time::Duration};

use bulkhead_tests::{Finished, scratch_dir, shared, until};
use serde_json::json;
use tokio::{process::Command, time::sleep};

use crate::outdated::outdated;

/// Two keys, and two builds of an image that has the host's shell and nothing else.
const SET_UP: &str = r#"
    for key in ours other; do
        openssl genpkey -algorithm ed25519 -out $key.pem
        openssl pkey -in $key.pem -pubout -out $key.pub
    done
    mkdir root
    cp --parents --dereference /bin/sh $(ldd /bin/sh | grep -o '/[^ ]*') root
    for build in 1 2; do
        echo $build >root/build
        mkfs.ext4 -q -b 4096 -d root $build.ext4 16M
    done
"#;

struct Workshop(PathBuf);

impl Workshop {
    async fn template(&self, words: &str) -> Finished {
        let mut command = shared::appliance().cli();
        command.current_dir(&self.0).arg("template");
        Finished::of(command.args(words.split(' '))).await
    }

    async fn export(&self, name: &str, build: &str, image: &str) -> Finished {
        let options = format!("--image {image} --signing-key ours.pem --output {build}.tar");
        self.template(&format!("export {name} --version {build} {options}"))
            .await
    }

    async fn import(&self, pack: &str) -> Finished {
        self.template(&format!("import {pack} --key ours.pub"))
            .await
    }
}

async fn until_offered(wanted: bool) {
    let operator = shared::appliance().operator().await;
    until("the node to report its templates", async || {
        let templates = operator.list("/v1/admin/templates").await;
        templates.iter().any(|it| it["name"] == "tiny") == wanted
    })
    .await;
}

#[tokio::test]
async fn a_signed_image_crosses_the_gap_and_nothing_else_does() {
    let (app, shop) = (shared::app().await, Workshop(scratch_dir()));
    let mut sh = Command::new("sh");
    Finished::of(sh.args(["-ec", SET_UP]).current_dir(&shop.0))
        .await
        .success();
    shop.export("tiny", "1", "1.ext4").await.success();
    for (name, image, cause) in [
        ("base", "2.ext4", "built in"),
        ("../tiny", "2.ext4", "a template's name"),
        ("tiny", "ours.pem", "not a bare ext4"),
    ] {
        shop.export(name, "2", image).await.failure(cause);
    }

    let good = fs::read(shop.0.join("1.tar")).unwrap();
    let (start, end) = good.split_at(good.len() / 2);
    for (bad, cause) in [
        (start.to_vec(), "cut short"),
        ([start, &[end[0] ^ 1], &end[1..]].concat(), "altered"),
    ] {
        fs::write(shop.0.join("bad.tar"), bad).unwrap();
        shop.import("bad.tar").await.failure(cause);
    }
    (shop.template("import 1.tar --key other.pub").await).failure("signed by the key");
    let imported = shared::appliance().dir().join("templates");
    assert_eq!(fs::read_dir(&imported).unwrap().count(), 0);

    shop.import("1.tar").await.success();
    until_offered(true).await;
    let sandbox = app.create_with(json!({ "template": "tiny" })).await;
    let build = "read build </build; echo $build";
    assert_eq!(sandbox.run(build).await, "1\n");
    assert_eq!(outdated(&sandbox).await, json!([]));

    // Packs are dated to the second.
    sleep(Duration::from_secs(1)).await;
    shop.export("tiny", "2", "2.ext4").await.success();
    shop.import("2.tar").await.success();
    shop.import("1.tar").await.failure("older than version 2");
    until("the sandbox to be outdated", async || {
        outdated(&sandbox).await == json!(["template"])
    })
    .await;
    let listed = shared::appliance().admin_json(&["template", "ls"]).await;
    assert_eq!(listed[0]["version"], "2");

    sandbox.suspend().await;
    shop.template("rm tiny").await.success();
    until_offered(false).await;
    let refused = app
        .post("/v1/sandboxes", json!({ "template": "tiny" }))
        .await;
    refused.problem(400, "unknown_template");
    assert_eq!(sandbox.run(build).await, "1\n");
    let operator = shared::appliance().operator().await;
    let log = operator.list("/v1/admin/audit?action=template.").await;
    assert_eq!(log.iter().filter(|it| it["object"] == "tiny").count(), 3);
}
