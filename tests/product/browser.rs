//! The portal in a real Chromium. The steps are in `tests/browser/portal.test.mjs`.

use std::fs;

use bulkhead_tests::{Appliance, Gitea, Idp, Vault, idp, in_chromium, scratch_dir};
use reqwest::Method;
use serde_json::{Value, json};

/// Gives Gitea a user in the organisation `it`, and the portal a client there.
async fn operators_provider(gitea: &Gitea, portal: &str) -> Value {
    let post = async |path, body| gitea.call(Method::POST, path, body).await;
    let (user, password) = ("platform-operator", Gitea::PASSWORD);
    let account = json!({
        "username": user, "email": format!("{user}@example.com"), "password": password,
        "must_change_password": false,
    });
    post("/admin/users", account).await;
    let organisations = format!("/admin/users/{user}/orgs");
    post(&organisations, json!({ "username": "it" })).await;
    let back = format!("{portal}/sign-in/callback/operator");
    let client =
        json!({ "name": "Bulkhead", "redirect_uris": [back], "confidential_client": true });
    let client = post("/user/applications/oauth2", client).await;
    json!({
        "user": user,
        "password": password,
        "form": {
            "issuer": gitea.url,
            "client_id": client["client_id"],
            "client_secret": client["client_secret"],
            "ca": gitea.ca,
        },
    })
}

#[tokio::test]
async fn admins_run_the_appliance_from_a_browser() {
    let (appliance, idp, gitea, vault) = tokio::join!(
        Appliance::start(),
        Idp::start(),
        Gitea::start(),
        Vault::start()
    );
    appliance.list_loopback_services().await;
    let (app, vault_ca) = (appliance.app(), fs::read_to_string(&vault.ca).unwrap());
    // To the browser, the providers are then other sites, as they are in real life.
    let portal = app.url.replace("127.0.0.1", "localhost");
    let link = appliance.admin(&["login-link"]).await;
    let world = json!({
        "url": portal,
        "api": app.url,
        "loginLink": link[link.find("/sign-in/").unwrap()..],
        "idp": {
            "issuer": idp.issuer, "client_id": "bulkhead", "client_secret": idp::SECRET, "ca": idp.ca,
        },
        "gitea": operators_provider(&gitea, &portal).await,
        "vault": {
            "address": vault.address,
            "ca": vault_ca,
            "key": "research",
            "token": vault.create_key("research").await,
            "nextToken": vault.token("research", "1h").await,
        },
    });
    let trusted = scratch_dir().join("trusted.pem");
    fs::write(&trusted, fs::read_to_string(&app.ca).unwrap() + &vault_ca).unwrap();

    in_chromium("portal.test.mjs", &world, &trusted).await;
    appliance.stop().await;
}
