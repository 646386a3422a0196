//! A sandbox, as the SDKs are told of it.

use bulkhead_protocol::guest::Usage;
use serde_json::{Value, json};
use time::{Duration, OffsetDateTime};

use super::{AGENT_VERSION, network, wire::timestamp};
use crate::{
    App, Caller, Result, guest, ports,
    sandboxes::{
        Sandbox,
        term::AtEnd,
        tokens::{self, Purpose},
    },
};

/// Without a domain the SDKs would name E2B's own. This one never resolves, and says why.
const NO_DOMAIN: &str = "no-sandbox-domain.invalid";
/// The SDKs need an end, also for a sandbox that has none.
const NEVER: Duration = Duration::days(36_500);

/// What it takes to use the sandbox.
pub async fn opened(app: &App, caller: &Caller, sandbox: &Sandbox) -> Result<Value> {
    tokens::remember(app, caller, sandbox.id).await?;
    let token = |purpose| tokens::issue(app, caller, sandbox.id, purpose);
    let mut opened = named(app, sandbox);
    opened["envdAccessToken"] = json!(token(Purpose::Agent));
    opened["trafficAccessToken"] = json!(token(Purpose::Traffic));
    Ok(opened)
}

pub fn detail(app: &App, caller: &Caller, sandbox: &Sandbox) -> Value {
    let (term, shape) = (sandbox.term, &sandbox.shape);
    let lifetime = match sandbox.policy.max_lifetime_s {
        0 => NEVER,
        seconds => Duration::seconds(seconds.into()),
    };
    let end = (term.ends_at.or(term.aside_since)).unwrap_or(sandbox.created_at + lifetime);
    let is_aside = sandbox.is_set_aside(OffsetDateTime::now_utc());
    // Any port but the reserved ones stands for all.
    let public = sandbox.ports.is_public(80, caller.settings.public_ports);
    let mounts = (sandbox.mounts.iter()).map(|it| json!({ "name": it.name, "path": it.path }));
    let more = json!({
        "startedAt": timestamp(sandbox.created_at),
        "endAt": timestamp(end),
        "cpuCount": shape.vcpus,
        "memoryMB": shape.memory_mib,
        "diskSizeMB": shape.disk_mib,
        "state": if is_aside { "paused" } else { "running" },
        "pausedRetentionSeconds": term.keep_aside_s,
        "expiresAt": term.kept_until().map(timestamp),
        "metadata": sandbox.metadata,
        "network": network::describe(sandbox, public),
        "allowInternetAccess": sandbox.network.allow.is_none(),
        "lifecycle": {
            "onTimeout": if term.at_end == AtEnd::Delete { "kill" } else { "pause" },
            "autoResume": sandbox.policy.wake_on_access,
        },
        "volumeMounts": mounts.collect::<Value>(),
    });
    let mut detail = named(app, sandbox);
    if let (Some(detail), Value::Object(more)) = (detail.as_object_mut(), more) {
        detail.extend(more);
    }
    detail
}

pub fn metric(sandbox: &Sandbox, usage: Usage) -> Value {
    let permille = u32::try_from(usage.cpu_permille).unwrap_or_default();
    json!({
        "timestamp": timestamp(guest::time(i128::from(usage.unix_seconds) * 1_000_000)),
        "timestampUnix": usage.unix_seconds,
        "cpuCount": sandbox.shape.vcpus,
        "cpuUsedPct": f64::from(permille) / 10.0,
        "memUsed": usage.memory_used_bytes,
        "memTotal": usage.memory_bytes,
        "memCache": usage.memory_cached_bytes,
        "diskUsed": usage.disk_used_bytes,
        "diskTotal": usage.disk_bytes,
    })
}

fn named(app: &App, sandbox: &Sandbox) -> Value {
    json!({
        "templateID": sandbox.shape.template,
        "alias": sandbox.shape.template,
        "sandboxID": sandbox.id,
        "clientID": "bulkhead",
        "envdVersion": AGENT_VERSION,
        "domain": ports::domain(app).unwrap_or(NO_DOMAIN),
    })
}
