//! What a server keeps in memory for sandboxes, and the work that it does for them unasked.
//!
//! None of it needs to survive a restart. Every server runs every chore, and takes up each piece
//! of work through the database, so that no two do the same.

mod dispatch;
mod metrics;
pub(crate) mod presence;
mod turns;

use std::{sync::Arc, time::Duration};

use bulkhead_protocol::{AppId, SandboxId, TenantId};
use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;

pub use self::{
    dispatch::Due,
    turns::{Turn, Turns},
};
use self::{dispatch::keep_dispatching, metrics::Metrics, presence::PresenceId};
use crate::{
    App, Code, Result, custody,
    events::{self, Bell},
    network::decisions,
    node_client::Connections,
    run::every,
    sandboxes::{activity, activity::Activity, timeouts},
    scheduling::{drain, loss},
    snapshots::{collection, expiry, rolling},
    templates,
};
pub use crate::{reconciler::heartbeat, sandboxes::suspend_node};

/// How many of each a server runs at once for one node. Captures slow each other down, so they are few.
const ROLLING_SNAPSHOTS: usize = 4;
const TIMEOUTS: usize = 4;
const MOVES: usize = 4;
const FAILOVERS: usize = 16;
/// For all nodes together.
const REPAIRS: usize = 16;

const OFTEN: Duration = Duration::from_secs(1);
const SOMETIMES: Duration = Duration::from_secs(5);
const SELDOM: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub struct Lifecycle {
    pub presence: PresenceId,
    pub connections: Connections,
    pub turns: Turns<SandboxId>,
    /// Requests in progress, by their idempotency key.
    pub requests: Turns<(AppId, Vec<u8>)>,
    pub rekeys: Turns<TenantId>,
    pub activity: Activity,
    pub bell: Bell,
    pub repairs: Arc<Semaphore>,
    pub token_search: tokio::sync::Mutex<()>,
    pub metrics: Metrics,
}

impl Lifecycle {
    pub fn new(registry: &mut Registry) -> Self {
        Self {
            presence: PresenceId::random(),
            connections: Connections::default(),
            turns: Turns::default(),
            requests: Turns::default(),
            rekeys: Turns::default(),
            activity: Activity::default(),
            bell: Bell::default(),
            repairs: Arc::new(Semaphore::new(REPAIRS)),
            token_search: tokio::sync::Mutex::default(),
            metrics: Metrics::new(registry),
        }
    }
}

/// Does the chores until the server shuts down.
pub async fn run(app: App) {
    let app = &app;
    let chores = || async {
        app.trial.passed().await;
        tokio::join!(
            presence::hold(app),
            custody::run(app),
            every(OFTEN, "record activity", || activity::flush(app)),
            every(OFTEN, "look for lost nodes", || loss::hang_up(app)),
            tend_sandboxes(app),
            every(OFTEN, "collect the snapshot store", || collection::run(app)),
            every(SOMETIMES, "expire snapshots", || expiry::expire(app)),
            every(SOMETIMES, "count sandboxes", || metrics::count_sandboxes(
                app
            )),
            every(SOMETIMES, "clear up after builds", || templates::sweep(app)),
            every(SOMETIMES, "hand templates to nodes", || templates::spread(
                app
            )),
            every(SELDOM, "thin out snapshots", || expiry::thin(app)),
            every(SELDOM, "expire events", || events::expire(app)),
            every(SELDOM, "forget deleted sandboxes", || {
                decisions::expire_departed(app)
            }),
        )
    };
    let chores = app.db.between_outages(chores);
    app.shutdown.run_until_cancelled(chores).await;
}

async fn tend_sandboxes(app: &App) {
    let (rolls, time_outs, moves, failovers) = (
        |busy| rolling::next_due(app, busy),
        |busy| timeouts::next_due(app, busy),
        |busy| drain::next_due(app, busy),
        |busy| loss::next_due(app, busy),
    );
    tokio::join!(
        keep_dispatching(
            app,
            "take a rolling snapshot",
            ROLLING_SNAPSHOTS,
            rolls,
            rolling::roll
        ),
        keep_dispatching(
            app,
            "enforce a time-out",
            TIMEOUTS,
            time_outs,
            timeouts::enforce
        ),
        keep_dispatching(app, "move a sandbox", MOVES, moves, drain::move_off),
        keep_dispatching(
            app,
            "fail a sandbox over",
            FAILOVERS,
            failovers,
            loss::fail_over
        ),
    );
}

/// Runs work on a sandbox that nobody waits for. The sandbox may be deleted meanwhile.
pub fn spawn_chore(
    app: &App,
    permit: impl Send + 'static,
    what: &'static str,
    work: impl Future<Output = Result<()>> + Send + 'static,
) {
    app.tasks.spawn(async move {
        if let Err(error) = work.await
            && error.code != Code::NotFound
        {
            tracing::warn!(%error, "cannot {what}");
        }
        drop(permit);
    });
}
