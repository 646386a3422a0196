//! Servers that run in a sandbox, as reached from outside.

mod exposure;

pub use self::exposure::Exposure;
