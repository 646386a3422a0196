//! What `docker save` writes, and OCI archives.

use std::fs;

use serde_json::Value;

use super::*;

#[tokio::test]
async fn a_saved_image_runs_and_outlasts_bad_archives() {
    let (app, baked) = (shared::app().await, Baked::new(None).await);
    let run = async |line: &str, stdin: &[u8]| template(app.cli(), line, stdin).await;
    let saved = fs::read(baked.save("amd64", "docker-archive", &[]).await).unwrap();
    let built = run(
        "build saved --archive - --run 'echo step-$((6 * 7))'",
        &saved,
    )
    .await;
    assert!(built.stderr.contains("[1] step-42\n"), "{built:?}");
    let good = built.success();
    assert!(
        run("logs saved", b"")
            .await
            .success()
            .contains("[1] step-42\n")
    );

    let mut altered = saved.clone();
    altered[saved.len() / 2] ^= 1;
    let arm = fs::read(baked.save("arm64", "oci-archive", &[]).await).unwrap();
    for (archive, cause) in [
        (&saved[..saved.len() / 2], "cut short"),
        (b"FROM debian", "not a tar file"),
        (&arm, "for linux/arm64"),
        (&altered, "does not match its digest"),
    ] {
        assert_fails(&run("build saved --archive -", archive).await, cause);
    }
    assert_eq!(
        run("builds saved", b"")
            .await
            .success()
            .matches(" failed ")
            .count(),
        4
    );

    run("tag saved stable old", b"").await.success();
    run("delete saved:old", b"").await.success();
    assert_eq!(run("delete saved:..", b"").await.code, Some(1));
    let tags: Value = run("tags saved --json", b"")
        .await
        .success()
        .parse()
        .unwrap();
    let tags = tags
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["tag"], it["build"]]));
    assert_eq!(
        Vec::from_iter(tags),
        ["default", "stable"].map(|tag| json!([tag, good.trim()]))
    );
    assert_is_baked(&app, "saved").await;

    assert!(
        run("ls --all", b"")
            .await
            .success()
            .contains("default stable")
    );
    run("delete saved", b"").await.success();
    app.get("/v1/templates/saved")
        .await
        .problem(404, "not_found");
}

#[tokio::test]
async fn root_builds_an_oci_archive_for_every_tenant() {
    let (neighbour, baked) = (shared::neighbour().await, Baked::new(None).await);
    let zstd = ["--dest-compress-format", "zstd", "--dest-compress"];
    let archive = baked.save("amd64", "oci-archive", &zstd).await;
    let as_root = async |line: &str| {
        template(shared::appliance().cli(), line, b"")
            .await
            .success()
    };
    as_root(&format!(
        "build everyones --system --tenant default --archive {archive}"
    ))
    .await;
    assert!(as_root("ls --system").await.contains("everyones"));
    assert!(!as_root("ls").await.contains("everyones"));
    assert_is_baked(&neighbour, "everyones")
        .await
        .delete()
        .await;
    assert_eq!(
        template(neighbour.cli(), "delete everyones", b"")
            .await
            .code,
        Some(1)
    );
    as_root("delete everyones --system").await;
}

#[tokio::test]
async fn a_debian_image_runs_and_a_sandbox_of_it_becomes_a_template() {
    let root = bulkhead_tests::binary().with_file_name("../debian.tar");
    assert!(
        root.exists(),
        "no Debian to build from: run `make test-long`"
    );
    let (app, baked) = (shared::app().await, Baked::new(Some(root)).await);
    let archive = baked.save("amd64", "oci-archive", &[]).await;
    let line = format!("build debian --archive {archive} --run 'useradd --create-home ada' -e D=4");
    template(app.cli(), &line, b"").await.success();
    let sandbox = assert_is_baked(&app, "debian").await;
    let facts =
        ". /etc/os-release; echo $ID $D $(id -un ada) $(dpkg --verify bash | grep -c /bin/)";
    assert_eq!(sandbox.run(facts).await, "debian 4 ada 0\n");

    let line = format!("build debian:used --sandbox {}", sandbox.id);
    template(app.cli(), &line, b"").await.success();
    let copy = app.create_with(json!({ "template": "debian:used" })).await;
    assert_eq!(copy.run("ls").await, "kept\nmine\n");
}
