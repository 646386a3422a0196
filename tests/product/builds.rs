//! Templates that are built on the appliance: from steps, from a sandbox, and for every tenant.

use bulkhead_tests::{
    App, Appliance, Events, Reply, Role, Sandbox, Sdk, files_containing, scratch_dir, shared, until,
};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{outdated::outdated, tenancy::assert_hidden_from_others};

const OWN: &str = "/v1/templates";
const ADMINS: &str = "/v1/admin/templates";

fn path_of(routes: &str, build: &Value) -> String {
    let [template, id] = ["template_id", "id"].map(|field| build[field].as_str().unwrap());
    format!("{routes}/{template}/builds/{id}")
}

async fn follow(app: &App, routes: &str, build: &Value) -> Events {
    Events::open(app.request(Method::GET, &format!("{}/logs", path_of(routes, build)))).await
}

/// The build as it ended, and its log.
async fn build(app: &App, routes: &str, new: Value) -> (Value, Vec<String>) {
    let begun = app.post(routes, new).await.expect(202);
    assert_eq!(begun["status"], "building");
    let mut events = follow(app, routes, &begun).await.rest().await;
    let end = events.pop().unwrap();
    assert_eq!(end.name, "end", "{end:?}");
    let text = |event: bulkhead_tests::Event| event.data["text"].as_str().unwrap().to_owned();
    (end.data, events.into_iter().map(text).collect())
}

async fn built(app: &App, routes: &str, new: Value) -> Value {
    let (build, log) = build(app, routes, new).await;
    assert_eq!(build["status"], "ready", "{build} {log:#?}");
    build
}

/// Returns once its one step is running, which it would be for a long time.
async fn begin_endless(app: &App, name: &str) -> Value {
    let new = json!({ "name": name, "steps": [run("echo begun; sleep 9999")] });
    let begun = app.post(OWN, new).await.expect(202);
    let mut log = follow(app, OWN, &begun).await;
    while log.next_named("log").await.data["text"] != "begun" {}
    begun
}

fn run(command: &str) -> Value {
    json!({ "type": "run", "command": command })
}

async fn upload(app: &App, bytes: Vec<u8>) -> String {
    let request = app.request(Method::POST, "/v1/templates/uploads");
    let upload = Reply::of(request.body(bytes)).await.expect(201);
    upload["id"].as_str().unwrap().into()
}

