//! Tasks that end together.

use std::sync::{Arc, Mutex, Weak};

use hyper::rt::Executor;
use tokio::task::JoinSet;

use crate::lock;

#[derive(Clone)]
pub struct Scope(Weak<Mutex<JoinSet<()>>>);

/// Dropping it ends its scope's tasks.
pub struct Guard {
    _tasks: Arc<Mutex<JoinSet<()>>>,
}

impl Scope {
    pub fn new() -> (Self, Guard) {
        let _tasks = Arc::default();
        (Self(Arc::downgrade(&_tasks)), Guard { _tasks })
    }

    pub fn spawn(&self, task: impl Future + Send + 'static) {
        let Some(tasks) = self.0.upgrade() else {
            return;
        };
        // Boxed, so that one that has finished holds little until the next spawn collects it.
        let task = Box::pin(task);
        let mut tasks = lock(&tasks);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(async move { drop(task.await) });
    }
}

impl<F: Future + Send + 'static> Executor<F> for Scope {
    fn execute(&self, task: F) {
        self.spawn(task);
    }
}
