//! Watches that outlive their connection, for callers who come back to ask what has changed.
//!
//! The kernel queues the events meanwhile, and reports an overflow if there are too many.

use std::{cell::RefCell, collections::HashMap, io, rc::Rc, sync::Arc};

use bulkhead_protocol::{
    WatcherId,
    guest::{Failure, FailureKind, FileEvent},
};
use inotify::Inotify;
use tokio::sync::Mutex;

use super::{
    Subject,
    watch::{BUFFER_BYTES, Options, Tree},
};
use crate::failure::{Context, Result};

const MAX_WATCHERS: usize = 512;
/// So that a busy directory cannot keep an answer from ending.
const MAX_CHANGES: usize = 20_000;

#[derive(Debug, Default)]
pub struct Watchers(RefCell<HashMap<WatcherId, Rc<Watcher>>>);

#[derive(Debug)]
struct Watcher {
    subject: Arc<Subject>,
    state: Arc<Mutex<(Inotify, Tree)>>,
}

impl Watchers {
    pub(super) async fn add(
        &self,
        id: WatcherId,
        subject: Arc<Subject>,
        options: Options,
    ) -> Result<()> {
        if self.0.borrow().len() >= MAX_WATCHERS {
            let message = format!("the sandbox has {MAX_WATCHERS} watchers: stop some first");
            return Err(Failure::new(FailureKind::Exhausted, message));
        }
        let inotify = Inotify::init().at("watch", &subject.path)?;
        let watches = inotify.watches();
        let tree = subject.as_user(move |it| Tree::new(watches, &it.path, options));
        let state = Arc::new(Mutex::new((inotify, tree.await?)));
        let watcher = Rc::new(Watcher { subject, state });
        self.0.borrow_mut().insert(id, watcher);
        Ok(())
    }

    /// What has changed since the last time.
    pub async fn changes(&self, id: WatcherId) -> Result<Vec<FileEvent>> {
        let watcher = self.0.borrow().get(&id).cloned().ok_or_else(unknown)?;
        let mut state = watcher.state.clone().lock_owned().await;
        let read = move |it: &Subject| {
            let ((inotify, tree), mut buffer) = (&mut *state, vec![0; BUFFER_BYTES]);
            let mut changes = Vec::new();
            while changes.len() < MAX_CHANGES {
                let events = match inotify.read_events(&mut buffer) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    events => events.at("watch", &it.path)?,
                };
                for event in events {
                    tree.apply(event.to_owned())?;
                }
                changes.extend(tree.take_changes(&it.accounts));
            }
            Ok(changes)
        };
        watcher.subject.as_user(read).await
    }

    pub fn remove(&self, id: WatcherId) -> Result<()> {
        self.0
            .borrow_mut()
            .remove(&id)
            .map(drop)
            .ok_or_else(unknown)
    }
}

fn unknown() -> Failure {
    Failure::new(FailureKind::FileNotFound, "the sandbox has no such watcher")
}
