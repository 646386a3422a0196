//! Lists and pages with a long history, against the same with a tenth of it.

use bulkhead_tests::{App, Appliance, Browser};

use crate::report::{Report, median, timed};

const SANDBOXES: u32 = 100_000;
const ROUNDS: usize = 31;

#[derive(Debug, Clone, Copy)]
enum Who {
    App,
    AdminKey,
    Admin,
    Operator,
}

const PAGES: &[(Who, &str)] = &[
    (Who::App, "/v1/sandboxes"),
    (Who::App, "/v1/sandboxes?state=running"),
    (Who::App, "/v1/events"),
    (Who::AdminKey, "/v1/admin/sandboxes"),
    (Who::AdminKey, "/v1/admin/audit"),
    (Who::AdminKey, "/v1/admin/apps"),
    (Who::AdminKey, "/v1/admin/usage"),
    (Who::Admin, "/"),
    (Who::Admin, "/sandboxes"),
    (Who::Admin, "/sandboxes?state=failed"),
    (Who::Admin, "/sandboxes/00000000000000000007"),
    (Who::Admin, "/audit"),
    (Who::Admin, "/apps"),
    (Who::Admin, "/network"),
    (Who::Operator, "/"),
    (Who::Operator, "/operator/tenants"),
    (Who::Operator, "/operator/nodes"),
    (Who::Operator, "/templates"),
    (Who::Admin, "/sandboxes?q=absent"),
    (Who::Admin, "/sandboxes?q=base"),
    (Who::Admin, "/audit?actor=app:7"),
    (Who::Admin, "/audit?actor=absent"),
];

struct Site {
    app: App,
    admin_key: App,
    admin: Browser,
    operator: Browser,
    _appliance: Appliance,
}

impl Site {
    async fn with(sandboxes: u32) -> Self {
        let appliance = Appliance::start().await;
        let history = include_str!("history.sql").replace(":sandboxes", &sandboxes.to_string());
        for statement in [&history, "VACUUM ANALYZE", "CHECKPOINT"] {
            appliance.sql(statement).await;
        }
        Self {
            app: appliance.app().keeping_connections(),
            admin_key: appliance.admin_of("default").await.keeping_connections(),
            admin: Browser::by_link(&appliance, "", Some("default")).await,
            operator: Browser::by_link(&appliance, "", None).await,
            _appliance: appliance,
        }
    }

    async fn get(&self, who: Who, path: &str) {
        let reply = match who {
            Who::App => self.app.get(path).await,
            Who::AdminKey => self.admin_key.get(path).await,
            Who::Admin => self.admin.get(path).await.reply,
            Who::Operator => self.operator.get(path).await.reply,
        };
        assert_eq!(reply.status, 200, "{path}: {}", reply.text());
    }
}

pub async fn measure(report: &mut Report) {
    let sites = [
        Site::with(SANDBOXES / 10).await,
        Site::with(SANDBOXES).await,
    ];
    report.heading(&format!(
        "At {SANDBOXES} sandboxes and ten times as many audit entries, against a tenth (medians of {ROUNDS})"
    ));
    for &(who, path) in PAGES {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for (site, times) in sites.iter().zip(&mut times) {
                times.push(timed(site.get(who, path)).await.0);
            }
        }
        let [small, large] = times.map(median);
        let name = format!("{who:?} {path}, {large:.1?}");
        report.target(&name, large.div_duration_f64(small), "×", 1.5);
    }
}
