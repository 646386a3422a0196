use bulkhead_protocol::{NodeId, Part, SnapshotId, TenantId};
use bulkhead_store::Name;
use futures::future::join_all;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{Site, admit, need, platform};
use crate::{
    Actor, App, Code, custody,
    scheduling::{
        drain,
        placement::{Boot, Need},
    },
    store::relay,
    tests::{backup, postgres},
};

#[tokio::test]
async fn racing_servers_and_tenants_fill_every_node_exactly() {
    let site = Site::new().await;
    for room_for in [3, 7, 10] {
        site.node("a", room_for).await;
    }
    let second = App::open(&site.server.config, CancellationToken::new());
    let servers = [site.app().clone(), second.await.unwrap()];
    let mut tenants = Vec::new();
    for name in ["a", "b", "c", "d", "e"] {
        tenants.push(site.server.tenant(name).await.0);
    }
    let race = |index: usize| {
        let (app, tenant) = (servers[index % 2].clone(), tenants[index % 5]);
        let count = if index.is_multiple_of(3) { 3 } else { 1 };
        tokio::spawn(async move { admit(&app, need(tenant), count).await })
    };
    let mut admitted = 0;
    for outcome in join_all((0..60).map(race)).await {
        match outcome.unwrap() {
            Ok(sandboxes) => admitted += sandboxes.len(),
            Err(error) => assert_eq!(error.code, Code::NoCapacity, "{error}"),
        }
    }
    assert_eq!(admitted, 20);
    assert_eq!(site.count("SELECT FROM nodes WHERE free_mib = 0").await, 3);
    site.assert_counters_are_right().await;
}

#[tokio::test]
async fn the_counters_follow_suspends_moves_deletions_and_restores() {
    let mut site = Site::new().await;
    let (first, second) = (site.node("a", 9).await, site.node("a", 9).await);
    let (other, _) = site.server.tenant("other").await;
    admit(site.app(), need(other), 4).await.unwrap();
    for change in [
        "UPDATE sandboxes SET state = 'suspended'".to_owned(),
        "UPDATE sandboxes SET state = 'paused'".to_owned(),
        format!("UPDATE sandboxes SET node_id = '{second}'"),
        "DELETE FROM sandboxes".to_owned(),
    ] {
        let id = site.sandbox_on(first).await.id;
        let change = format!("{change} WHERE id = '{id}'");
        site.server.sql(&change).await;
        site.assert_counters_are_right().await;
    }
    let deleted = custody::delete_tenant(site.app(), &Actor::Operator, other);
    deleted.await.unwrap();
    site.assert_counters_are_right().await;

    let stream = backup::back_up(&site.server).await;
    let restored = backup::restore(&stream, postgres::empty_database().await);
    site.server = restored.await.unwrap();
    assert_eq!(site.count("SELECT FROM sandboxes").await, 3);
    site.sandbox_on(first).await;
    site.assert_counters_are_right().await;
}

