//! What a permit covers, how long it outlives a change, and the audit of its calls.

use std::time::{Duration, Instant};

use bulkhead_connector::{
    journal::Writer,
    permit::{Permit, Wish, fingerprint},
};
use serde_json::json;

use super::{FILE, World};
use crate::{Actor, audit, connectors::permits, keys};

impl World {
    async fn permit(&self, request: &str, known: Option<String>) -> Option<Permit> {
        let call = self.request(request);
        let answer = permits::answer(&self.server.app, self.node, Wish { call, known });
        answer.await.unwrap().permit
    }

    async fn permitted_tools(&self) -> Vec<String> {
        self.permit("GET /issues", None).await.unwrap().tools
    }

    /// As a gateway writes it.
    async fn page_of(&self, calls: usize) -> String {
        let Permit { ticket, key, .. } = self.permit("GET /issues", None).await.unwrap();
        let mut writer = Writer::new(ticket, &key).unwrap();
        let note = |number| {
            let call = self.request(&format!("GET /private-{number}?query"));
            writer.note("read", &call).unwrap()
        };
        String::from_utf8((0..calls).flat_map(note).collect()).unwrap()
    }
}

#[tokio::test]
async fn a_permit_covers_only_tools_that_are_on_and_consented_to() {
    let world = World::new("token").await;
    for (switch, tools) in [
        ("off", &["read"][..]),
        ("ask", &["read"]),
        ("on", &["read", "write"]),
    ] {
        world.change(json!({ "tools": { "write": switch } })).await;
        assert_eq!(world.permitted_tools().await, tools, "{switch}");
    }
    for request in ["PUT /issues", "GET /unknown"] {
        assert!(world.permit(request, None).await.is_none(), "{request}");
    }
    for (known, sent) in [(FILE, None), ("another", Some(FILE))] {
        let permit = world.permit("GET /issues", Some(fingerprint(known))).await;
        assert_eq!(permit.unwrap().definition.as_deref(), sent);
    }

    let world = World::new("person").await;
    assert!(world.permit("GET /issues", None).await.is_none());
    world.consent().await;
    world.change(json!({ "tools": { "write": "on" } })).await;
    assert_eq!(world.permitted_tools().await, ["read"]);
}

#[tokio::test]
async fn no_permit_is_in_force_once_a_change_has_been_answered() {
    for (change, body) in [
        ("PATCH /connectors/tracker", json!({ "enabled": false })),
        ("DELETE /connectors/tracker/credential", json!({})),
        ("DELETE /connectors/tracker", json!({})),
        ("DELETE /accounts/{account}", json!({})),
        ("POST /members/{ann}/disable", json!({})),
        ("DELETE /sso", json!({})),
        ("PUT /apps/{app}/quarantine", json!({})),
    ] {
        let world = World::new("person").await;
        world.consent().await;
        let accounts = world.server.view(&world.admin, "/accounts").await;
        let change = change
            .replace("{account}", accounts["items"][0]["id"].as_str().unwrap())
            .replace("{ann}", world.ann.as_str())
            .replace("{app}", world.app.as_str());

        let wished = Instant::now();
        let permit = world.permit("GET /issues", None).await.unwrap();
        let status = world.manage(&change, body).await.status;
        let lifetime = Duration::from_millis(permit.lifetime_ms.into());
        assert!(matches!(status, 200..=204), "{change}: {status}");
        assert!(wished.elapsed() >= lifetime, "{change}");
        let next = world.permit("GET /issues", None).await;
        assert!(next.is_none(), "{change}");
    }
}

#[tokio::test]
async fn a_page_is_audited_whole_even_when_its_sandbox_or_key_has_gone() {
    let world = World::new("token").await;
    let app = &world.server.app;
    let pages = ["damaged".into(), world.page_of(250).await];
    world.server.sql("DELETE FROM sandboxes").await;
    let revoked = keys::revoke(app, &Actor::Operator, world.tenant);
    revoked.await.unwrap();

    permits::record(app, world.node, &pages).await.unwrap();
    let entries = world.audited("tool.call_more").await;
    let counts = entries.iter().map(|it| it["detail"]["count"].as_u64());
    assert_eq!(counts.sum::<Option<u64>>(), Some(250));
    let (entry, detail) = (&entries[0], &entries[0]["detail"]);
    assert_eq!(
        json!([
            entry["object"],
            entry["locked"],
            detail["user"],
            detail["tool"]
        ]),
        json!([world.sandbox, true, world.ann, "read"])
    );
    world.assert_nowhere("private-249").await;

    let restored = keys::restore(app, &Actor::Operator, world.tenant);
    restored.await.unwrap();
    let expected = Vec::from_iter((0..250).map(|number| format!("GET /private-{number}")));
    for _ in ["as the gateway sealed them", "as a rekey leaves them"] {
        let entries = world.audited("tool.call_more").await;
        let lists = entries.iter().rev().map(|it| &it["secret"]["requests"]);
        let requests = Vec::from_iter(lists.flat_map(|list| list.as_array().unwrap()));
        assert_eq!(json!(requests), json!(expected));
        audit::reseal(app, world.tenant).await.unwrap();
    }
}
