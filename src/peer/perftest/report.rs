//! perftest's bandwidth report: five fields of eight bytes, and four more for the two ports.

use super::Manner;
use crate::{
    engine::{
        meter::{Outcome, Tally},
        rules::SIZES,
    },
    timeline::measurement::{Figures, Stream},
    units::bandwidth_unit,
};

pub type Report = Vec<[u8; 8]>;

/// A side that sent nothing reports zeros.
pub fn encode(sent: Option<&Stream>, manner: &Manner) -> Report {
    let total = sent.map_or(Figures::default(), |stream| stream.total);
    let unit = bandwidth_unit(total.size, manner.reports_gbits);
    let rates = |figures: Figures| {
        let per_second = figures.per_second().unwrap_or(0.0);
        [per_second * unit, per_second / 1e6].map(f64::to_be_bytes)
    };
    let peak = sent.and_then(|stream| stream.peak).unwrap_or(0.0) * unit;
    let mut report = vec![u64::from(total.size).to_be_bytes(), total.messages.to_be_bytes(), peak.to_be_bytes()];
    report.extend(rates(total));
    for port in (0..2).filter(|_| manner.reports_per_port) {
        report.extend(rates(
            sent.and_then(|stream| stream.engines.get(port)).map(|(figures, _)| *figures).unwrap_or_default(),
        ));
    }
    report
}

/// The size of the peer's messages and what it sent, by port. Its bandwidth is in an unknown unit, but its message rate
/// is not.
pub fn decode(report: &[[u8; 8]]) -> Option<(u32, Vec<Outcome>)> {
    let ([size, messages, figures @ ..], ports) = report.split_first_chunk::<5>()?;
    let size = u32::try_from(u64::from_be_bytes(*size)).ok().filter(|size| SIZES.contains(size))?;
    let (messages, [peak, average, millions]) = (u64::from_be_bytes(*messages), figures.map(f64::from_be_bytes));
    let agrees = |in_gbits: bool| (millions * 1e6 * bandwidth_unit(size, in_gbits) / average - 1.0).abs() < 0.01;
    if messages > 0 && !(millions > 0.0 && (agrees(true) || agrees(false))) {
        return None;
    }
    let nanos = (messages as f64 * 1e3 / millions).round() as u64;
    let peak = Some(peak / average * millions * 1e6).filter(|peak| peak.is_finite() && *peak > 0.0);
    let first_port = ports.get(1).map(|rate| (messages as f64 * f64::from_be_bytes(*rate) / millions) as u64);
    let shares = first_port.map_or(vec![messages], |first| vec![first.min(messages), messages.saturating_sub(first)]);
    let outcome = |whole: u64| {
        let peak = peak.map(|peak| peak * whole as f64 / messages.max(1) as f64);
        Outcome { sent: Tally { lanes: vec![whole], nanos, whole, peak }, ..Outcome::default() }
    };
    Some((size, shares.into_iter().map(outcome).collect()))
}
