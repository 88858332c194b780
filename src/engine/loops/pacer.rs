//! The software rate limiter. Messages are due at fixed times, so a late one does not lower the rate.

/// Lateness beyond this is written off, or a stall would be followed by a flood.
const MOST_DEBT_NANOS: f64 = 250e6;

pub struct Pacer {
    bursts_per_nano: f64,
    nanos_per_message: f64,
    burst: u64,
    origin: u64,
    spent: u64,
}

impl Pacer {
    pub fn new(messages_per_second: f64, burst: u32, origin: u64) -> Self {
        let bursts_per_nano = messages_per_second / f64::from(burst) / 1e9;
        Self { bursts_per_nano, nanos_per_message: 1e9 / messages_per_second, burst: burst.into(), origin, spent: 0 }
    }

    /// When the next message is due; also when the time of those before it is used up.
    #[inline(always)]
    pub fn due(&self) -> u64 {
        self.origin.saturating_add((self.spent as f64 * self.nanos_per_message) as u64)
    }

    /// How many messages may leave now.
    #[inline(always)]
    pub fn allowance(&mut self, now: u64) -> u64 {
        let debt = now.saturating_sub(self.due()) as f64 - self.burst as f64 * self.nanos_per_message;
        if debt > MOST_DEBT_NANOS {
            self.origin += (debt - MOST_DEBT_NANOS) as u64;
        }
        let bursts = (now.saturating_sub(self.origin) as f64 * self.bursts_per_nano) as u64 + 1;
        bursts.saturating_mul(self.burst).saturating_sub(self.spent)
    }

    #[inline(always)]
    pub fn spend(&mut self, messages: u64) {
        self.spent += messages;
    }
}
