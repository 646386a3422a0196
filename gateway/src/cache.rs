//! A value from the server, fetched once for all who wait and never used after it has changed.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use crate::lock;

/// The least time between two fetches, since a guest can cause them.
const INTERVAL: Duration = Duration::from_millis(200);

pub struct Cache<T> {
    changed: watch::Sender<Instant>,
    /// With the time at which it was asked for.
    value: Mutex<Option<(Instant, Arc<T>)>>,
    last_attempt: tokio::sync::Mutex<Option<Attempt>>,
}

#[derive(Clone, Copy)]
struct Attempt {
    started: Instant,
    failed: bool,
}

impl<T> Cache<T> {
    pub fn new() -> Self {
        Self {
            changed: watch::Sender::new(Instant::now()),
            value: Mutex::default(),
            last_attempt: tokio::sync::Mutex::default(),
        }
    }

    pub fn invalidate(&self) {
        self.changed.send_replace(Instant::now());
    }

    pub fn changes(&self) -> watch::Receiver<Instant> {
        self.changed.subscribe()
    }

    /// A value from after the last change.
    pub async fn get<F: Future<Output = Option<T>>>(
        &self,
        fetch: impl FnOnce() -> F,
    ) -> Option<Arc<T>> {
        let changed = *self.changed.borrow();
        self.get_since(changed, fetch).await
    }

    /// A value from after `since`.
    pub async fn get_since<F: Future<Output = Option<T>>>(
        &self,
        since: Instant,
        fetch: impl FnOnce() -> F,
    ) -> Option<Arc<T>> {
        let kept = || {
            let (asked, value) = lock(&self.value).clone()?;
            (asked >= since).then_some(value)
        };
        if let Some(value) = kept() {
            return Some(value);
        }
        let queued = Instant::now();
        let mut last_attempt = self.last_attempt.lock().await;
        if let Some(value) = kept() {
            return Some(value);
        }
        match *last_attempt {
            Some(last) if last.failed && last.started >= queued => return None,
            Some(last) => sleep_until(last.started + INTERVAL).await,
            None => {}
        }
        let (started, failed) = (Instant::now(), false);
        let attempt = last_attempt.insert(Attempt { started, failed });
        let value = Box::pin(fetch()).await.map(Arc::new);
        attempt.failed = value.is_none();
        *lock(&self.value) = Some((started, value.clone()?));
        value
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn many_askers_share_a_fetch_and_a_changed_value_is_not_used() {
        let (cache, fetches) = (Cache::new(), Cell::new(0));
        let fetch = async |works: bool| {
            tokio::task::yield_now().await;
            fetches.set(fetches.get() + 1);
            works.then(|| fetches.get())
        };
        let values = join_all((0..50).map(|_| cache.get(|| fetch(true)))).await;
        assert!(values.iter().all(|value| value.as_deref() == Some(&1)));

        // A failed look for something newer leaves what is known.
        assert_eq!(cache.get_since(Instant::now(), || fetch(false)).await, None);
        assert_eq!(cache.get(|| fetch(true)).await.as_deref(), Some(&1));

        cache.invalidate();
        let values = join_all((0..50).map(|_| cache.get(|| fetch(false)))).await;
        assert!(values.iter().all(Option::is_none));
        assert!(fetches.get() <= 4, "{fetches:?}");
    }
}