/// A compressed tar of what `script` makes.
async fn tar_of(script: &str) -> Vec<u8> {
    let mut shell = Command::new("sh");
    shell.current_dir(scratch_dir()).arg("-ec");
    let output = shell.arg(format!("{script}; tar -cz .")).output().await;
    let output = output.unwrap();
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

async fn create(app: &App, template: &str) -> Sandbox {
    let new = json!({ "template": template, "rolling_snapshots": false });
    app.create_with(new).await
}

async fn until_no_builder(admin: &App, build: &Value) {
    let search = format!("/v1/admin/sandboxes?q={}", build["id"].as_str().unwrap());
    until("the builder to go", async || {
        admin.list(&search).await.is_empty()
    })
    .await;
}

#[tokio::test]
async fn steps_make_a_template_that_a_failed_build_leaves_in_use() {
    let (app, admin) = (
        shared::app().await,
        shared::appliance().admin_of("default").await,
    );
    let files = "mkdir -p site/sub; echo page >site/sub/index; ln -s sub/index site/link";
    let files = upload(&app, tar_of(files).await).await;
    let steps = json!([
        { "type": "env", "env": { "A": "1", "B": "1", "C": "1", "PATH": "/opt/bin:$PATH" } },
        { "type": "run", "command": "useradd -m app; echo out-$A; echo err >&2", "user": "root" },
        { "type": "user", "user": "app" },
        { "type": "env", "env": { "ROOT": "/srv", "SITE": "www" } },
        { "type": "workdir", "path": "$ROOT" },
        { "type": "workdir", "path": "app" },
        { "type": "copy", "upload": files, "source": "site", "destination": "${SITE}", "mode": "750" },
        run("sleep 4242 & touch made"),
    ]);
    let new = json!({
        "name": "Shop", "tags": ["default", "v1"], "steps": steps,
        "start": "echo $$ >>starts; sleep 1; touch up; exec sleep 9999", "ready": "test -e up",
    });
    let (first, log) = build(&app, OWN, new).await;
    assert_eq!(first["status"], "ready", "{first} {log:#?}");
    assert!(
        ["out-1", "err"]
            .iter()
            .all(|it| log.contains(&it.to_string())),
        "{log:#?}"
    );
    let rest = format!("{}/logs?offset={}", path_of(OWN, &first), log.len() - 1);
    let rest = app.get(&rest).await.expect(200);
    assert_eq!(rest["items"][0]["text"], *log.last().unwrap());
    assert_eq!(
        (&rest["next_offset"], &rest["done"]),
        (&json!(log.len()), &json!(true))
    );
    assert_eq!(app.list("/v1/sandboxes").await, [(); 0].map(Value::from));
    assert_eq!(app.list("/v1/snapshots").await, [(); 0].map(Value::from));
    assert_hidden_from_others(&first, &files).await;

    let steps = [run("true"), run("echo about to fail; exit 3")];
    let (failed, log) = build(&app, OWN, json!({ "name": "shop", "steps": steps })).await;
    let message = "failed to run command 'echo about to fail; exit 3': exit status 3";
    assert_eq!(
        failed["failure"],
        json!({ "step": "2", "message": message })
    );
    assert!(log.contains(&"about to fail".to_owned()), "{log:#?}");
    until_no_builder(&admin, &failed).await;

    // Another app of the tenant.
    let new =
        json!({ "template": "shop", "env": { "B": "2", "C": "2" }, "rolling_snapshots": false });
    let sandbox = shared::app().await.create_with(new).await;
    let described = sandbox.describe().await;
    assert_eq!(described["last_start"]["memory_restored"], true);
    assert_eq!(
        (&described["template"], &described["parent"]),
        (&json!("shop"), &Value::Null)
    );
    let layered = json!({ "command": "echo $A$B$C", "env": { "C": "3" } });
    assert_eq!(sandbox.exec(layered).await["stdout"], "123\n");
    let facts =
        "id -un; pwd; cat www/link; stat -c '%U %a' www/sub/index; ls made up; wc -l <starts
        pgrep -xa sleep | cut -d' ' -f2-; bash -lc 'echo ${PATH%%:*}'";
    let expected = "app\n/srv/app\npage\napp 750\nmade\nup\n1\nsleep 9999\n/opt/bin\n";
    assert_eq!(sandbox.run(facts).await, expected);
    assert_eq!(
        sandbox
            .get("/commands")
            .await
            .text()
            .matches("4242")
            .count(),
        0
    );
    assert_eq!(outdated(&sandbox).await, json!([]));

    let tagged = app.put("/v1/templates/shop/tags/prod", json!({ "from": "v1" }));
    assert_eq!(tagged.await.expect(200)["tags"][1]["build"], first["id"]);
    app.delete("/v1/templates/shop/tags/v1").await.expect(204);
    let refused = async |new| app.post("/v1/sandboxes", new).await;
    let detail = (refused(json!({ "template": "shop:v1" })).await).problem(400, "unknown_template");
    assert!(detail.contains("has no tag v1"), "{detail}");
    (refused(json!({ "template": "shop", "disk_mib": 2048 })).await)
        .problem(400, "invalid_request");
    let by_id = create(
        &app,
        &format!("{}:prod", first["template_id"].as_str().unwrap()),
    )
    .await;
    assert_eq!(by_id.describe().await["template"], "shop:prod");
    let snapshot = described["last_snapshot"].as_str().unwrap();
    (admin
        .delete(&format!("/v1/admin/snapshots/{snapshot}"))
        .await)
        .problem(409, "conflict");

    admin.delete("/v1/admin/templates/shop").await.expect(204);
    (refused(json!({ "template": "shop" })).await).problem(400, "unknown_template");
    sandbox.suspend().await;
    sandbox.resume().await;
    assert_eq!(sandbox.run("cat www/link").await, "page\n");
}

#[tokio::test]
async fn bad_input_is_refused_at_once_or_fails_its_step() {
    let app = shared::app().await;
    let copy = |upload: &str, mode| json!([{ "type": "copy", "upload": upload, "destination": "x", "mode": mode }]);
    let whole = tar_of("head -c 100000 /dev/urandom >noise").await;
    let half = upload(&app, whole[..whole.len() / 2].to_vec()).await;
    for (new, words) in [
        (json!({ "name": "a/b" }), "name has up to"),
        (json!({ "name": "a:" }), "a tag has"),
        (json!({ "name": "a", "vcpus": 3 }), "`vcpus`"),
        (
            json!({ "name": "a", "image": "x", "template": "base" }),
            "only one of",
        ),
        (
            json!({ "name": "a", "tenant": "neighbour" }),
            "only an operator",
        ),
        (
            json!({ "name": "a", "steps": [run("true"), run("")] }),
            "in step 2",
        ),
        (json!({ "name": "a", "steps": copy(&half, "rwx") }), "octal"),
    ] {
        let detail = app.post(OWN, new).await.problem(400, "invalid_request");
        assert!(detail.contains(words), "{detail}");
    }
    (app.post(OWN, json!({ "name": "base" })).await).problem(409, "conflict");
    (app.delete("/v1/templates/base").await).problem(403, "forbidden");
    app.get("/v1/templates/a").await.expect(404);

    for (new, step, words) in [
        (
            json!({ "name": "bad", "template": "nothing" }),
            "base",
            "no such `template`",
        ),
        (
            json!({ "name": "bad", "archive": half }),
            "base",
            "cut short",
        ),
        (
            json!({ "name": "bad", "steps": copy(&half, "644") }),
            "1",
            "cut short",
        ),
    ] {
        let failure = build(&app, OWN, new).await.0["failure"].take();
        assert_eq!(failure["step"], step, "{failure}");
        assert!(
            failure["message"].as_str().unwrap().contains(words),
            "{failure}"
        );
    }
    let endless = begin_endless(&app, "bad").await;
    let cancel = format!("{}/cancel", path_of(OWN, &endless));
    assert_eq!(
        app.post(&cancel, json!({})).await.expect(200)["status"],
        "failed"
    );
    let admin = shared::appliance().admin_of("default").await;
    until_no_builder(&admin, &endless).await;

    let suspect = shared::app().await;
    let endless = begin_endless(&suspect, "bad").await;
    let sandbox = suspect.create().await.describe().await;
    let sandbox = format!("/v1/admin/sandboxes/{}", sandbox["id"].as_str().unwrap());
    let owner = admin.get(&sandbox).await.expect(200)["app_id"].take();
    let quarantine = format!("/v1/admin/apps/{}/quarantine", owner.as_str().unwrap());
    (admin.put(&quarantine, json!({ "reason": "a test" })).await).expect(200);
    until_no_builder(&admin, &endless).await;
    admin.delete(&quarantine).await.expect(204);
    assert_eq!(app.list("/v1/templates/bad/builds").await.len(), 5);
    app.delete("/v1/templates/bad").await.expect(204);
}

#[tokio::test]
async fn a_sandbox_gives_its_disk_alone_and_another_size_boots_it() {
    let app = shared::app().await;
    let volume = json!({ "name": "data", "size_mib": 64 });
    app.post("/v1/volumes", volume).await.expect(201);
    let volumes = json!([{ "volume": "data", "path": "/data" }]);
    let source = json!({ "env": { "TOKEN": "secret" }, "volumes": volumes });
    let source = app.create_with(source).await;
    source
        .run("echo kept >note; sudo touch /data/private")
        .await;
    source.spawn("sleep 9999").await;
    let start = "test ! -e broken || { echo no luck; exit 7; }; echo >>boots; sleep 9998";
    let new =
        json!({ "name": "copy", "sandbox": source.id, "start": start, "ready": "test -e boots" });
    built(&app, OWN, new).await;
    assert_eq!(source.run("ls /data/private").await, "/data/private\n");

    let larger = json!({ "template": "copy", "memory_mib": 768, "disk_mib": 6144 });
    let larger = app.create_with(larger).await;
    let described = larger.describe().await;
    assert_eq!(described["last_start"]["memory_restored"], false);
    assert_eq!(described["volumes"], json!([]));
    let facts = "cat note; wc -l <boots; echo $TOKEN; ls /data; pgrep -xa sleep | cut -d' ' -f2-
        df --output=size -BG / | tail -1 | tr -d ' '";
    assert_eq!(larger.run(facts).await, "kept\n2\n\nsleep 9998\n6G\n");

    // It inherits the start command, which now fails.
    let new =
        json!({ "name": "copy", "template": "copy", "steps": [run("touch broken; rm boots")] });
    let failure = build(&app, OWN, new).await.0["failure"].take();
    let message = "the start command exited with 7:\nno luck\n";
    assert_eq!(failure, json!({ "step": "start", "message": message }));

    // That must not keep a sandbox from booting.
    larger.run("touch broken; rm boots").await;
    let disk = larger.post("/snapshots", json!({ "memory": false })).await;
    let booted = app.create_with(json!({ "snapshot": disk.expect(201)["id"] }));
    assert_eq!(booted.await.run("cat note").await, "kept\n");

    assert_eq!(outdated(&larger).await, json!([]));
    built(&app, OWN, json!({ "name": "copy" })).await;
    assert_eq!(outdated(&larger).await, json!(["template"]));
    app.delete("/v1/templates/copy").await.expect(204);
}

#[tokio::test]
async fn the_operator_builds_for_every_tenant() {
    let (app, neighbour) = (shared::app().await, shared::neighbour().await);
    let operator = shared::appliance().operator().await;
    let theirs = json!({ "name": "all", "tenant": "default", "sandbox": app.create().await.id });
    operator
        .post(ADMINS, theirs)
        .await
        .problem(403, "forbidden");
    let nowhere = json!({ "name": "all" });
    operator
        .post(ADMINS, nowhere)
        .await
        .problem(400, "invalid_request");
    let new = json!({
        "name": "all", "tags": ["default", "v1"], "tenant": "default", "memory_mib": 384,
        "steps": [run("echo shared >note"), { "type": "env", "env": { "A": "1" } }],
        "start": "echo >>boots; sleep 9999", "ready": "test -e boots",
    });
    let build = built(&operator, ADMINS, new).await;

    let sandbox = create(&neighbour, "all:v1").await;
    assert_eq!(sandbox.describe().await["memory_mib"], 384);
    let facts = "cat note; echo $A; wc -l <boots; pgrep -xc sleep";
    assert_eq!(sandbox.run(facts).await, "shared\n1\n1\n1\n");
    // Not even the tenant in which it was built can change it, or read its log.
    assert_eq!(
        app.get("/v1/templates/all").await.expect(200)["kind"],
        "system"
    );
    app.delete("/v1/templates/all")
        .await
        .problem(403, "forbidden");
    app.get(&format!("{}/logs", path_of(OWN, &build)))
        .await
        .expect(404);

    operator.delete("/v1/admin/templates/all").await.expect(204);
    until("the node to let go of it", async || {
        let nodes = operator.get("/v1/admin/nodes").await.expect(200);
        !nodes.to_string().contains("\"all")
    })
    .await;
    let gone = neighbour.post("/v1/sandboxes", json!({ "template": "all" }));
    gone.await.problem(400, "unknown_template");
    assert_eq!(sandbox.run("cat note").await, "shared\n");
}

#[tokio::test]
async fn templates_outlast_a_crash_and_a_rekey_and_nothing_lies_in_clear() {
    const SECRET: &str = "a-secret-of-the-build";
    let appliance = Appliance::start().await;
    let (app, admin) = (appliance.app(), appliance.admin_of("default").await);
    upload(&app, SECRET.into()).await;
    let new = json!({ "name": "kept", "steps": [run(&format!("echo {SECRET} | tee note"))] });
    let ready = built(&app, OWN, new).await;
    let new = json!({ "name": "kept", "steps": [run(&format!("false {SECRET}"))] });
    let failed = build(&app, OWN, new).await.0;

    let endless = begin_endless(&app, "kept").await;
    appliance.kill(Role::Server).await;
    appliance.wait_until_ready().await;
    until_no_builder(&admin, &endless).await;
    let cut_short = app.get(&path_of(OWN, &endless)).await.expect(200);
    assert_eq!(cut_short["status"], "failed");
    let found = files_containing(appliance.dir(), &[SECRET]);
    assert!(found.is_empty(), "{found:?}");

    appliance
        .admin(&["key", "rekey", "--tenant", "default"])
        .await;
    until("the rekey to end", async || {
        app.get("/v1/key").await.expect(200)["rekeying"] == false
    })
    .await;
    assert_eq!(app.get(&path_of(OWN, &failed)).await.expect(200), failed);
    let log = app.get(&format!("{}/logs", path_of(OWN, &ready))).await;
    assert!(log.expect(200).to_string().contains(SECRET));
    let sandbox = create(&app, "kept").await;
    assert_eq!(sandbox.run("cat note").await.trim(), SECRET);
    sandbox.delete().await;

    app.delete("/v1/templates/kept").await.expect(204);
    until("the store to be free of it", async || {
        (appliance.stored_tenants().iter()).all(|dir| files_containing(dir, &[""]).is_empty())
    })
    .await;
    appliance.stop().await;
}

mod sdk {
    use super::*;

    #[tokio::test]
    async fn python_builds_tags_and_uses_a_template() {
        let app = shared::app().await;
        Sdk(shared::appliance(), &app)
            .test("test_templates.py", &[])
            .await;
    }
}
