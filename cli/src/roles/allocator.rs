//! Settings for glibc's allocator, above all to keep it from sitting on memory that was freed.

#![allow(unsafe_code)]

use std::{ffi::OsString, time::Duration};

use nix::libc::{M_ARENA_MAX, malloc_trim, mallopt};
use tokio::time::sleep;

const TRIM_INTERVAL: Duration = Duration::from_secs(2);

/// By itself, glibc returns only what lies at the end of a heap.
pub async fn keep_trimming() {
    loop {
        sleep(TRIM_INTERVAL).await;
        // SAFETY: the call takes no pointer, and is valid at any time.
        unsafe { malloc_trim(0) };
    }
}

/// glibc gives nearly every thread an arena, and each keeps the megabyte buffers that a transfer
/// has freed in it. Threads cache small blocks themselves, so sharing arenas costs little.
pub fn limit_arenas() {
    // SAFETY: the call takes no pointer, and is valid at any time.
    unsafe { mallopt(M_ARENA_MAX, 2) };
}

/// A variable for a role whose threads each have many small requests in hand. By default a thread
/// caches seven blocks of a size, and takes an arena's lock for the rest.
pub fn thread_caches() -> (OsString, OsString) {
    (
        "GLIBC_TUNABLES".into(),
        "glibc.malloc.tcache_count=256".into(),
    )
}