#[tokio::test]
async fn a_memory_image_waits_for_a_node_that_can_load_it_while_there_is_one() {
    let site = Site::new().await;
    let (alike, other) = (site.node("a", 1).await, site.node("b", 9).await);
    let made_on = platform("a");
    let from_image = |boot| Need {
        image: Some((&made_on, boot)),
        prefer: Some(other),
        ..need(site.tenant)
    };
    let placed = async |boot| site.placed(from_image(boot)).await.map_err(|it| it.code);
    assert_eq!(placed(Boot::IfNoneLoads).await, Ok(alike));
    assert_eq!(placed(Boot::IfNoneLoads).await, Err(Code::NoCapacity));
    assert_eq!(placed(Boot::IfNoRoom).await, Ok(other));

    site.silence(alike, 46).await;
    assert_eq!(placed(Boot::IfNoneLoads).await, Ok(other));
    assert_eq!(placed(Boot::Never).await, Err(Code::NoCapacity));

    let upgraded = site.node("a", 1).await;
    let change = |to: &str| format!("UPDATE nodes SET report = {to} WHERE id = '{upgraded}'");
    let newer = change(r#"jsonb_set(report, '{platform,vmm_version}', '"10.0"')"#);
    site.server.sql(&newer).await;
    assert_eq!(placed(Boot::Never).await, Err(Code::NoCapacity));
    let with_older = change(r#"report || '{"older_vmms": ["7.2"]}'"#);
    site.server.sql(&with_older).await;
    assert_eq!(placed(Boot::Never).await, Ok(upgraded));
}

#[tokio::test]
async fn a_sandbox_goes_where_its_snapshot_is_unless_that_node_has_gone_quiet() {
    let site = Site::new().await;
    let placed = async |need| site.placed(need).await.map_err(|it| it.code);
    assert_eq!(placed(need(site.tenant)).await, Err(Code::NodeUnavailable));
    let (holder, emptier) = (site.node("a", 2).await, site.node("a", 3).await);
    let unknown = Need {
        template: Some("nope"),
        ..need(site.tenant)
    };
    assert_eq!(placed(unknown).await, Err(Code::UnknownTemplate));

    let near = Need {
        prefer: Some(holder),
        ..need(site.tenant)
    };
    assert_eq!(placed(near).await, Ok(holder));
    site.silence(holder, 10).await;
    for expected in [emptier, emptier, emptier, holder] {
        site.silence(emptier, 0).await;
        assert_eq!(placed(near).await, Ok(expected));
    }
}

#[tokio::test]
async fn a_node_of_the_last_release_gets_only_what_it_can_do() {
    let site = Site::new().await;
    let old = site.node("a", 9).await;
    let downgrade = r#"UPDATE nodes SET report = report || '{"version": 1}'"#;
    site.server.sql(downgrade).await;
    let build = Need {
        is_build: true,
        ..need(site.tenant)
    };
    let refusal = site.placed(build).await.unwrap_err();
    assert!(refusal.detail.contains("upgrade"), "{refusal}");
    let new = site.node("a", 1).await;
    assert_eq!(site.placed(need(site.tenant)).await.unwrap(), old);
    assert_eq!(site.placed(build).await.unwrap(), new);
}

#[tokio::test]
async fn a_node_touches_only_the_objects_that_its_sandboxes_need() {
    let site = Site::new().await;
    let (own, other) = (site.node("a", 9).await, site.node("a", 9).await);
    site.sandbox_on(own).await;
    let name = |tenant| Name::of_manifest(tenant, Part::Disk.of(SnapshotId::random()));
    let read = async |node, tenant| {
        let read = relay::read(site.app(), node, &name(tenant)).await;
        read.map_err(|error| error.code)
    };
    assert_eq!(read(own, site.tenant).await, Ok(None));
    assert_eq!(read(other, site.tenant).await, Err(Code::Forbidden));
    let (stranger, _) = site.server.tenant("stranger").await;
    assert_eq!(read(own, stranger).await, Err(Code::Forbidden));
    let unasked = relay::write(site.app(), own, &name(site.tenant), "x".into()).await;
    assert_eq!(unasked.unwrap_err().code, Code::Forbidden);

    site.server
        .sql("UPDATE sandboxes SET state = 'suspended'")
        .await;
    assert_eq!(read(own, site.tenant).await, Err(Code::Forbidden));
}

#[tokio::test]
async fn a_reserved_node_takes_its_tenant_first_and_no_other() {
    let site = Site::new().await;
    let (own, shared) = (site.node("a", 2).await, site.node("a", 9).await);
    let (owner, _) = site.server.tenant("owner").await;
    site.sandbox_on(own).await;
    let operator = site.server.admin_key("", "operator").await;
    let call = format!("PUT /nodes/{own}/reservation");
    let reserve = |tenant| (site.server).manage(&operator, &call, json!({ "tenant": tenant }));
    let unknown = reserve(TenantId::random()).await;
    unknown.problem(404, "not_found", "tenant");
    assert_eq!(reserve(owner).await.ok()["reserved_for"], "owner");

    let intruder = Need {
        prefer: Some(own),
        ..need(site.tenant)
    };
    assert_eq!(site.placed(intruder).await.unwrap(), shared);
    assert_eq!(site.placed(need(owner)).await.unwrap(), own);
    assert_eq!(site.placed(need(owner)).await.unwrap(), shared);
    for is_due in [true, false] {
        let due = drain::next_due(site.app(), Vec::new()).await.unwrap();
        assert_eq!(due.is_some(), is_due, "only the other tenant's has to go");
    }

    let deleted = custody::delete_tenant(site.app(), &Actor::Operator, owner);
    deleted.await.unwrap();
    assert_eq!(site.placed(intruder).await.unwrap(), own);
}

#[tokio::test]
async fn a_drain_with_nowhere_to_go_leaves_the_sandbox_and_says_why() {
    let site = Site::new().await;
    let node = site.node("a", 9).await;
    let sandbox = site.sandbox_on(node).await;
    let operator = site.server.admin_key("", "operator").await;
    let order = async |node: NodeId, order: &str| {
        let call = format!("POST /nodes/{node}/{order}");
        site.server.manage(&operator, &call, json!({})).await
    };
    let unknown = order(NodeId::random(), "drain").await;
    unknown.problem(404, "not_found", "node");
    assert_eq!(order(node, "cordon").await.ok()["state"], "cordoned");
    let refused = site.server.call(&site.key, "POST /v1/sandboxes", "{}");
    refused.await.problem(503, "no_capacity", "cordoned");

    assert_eq!(order(node, "drain").await.ok()["state"], "draining");
    let unlike = site.node("b", 9).await;
    let moved = drain::move_off(site.app().clone(), sandbox.target()).await;
    assert_eq!(moved.unwrap_err().code, Code::NoCapacity);
    let listed = site.server.view(&operator, "/nodes").await;
    assert!(listed.to_string().contains("the snapshot's VMM and CPU"));
    assert_eq!(site.reread(&sandbox).await.node_id, node);

    assert_eq!(order(unlike, "drain").await.ok()["state"], "drained");
    assert_eq!(order(node, "uncordon").await.ok()["state"], "ready");
    let log = site.server.audit_log("").await;
    let actions = Vec::from_iter(log.iter().map(|entry| entry["action"].as_str().unwrap()));
    let expected = ["node.cordon", "node.drain", "node.drain", "node.uncordon"];
    assert!(actions.ends_with(&expected), "{actions:?}");
}
