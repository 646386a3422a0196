use serde::{Deserialize, Serialize};

/// What a guest was using at one moment, by its own account.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub unix_seconds: i64,
    /// Of all vCPUs together, since the sample before.
    pub cpu_permille: u64,
    pub memory_bytes: u64,
    pub memory_used_bytes: u64,
    pub memory_cached_bytes: u64,
    pub disk_bytes: u64,
    pub disk_used_bytes: u64,
}

impl Usage {
    /// An hour's worth.
    pub const MAX_SAMPLES: usize = 720;
}
