//! Work that costs little more for many callers than for one.
//!
//! A caller who finds none under way starts it at once. Those who come meanwhile share the next
//! batch, so nobody gets an answer that was read before they asked.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::Hash,
    mem,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::future::join_all;
use tokio::{spawn, sync::oneshot, time::timeout};

use crate::{Error, Result, app::locked};

/// After this the next batch starts anyway, so that a connection that hangs holds up only its own.
const PATIENCE: Duration = Duration::from_millis(100);

type Waiting<T, R> = Vec<(T, oneshot::Sender<Result<R>>)>;

/// Callers with the same key `K` each bring a `T`, and all get the same `R`.
#[derive(Debug)]
pub struct Batches<K, T, R>(Arc<Mutex<HashMap<K, Waiting<T, R>>>>);

impl<K, T, R> Default for Batches<K, T, R> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K, T, R> Batches<K, T, R>
where
    K: Copy + Eq + Hash + Send + 'static,
    T: Send + 'static,
    R: Clone + Send + 'static,
{
    /// `work` must be the same for every caller with this key, since only one's is used.
    pub async fn join<F>(
        &self,
        key: K,
        item: T,
        work: impl Fn(Vec<T>) -> F + Send + 'static,
    ) -> Result<R>
    where
        F: Future<Output = Result<R>> + Send + 'static,
    {
        let (sender, answer) = oneshot::channel();
        match locked(&self.0).entry(key) {
            Entry::Occupied(mut waiting) => waiting.get_mut().push((item, sender)),
            Entry::Vacant(none) => {
                none.insert(vec![(item, sender)]);
                let batches = Self(self.0.clone());
                spawn(async move {
                    while let Some(batch) = batches.next(key) {
                        let (items, callers) = batch.into_iter().unzip();
                        let _ = timeout(PATIENCE, spawn(answer_all(work(items), callers))).await;
                    }
                });
            }
        }
        answer.await.map_err(Error::internal)?
    }

    fn next(&self, key: K) -> Option<Waiting<T, R>> {
        let mut all = locked(&self.0);
        let batch = mem::take(all.get_mut(&key)?);
        if batch.is_empty() {
            all.remove(&key);
            return None;
        }
        Some(batch)
    }
}

/// The work is dropped once nobody waits for it.
async fn answer_all<R: Clone>(
    work: impl Future<Output = Result<R>>,
    mut callers: Vec<oneshot::Sender<Result<R>>>,
) {
    let result = tokio::select! {
        result = work => result,
        _ = join_all(callers.iter_mut().map(oneshot::Sender::closed)) => return,
    };
    for caller in callers {
        let _ = caller.send(result.clone());
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::task::yield_now;

    use super::*;

    #[tokio::test]
    async fn those_who_come_late_share_the_next_batch_even_if_the_first_hangs() {
        let batches = &Batches::<char, u8, Vec<u8>>::default();
        let work = |items: Vec<u8>| async move {
            if items.contains(&0) {
                pending::<()>().await;
            }
            Ok(items)
        };
        let late = async {
            while !locked(&batches.0).get(&'a').is_some_and(Vec::is_empty) {
                yield_now().await;
            }
            let callers = [('a', 1), ('b', 2), ('a', 3)];
            join_all(callers.map(|(key, item)| batches.join(key, item, work))).await
        };
        let answers = tokio::select! {
            _ = batches.join('a', 0, work) => panic!("the first batch ended"),
            answers = late => answers.into_iter().map(Result::unwrap),
        };
        assert!(answers.eq([vec![1, 3], vec![2], vec![1, 3]]));
    }
}
