//! A chart over a recording's time, as inline SVG. It holds no text from outside the program.

use super::digest::Digest;
use crate::{scale::Scale, timeline::series::Spread, units};

pub const COLUMNS: usize = 700;
const WIDTH: f64 = 1000.0;
const LEFT: f64 = 78.0;
const TOP: f64 = 10.0;
const AXIS: f64 = 22.0;
const TIME_TICKS: u32 = 6;

/// Its class in the style sheet, and its columns.
pub type Trace = (&'static str, Vec<Option<Spread>>);

/// The least and the most of the traces, if they have any data.
pub fn range(traces: &[Trace]) -> Option<(f64, f64)> {
    let spreads = || traces.iter().flat_map(|(_, columns)| columns).flatten();
    Some((
        spreads().map(|spread| spread.min).reduce(f32::min)?.into(),
        spreads().map(|spread| spread.max).reduce(f32::max)?.into(),
    ))
}

/// Each trace is its mean, in a band from its least to its most. Outages are shaded.
pub fn chart(digest: &Digest, traces: &[Trace], scale: &Scale, height: f64) -> String {
    let (span, plot_height) = (&digest.span, height - TOP - AXIS);
    let x = |share: f64| LEFT + share.clamp(0.0, 1.0) * (WIDTH - LEFT - 4.0);
    let (x_at, y) = (
        |at: f64| x((at - span.start) / (span.end - span.start)),
        |value: f64| TOP + (1.0 - scale.share(value)) * plot_height,
    );
    let mut svg = format!("<svg viewBox=\"0 0 {WIDTH} {height}\" role=\"img\">");
    for (value, label) in &scale.ticks {
        svg += &format!(
            "<path class=\"grid\" d=\"M{LEFT} {0:.1}H{WIDTH}\"/><text class=\"y\" x=\"{1}\" y=\"{0:.1}\">{label}</text>",
            y(*value),
            LEFT - 8.0
        );
    }
    for tick in 0..=TIME_TICKS {
        let (share, seconds) = (f64::from(tick) / f64::from(TIME_TICKS), span.end - span.start);
        let moment = digest.timeline.wall(span.start + share * seconds).map(units::moment).unwrap_or_default();
        let label = moment.get(if seconds > 86_400.0 { 5..16 } else { 11..19 }).unwrap_or("");
        let anchor = if tick == TIME_TICKS { "end" } else { "middle" };
        svg += &format!("<text text-anchor=\"{anchor}\" x=\"{:.1}\" y=\"{}\">{label}</text>", x(share), height - 4.0);
    }
    for outage in &digest.timeline.outages {
        let (from, to) = (
            x_at(outage.began.as_secs_f64()),
            outage.length.map_or(x(1.0), |length| x_at(outage.began.saturating_add(length).as_secs_f64())),
        );
        svg += &format!(
            "<rect class=\"outage\" x=\"{from:.1}\" y=\"{TOP}\" width=\"{:.1}\" height=\"{plot_height}\"/>",
            (to - from).max(1.5)
        );
    }
    for (class, columns) in traces {
        let points: Vec<Option<(f64, Spread)>> = columns
            .iter()
            .enumerate()
            .map(|(column, spread)| Some((x((column as f64 + 0.5) / columns.len() as f64), (*spread)?)))
            .collect();
        for stretch in points.split(Option::is_none).filter(|stretch| !stretch.is_empty()) {
            let along = |of: fn(&Spread) -> f32| -> Vec<String> {
                stretch.iter().flatten().map(|(x, spread)| format!("{x:.1},{:.1}", y(of(spread).into()))).collect()
            };
            let band: Vec<String> =
                along(|spread| spread.max).into_iter().chain(along(|spread| spread.min).into_iter().rev()).collect();
            svg += &format!(
                "<polygon class=\"{class}\" points=\"{}\"/><polyline class=\"{class}\" points=\"{}\"/>",
                band.join(" "),
                along(|spread| spread.mean).join(" ")
            );
        }
    }
    svg + "</svg>"
}
