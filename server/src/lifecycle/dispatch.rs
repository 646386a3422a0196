//! Working through the sandboxes that are due for something, a few on each node at a time, so that
//! a slow or dead node holds up no other.

use std::{collections::HashMap, time::Duration};

use bulkhead_protocol::NodeId;
use tokio::{sync::watch, time::timeout};

use super::spawn_chore;
use crate::{App, Result, run::every, sandboxes::Target};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// Over all nodes, for one server and one kind of work.
const MAX_AT_ONCE: usize = 64;

#[derive(Debug, sqlx::FromRow)]
pub struct Due {
    #[sqlx(flatten)]
    target: Target,
    node_id: NodeId,
}

/// How much is in progress on each node.
type Load = watch::Sender<HashMap<NodeId, usize>>;

struct Slot(Load, NodeId);

impl Slot {
    fn take(load: &Load, node: NodeId) -> Self {
        load.send_modify(|load| *load.entry(node).or_default() += 1);
        Self(load.clone(), node)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.send_modify(|load| {
            load.entry(self.1).and_modify(|count| *count -= 1);
            load.retain(|_, count| *count > 0);
        });
    }
}

/// Never returns. `next_due` takes up a sandbox that is on none of the nodes that it is given.
pub async fn keep_dispatching<Next, Done>(
    app: &App,
    what: &'static str,
    per_node: usize,
    next_due: impl Fn(Vec<NodeId>) -> Next,
    work: fn(App, Target) -> Done,
) where
    Next: Future<Output = Result<Option<Due>>>,
    Done: Future<Output = Result<()>> + Send + 'static,
{
    let load = Load::default();
    let dispatch = || async {
        let mut changes = load.subscribe();
        loop {
            let has_room = |load: &HashMap<_, usize>| load.values().sum::<usize>() < MAX_AT_ONCE;
            let busy: Vec<_> = (changes.wait_for(has_room).await.iter())
                .flat_map(|load| load.iter())
                .filter_map(|(&node, &count)| (count >= per_node).then_some(node))
                .collect();
            let some_wait = !busy.is_empty();
            match next_due(busy).await? {
                Some(Due { target, node_id }) => {
                    let slot = Slot::take(&load, node_id);
                    spawn_chore(app, slot, what, work(app.clone(), target));
                }
                None if some_wait => drop(timeout(LOOK_INTERVAL, changes.changed()).await),
                None => return Ok(()),
            }
        }
    };
    every(LOOK_INTERVAL, what, dispatch).await;
}
