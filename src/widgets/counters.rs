//! The Live screen's counters: those that were pinned, and those that have moved, at both ends.

use std::collections::BTreeMap;

use ratatui::text::{Line, Span};

use super::{
    parts::{Frame, LEVELS, fit, placeholder, write_lines},
    view::Scene,
};
use crate::{
    counters::catalogue::{self, Severity},
    timeline::{
        event::Whose,
        host::{Mover, PortHistory},
        series::Sketch,
    },
    units,
};

const VALUE: usize = 10;
/// An end that has not been heard from for this many seconds is marked.
const STALE_AFTER: f64 = 2.5;

pub fn sparkline(scene: &Scene<'_>, series: Option<&Sketch>, width: usize) -> String {
    let Some(columns) = series.map(|series| series.columns(scene.window(), width)) else { return " ".repeat(width) };
    let top = columns.iter().flatten().map(|spread| spread.max).fold(f32::MIN_POSITIVE, f32::max);
    let level = |max: f32| if max > 0.0 { LEVELS[((max / top * 6.0).ceil() as usize).clamp(1, 6)] } else { "_" };
    columns.iter().map(|column| column.map_or(" ", |spread| level(spread.max))).collect()
}

/// Under the cursor, or else as last read.
pub fn rate(scene: &Scene<'_>, mover: &Mover) -> Option<String> {
    let past = || Some(f64::from(scene.read(mover.history.as_deref()?)?.mean));
    let rate = if scene.view.cursor.is_some() { past()? } else { mover.per_second? };
    Some(
        mover
            .meaning
            .step_bits()
            .map_or_else(|| format!("{}/s", units::count(rate)), |bits| units::bit_rate(rate * bits)),
    )
}

fn value(scene: &Scene<'_>, mover: &Mover) -> String {
    match rate(scene, mover) {
        Some(rate) if mover.meaning.severity == Severity::Info || scene.view.cursor.is_some() => rate,
        _ if scene.view.cursor.is_some() => "-".to_owned(),
        _ => format!("+{}", units::count(mover.rise as f64)),
    }
}

pub fn is_stale(scene: &Scene<'_>) -> bool {
    let timeline = scene.timeline;
    let is_silent = |whose: &Whose| {
        !scene.is_watch() && timeline.host(*whose).heard_at.is_some_and(|at| timeline.now - at > STALE_AFTER)
    };
    let is_stuck = |whose: &Whose| scene.chosen_port(*whose).is_some_and(|port| port.reading.is_stale());
    timeline.is_active() && scene.ends().iter().any(|whose| is_silent(whose) || is_stuck(whose))
}

/// Pins first, then the gravest, then bytes, and the port's own counters before its interface's.
type Place = (bool, std::cmp::Reverse<Severity>, bool, bool, String);

pub fn draw(scene: &Scene<'_>, frame: Frame<'_>) {
    let (theme, pins) = (scene.theme, &scene.view.pins);
    let ports: Vec<(Whose, &PortHistory)> =
        scene.ends().iter().filter_map(|whose| Some((*whose, scene.chosen_port(*whose)?))).collect();
    let mut rows: BTreeMap<Place, [Option<&Mover>; 2]> = BTreeMap::new();
    for (side, (_, port)) in ports.iter().enumerate() {
        let moved = port.movers.iter().filter(|(_, mover)| mover.rise > 0).map(|(name, _)| name);
        for name in moved.chain(pins.iter().filter(|name| port.reading.counters.contains_key(*name))) {
            let (meaning, is_interface) =
                (port.reading.meaning(name), port.reading.id.port.is_some() && name.starts_with("statistics/"));
            let label = if is_interface {
                format!("{} (interface)", catalogue::short(name))
            } else {
                catalogue::short(name).to_owned()
            };
            let place = (
                !pins.contains(name),
                std::cmp::Reverse(meaning.severity),
                is_interface,
                meaning.step_bits().is_none(),
                label,
            );
            rows.entry(place).or_default()[side] = port.movers.get(name);
        }
    }
    let (inside, buffer) = frame.open(
        "Counters that moved",
        is_stale(scene).then(|| ("stale".to_owned(), theme.warning())).as_slice(),
        &[],
    );
    if rows.is_empty() {
        let has_none = ports.first().is_some_and(|(_, port)| port.reading.counters.is_empty());
        return placeholder(
            buffer,
            inside,
            if has_none { "This device has no counters in sysfs" } else { "None yet" },
            theme,
        );
    }
    let spare = usize::from(inside.width).saturating_sub(3 + ports.len() * (VALUE + 1));
    let name_width = rows
        .keys()
        .take(inside.height.into())
        .map(|(.., label)| label.chars().count() + 1)
        .max()
        .unwrap_or(0)
        .min(spare);
    let spark_width = Some((spare - name_width) / ports.len()).filter(|width| *width >= 4).unwrap_or(0);
    let name_width = spare - spark_width * ports.len();
    let heading = |(whose, port): &(Whose, &PortHistory)| {
        let (long, width) = (format!("{} {}", whose.name(), port.reading.id), spark_width + VALUE);
        format!("{:>width$} ", if long.chars().count() <= width { &long } else { whose.name() })
    };
    let headings =
        Line::styled(" ".repeat(name_width + 3) + &ports.iter().map(heading).collect::<String>(), theme.muted());
    let line = |((is_loose, severity, .., label), movers): (&Place, &[Option<&Mover>; 2])| {
        let (flag, text, ink) = match theme.severity(severity.0) {
            _ if severity.0 == Severity::Info => (' ', Default::default(), theme.throughput().line),
            (flag, style) => (flag, style, style),
        };
        let mut spans =
            vec![Span::styled(format!(" {} {}", if *is_loose { flag } else { '*' }, fit(label, name_width)), text)];
        for mover in &movers[..ports.len()] {
            spans.push(Span::styled(
                sparkline(scene, mover.and_then(|mover| mover.history.as_deref()), spark_width),
                ink,
            ));
            spans.push(Span::styled(
                format!("{:>VALUE$} ", mover.map_or("·".to_owned(), |mover| value(scene, mover))),
                text,
            ));
        }
        Line::from(spans)
    };
    write_lines(buffer, inside, [headings].into_iter().chain(rows.iter().map(line)));
}
