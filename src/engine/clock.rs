//! Time for the timed loops.

use std::time::Duration;

pub trait Clock {
    /// Nanoseconds since an arbitrary moment.
    fn now(&self) -> u64;

    /// Gives the core away for at most this long.
    fn sleep(&self, nanos: u64);
}

/// The processor's own counter, scaled with one multiplication.
pub struct CycleClock {
    source: quanta::Clock,
    origin: u64,
    /// Nanoseconds per tick, with 32 binary places.
    scale: u64,
}

impl CycleClock {
    pub fn new() -> Self {
        let source = quanta::Clock::new();
        Self { origin: source.raw(), scale: source.delta_as_nanos(0, 1 << 32), source }
    }
}

pub fn ticks_per_nano() -> f64 {
    (1u64 << 32) as f64 / CycleClock::new().scale as f64
}

/// An Arm processor may read its counter ahead of the poll before it, which would shorten a latency.
#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
#[inline(always)]
fn finish_earlier_instructions() {
    // SAFETY: the barrier changes no register and no memory.
    unsafe { std::arch::asm!("isb", options(nostack, preserves_flags)) }
}

impl Clock for CycleClock {
    #[inline(always)]
    fn now(&self) -> u64 {
        #[cfg(target_arch = "aarch64")]
        finish_earlier_instructions();
        let ticks = self.source.raw().saturating_sub(self.origin);
        ((u128::from(ticks) * u128::from(self.scale)) >> 32) as u64
    }

    fn sleep(&self, nanos: u64) {
        std::thread::park_timeout(Duration::from_nanos(nanos));
    }
}
