//! The threads that serve sandboxes, one for each core.
//!
//! All of a sandbox's tasks stay on one. So a request passes from the guest's connection to the
//! server's without waking another thread, and a flood takes one core at most.

use std::{io, num::NonZero, thread};

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

pub struct Workers {
    runtimes: Vec<Handle>,
    _end: DropGuard,
}

impl Workers {
    pub fn start() -> io::Result<Self> {
        let end = CancellationToken::new();
        let _end = end.clone().drop_guard();
        let start = |_| {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let (handle, end) = (runtime.handle().clone(), end.clone());
            let thread = thread::Builder::new().name("gateway-worker".into());
            thread.spawn(move || runtime.block_on(end.cancelled()))?;
            Ok(handle)
        };
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let runtimes = (0..cores).map(start).collect::<io::Result<_>>()?;
        Ok(Self { runtimes, _end })
    }

    pub fn least_busy(&self) -> Handle {
        let all = self.runtimes.iter();
        let least = all.min_by_key(|runtime| runtime.metrics().num_alive_tasks());
        least.map_or_else(Handle::current, Handle::clone)
    }
}
