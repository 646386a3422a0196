//! What one sandbox may use of the gateway, so that its flood leaves room for the others.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use nix::sys::resource::{Resource, getrlimit};
use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore, oneshot},
    time::{Instant, sleep_until},
};

/// A connection from the guest, one to a server, and a request in progress each take a slot.
pub const SLOTS: usize = 1024;
/// A sandbox has this many even when others have used up the gateway's open files.
const RESERVED_SLOTS: usize = 64;
const BUFFERED_BYTES: usize = 32 * 1024 * 1024;
const CALLS: usize = 64;
const DIALS: usize = 32;
const LOOKUP_TIME: Duration = Duration::from_secs(6);

pub struct Limits {
    slots: Arc<Semaphore>,
    shared_slots: Arc<Semaphore>,
    buffered_bytes: Arc<Semaphore>,
    dials: Arc<Semaphore>,
    /// Requests to connectors that the server is deciding.
    pub calls: Semaphore,
    /// Reads of connectors. Those beyond it are a burst, and pass under permits.
    pub single_reads: Pace,
    pub connections: Pace,
    pub requests: Pace,
    pub queries: Pace,
    pub certificates: Pace,
    pub remembered_names: Pace,
}

pub struct Slot {
    _own: OwnedSemaphorePermit,
    _shared: Option<OwnedSemaphorePermit>,
}

impl Limits {
    pub fn new(shared_slots: Arc<Semaphore>) -> Self {
        Self {
            slots: Semaphore::new(SLOTS).into(),
            shared_slots,
            buffered_bytes: Semaphore::new(BUFFERED_BYTES).into(),
            dials: Semaphore::new(DIALS).into(),
            calls: Semaphore::new(CALLS),
            single_reads: Pace::new(5, 300),
            connections: Pace::new(200, 2000),
            requests: Pace::new(50_000, 2000),
            queries: Pace::new(200, 1000),
            certificates: Pace::new(20, 100),
            remembered_names: Pace::new(1, 100),
        }
    }

    pub fn slot(&self) -> Option<Slot> {
        let _own = self.slots.clone().try_acquire_owned().ok()?;
        let _shared = match SLOTS - self.slots.available_permits() {
            ..=RESERVED_SLOTS => None,
            _ => Some(self.shared_slots.clone().try_acquire_owned().ok()?),
        };
        Some(Slot { _own, _shared })
    }

    /// The host's resolver takes one of the gateway's threads for each lookup, and cannot be
    /// interrupted. So a dial that the guest abandons keeps its place for a while.
    pub async fn dial<T>(&self, dial: impl Future<Output = T>) -> T {
        let place = self.dials.clone().acquire_owned().await;
        let (finish, finished) = oneshot::channel();
        let deadline = Instant::now() + LOOKUP_TIME;
        tokio::spawn(async move {
            if finished.await.is_err() {
                sleep_until(deadline).await;
            }
            drop(place);
        });
        let dialled = dial.await;
        let _ = finish.send(());
        dialled
    }

    pub fn room(&self) -> Room {
        Room {
            all: self.buffered_bytes.clone(),
            bytes: 0,
        }
    }
}

/// A share of the memory in which a sandbox's messages are kept whole.
pub struct Room {
    all: Arc<Semaphore>,
    bytes: usize,
}

impl Room {
    /// Whether there was enough.
    pub fn resize(&mut self, bytes: usize) -> bool {
        let more = u32::try_from(bytes.saturating_sub(self.bytes)).unwrap_or(u32::MAX);
        let Ok(permits) = self.all.try_acquire_many(more) else {
            return false;
        };
        permits.forget();
        self.all.add_permits(self.bytes.saturating_sub(bytes));
        self.bytes = bytes;
        true
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.all.add_permits(self.bytes);
    }
}

pub struct Pace {
    limiter: DefaultDirectRateLimiter,
    queue: Mutex<()>,
}

impl Pace {
    fn new(per_second: u32, burst: u32) -> Self {
        let positive = |number| NonZeroU32::new(number).unwrap_or(NonZeroU32::MIN);
        let quota = Quota::per_second(positive(per_second)).allow_burst(positive(burst));
        Self {
            limiter: RateLimiter::direct(quota),
            queue: Mutex::default(),
        }
    }

    pub fn try_turn(&self) -> bool {
        self.limiter.check().is_ok()
    }

    pub async fn turn(&self) {
        if self.try_turn() {
            return;
        }
        // Only the first in the queue keeps waking.
        let _first = self.queue.lock().await;
        self.limiter.until_ready().await;
    }
}

pub fn open_files() -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
    usize::try_from(limit).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use std::{future::pending, iter::from_fn};

    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_sandbox_keeps_its_reserve_when_others_have_taken_the_rest() {
        let shared = Arc::new(Semaphore::new(SLOTS));
        let [a, b, c] = [(); 3].map(|()| Limits::new(shared.clone()));
        let take = |limits: &Limits| from_fn(|| limits.slot()).collect::<Vec<_>>();
        let taken = [take(&a), take(&b), take(&c)];
        let expected = [SLOTS, 2 * RESERVED_SLOTS, RESERVED_SLOTS];
        assert_eq!(taken.each_ref().map(Vec::len), expected);
        drop(taken);
        assert_eq!(take(&c).len(), SLOTS);
    }

    #[tokio::test]
    async fn only_an_abandoned_dial_keeps_its_place() {
        let limits = Limits::new(Semaphore::new(0).into());
        limits.dial(async {}).await;
        assert_eq!(limits.dial(pending::<()>()).now_or_never(), None);
        tokio::task::yield_now().await;
        assert_eq!(limits.dials.available_permits(), DIALS - 1);
    }

    #[test]
    fn room_is_shared_and_given_back() {
        let limits = Limits::new(Semaphore::new(0).into());
        let (mut first, mut second) = (limits.room(), limits.room());
        assert!(first.resize(BUFFERED_BYTES) && !second.resize(1));
        assert!(first.resize(1) && second.resize(BUFFERED_BYTES - 1));
        drop(first);
        assert!(second.resize(BUFFERED_BYTES) && !second.resize(usize::MAX));
    }
}
