//! Calling an appliance: as root on its host, as an app, and as an admin.

use std::{collections::BTreeMap, fs};

use serde_json::Value;

use super::Appliance;
use crate::{App, Finished, bulkhead};

impl Appliance {
    /// The `bulkhead` binary, as root runs it on this appliance's host.
    pub fn cli(&self) -> tokio::process::Command {
        let mut command = bulkhead();
        command.env("BULKHEAD_DATA_DIR", &self.dir);
        command
    }

    /// Runs an admin command, asserts that it succeeds, and gives its output, trimmed.
    pub async fn admin(&self, arguments: &[&str]) -> String {
        Finished::of(self.cli().args(arguments))
            .await
            .success()
            .trim()
            .into()
    }

    pub async fn admin_json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.admin(&[arguments, &["--json"]].concat()).await).unwrap()
    }

    /// Runs a statement as the database's owner.
    pub async fn sql(&self, statement: &str) {
        let mut psql = tokio::process::Command::new("psql");
        // The directory's own path is too long for a socket's.
        psql.current_dir(self.dir.join("postgres/socket"));
        psql.env("PGHOST", "/proc/self/cwd");
        psql.args(["-U", "bulkhead", "postgres", "-c", statement]);
        Finished::of(&mut psql).await.success();
    }

    /// Sets the warm pool of the tenant `default`, which takes effect at its next create.
    pub async fn set_warm_pool(&self, size: usize) {
        let size = size.to_string();
        (self.admin(&["tenant", "set", "default", "--warm-pool", &size])).await;
    }

    /// The app whose key is in `client.env`.
    pub fn app(&self) -> App {
        self.app_with_key(self.client_env()["BULKHEAD_API_KEY"].clone())
    }

    pub fn app_with_key(&self, key: String) -> App {
        let env = self.client_env();
        App::new(
            env["BULKHEAD_URL"].clone(),
            key,
            env["BULKHEAD_CA"].as_str().into(),
        )
    }

    /// A new app of an existing tenant.
    pub async fn new_app(&self, tenant: &str) -> App {
        let name = format!("test-{:08x}", fastrand::u32(..));
        self.app_with_key(
            self.admin(&["api-key", "create", "--tenant", tenant, "--app", &name])
                .await,
        )
    }

    /// The holder of a new admin key of this tenant.
    pub async fn admin_of(&self, tenant: &str) -> App {
        let create = ["admin-key", "create", "test", "--tenant", tenant];
        self.app_with_key(self.admin(&create).await)
    }

    /// The holder of a new operator's key.
    pub async fn operator(&self) -> App {
        self.app_with_key(self.admin(&["admin-key", "create", "test"]).await)
    }

    /// Replaces some of the site's network settings, and leaves the rest.
    pub async fn change_site(&self, changes: Value) {
        static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let (operator, _turn) = (self.operator().await, ONE_AT_A_TIME.lock().await);
        let mut site = operator.get("/v1/admin/site").await.expect(200);
        for (name, value) in changes.as_object().unwrap() {
            site[name] = value.clone();
        }
        operator.put("/v1/admin/site", site).await.expect(200);
    }

    /// Lets tenants' admins name the Vaults, identity providers and SIEMs that tests start.
    pub async fn list_loopback_services(&self) {
        let services = serde_json::json!({ "services": ["127.0.0.1"] });
        self.change_site(services).await;
    }

    /// The variables in `client.env`; none before the first start.
    pub fn client_env(&self) -> BTreeMap<String, String> {
        let text = fs::read_to_string(self.dir.join("client.env")).unwrap_or_default();
        let words = shell_words::split(&text).unwrap();
        let pairs = words.iter().filter_map(|word| word.split_once('='));
        pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }
}
