//! What the host says of itself while traffic runs: port counters and CPU use. Nothing here knows of the engine.

pub mod cpu;
pub mod meaning;
pub mod port;
pub mod sampler;
pub mod sysfs;
