//! The counters that have moved, at both ends.

use std::collections::BTreeMap;

use ratatui::text::{Line, Span};

use super::{
    parts::{Frame, LEVELS, fit, placeholder, write_lines},
    view::Scene,
};
use crate::{
    timeline::host::{HostHistory, Mover},
    units,
};

const VALUE: usize = 10;
/// A port that has not answered for this many seconds is marked.
const STALE_AFTER: f64 = 2.5;

fn sparkline(scene: &Scene<'_>, mover: &Mover, width: usize) -> String {
    let columns = mover.rate.columns(scene.window(), width);
    let top = columns.iter().flatten().map(|spread| spread.max).fold(f32::MIN_POSITIVE, f32::max);
    let level = |max: f32| if max > 0.0 { LEVELS[((max / top * 6.0).ceil() as usize).clamp(1, 6)] } else { "_" };
    columns.iter().map(|column| column.map_or(" ", |spread| level(spread.max))).collect()
}

fn value(scene: &Scene<'_>, mover: &Mover) -> String {
    match (scene.read(&mover.rate).map(|spread| f64::from(spread.mean)), mover.meaning.unit.bits()) {
        (Some(rate), Some(bits)) => units::bit_rate(rate * bits),
        (Some(rate), None) if !mover.meaning.is_trouble || scene.view.cursor.is_some() => {
            format!("{}/s", units::count(rate))
        }
        _ if scene.view.cursor.is_some() => "-".to_owned(),
        _ => format!("+{}", units::count(mover.rise as f64)),
    }
}

pub fn draw(scene: &Scene<'_>, frame: Frame<'_>) {
    let (theme, timeline) = (scene.theme, scene.timeline);
    // A test within one port would show the same counters twice.
    let is_one_port = timeline
        .current
        .as_ref()
        .is_some_and(|current| current.segment.is_local && timeline.peer.ports.keys().eq(timeline.here.ports.keys()));
    let sides: Vec<(&str, &HostHistory)> = [("here", &timeline.here), ("peer", &timeline.peer)]
        .into_iter()
        .take(if is_one_port || timeline.peer.ports.is_empty() { 1 } else { 2 })
        .collect();
    // Trouble comes first, then bytes.
    let mut rows: BTreeMap<(bool, bool, String), [Option<&Mover>; 2]> = BTreeMap::new();
    for (side, (_, host)) in sides.iter().enumerate() {
        for ((port, name), mover) in &host.movers {
            let file = name.rsplit('/').next().unwrap_or(name);
            let label = if host.ports.len() > 1 { format!("{port} {file}") } else { file.to_owned() };
            rows.entry((!mover.meaning.is_trouble, mover.meaning.unit.bits().is_none(), label)).or_default()[side] =
                Some(mover);
        }
    }
    let is_stale = timeline.is_active()
        && sides.iter().flat_map(|(_, host)| host.ports.values()).any(|(at, _)| timeline.now - at > STALE_AFTER);
    let (inside, buffer) =
        frame.open("Counters that moved", is_stale.then(|| ("stale".to_owned(), theme.warning())).as_slice(), &[]);
    if rows.is_empty() {
        let has_counters = timeline.here.ports.values().any(|(_, reading)| !reading.counters.is_empty());
        let is_known = !timeline.here.ports.is_empty();
        return placeholder(
            buffer,
            inside,
            if is_known && !has_counters { "This device has no counters in sysfs" } else { "None yet" },
            theme,
        );
    }
    let spare = usize::from(inside.width).saturating_sub(3 + sides.len() * (VALUE + 1));
    let name_width = rows.keys().map(|(.., label)| label.chars().count() + 1).max().unwrap_or(0).min(spare);
    let spark_width = Some((spare - name_width) / sides.len()).filter(|width| *width >= 4).unwrap_or(0);
    let name_width = spare - spark_width * sides.len();
    let heading = |(side, host): &(&str, &HostHistory)| {
        let ports: Vec<String> = host.ports.keys().map(ToString::to_string).collect();
        let (long, width) = (format!("{side} {}", ports.join(",")), spark_width + VALUE);
        format!("{:>width$} ", if long.chars().count() <= width { &long } else { *side })
    };
    let headings =
        Line::styled(" ".repeat(name_width + 3) + &sides.iter().map(heading).collect::<String>(), theme.muted());
    let line = |((is_ordinary, _, label), movers): (&(bool, bool, String), &[Option<&Mover>; 2])| {
        let (flag, text, ink) = if *is_ordinary {
            (' ', Default::default(), theme.throughput().line)
        } else {
            ('!', theme.alarm(), theme.alarm())
        };
        let mut spans = vec![Span::styled(format!(" {flag} {}", fit(label, name_width)), text)];
        for mover in &movers[..sides.len()] {
            spans.push(Span::styled(
                mover.map_or(" ".repeat(spark_width), |mover| sparkline(scene, mover, spark_width)),
                ink,
            ));
            spans.push(Span::styled(
                format!("{:>VALUE$} ", mover.map_or("·".to_owned(), |mover| value(scene, mover))),
                text,
            ));
        }
        Line::from(spans)
    };
    let skipped = if scene.clients.is_some() {
        0
    } else {
        scene.view.row.min((rows.len() + 1).saturating_sub(inside.height.into()))
    };
    write_lines(buffer, inside, [headings].into_iter().chain(rows.iter().skip(skipped).map(line)));
}
