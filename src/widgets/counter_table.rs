//! The Counters screen: every counter of the chosen port at both ends, and what the selected one means.

use std::collections::BTreeMap;

use ratatui::{
    layout::Margin,
    style::Style,
    text::{Line, Span},
    widgets::{Paragraph, Widget, Wrap},
};

use super::{
    counters::{is_stale, rate, sparkline},
    parts::{Frame, fit, placeholder, write_lines},
    view::Scene,
};
use crate::{
    counters::{
        catalogue::{self, GROUPS, Kind, Meaning, Severity, WindowsName},
        port::Status,
    },
    text::Text,
    timeline::{event::Whose, host::PortHistory},
    units,
};

fn ports<'a>(scene: &Scene<'a>) -> Vec<(Whose, &'a PortHistory)> {
    scene.ends().iter().filter_map(|whose| Some((*whose, scene.chosen_port(*whose)?))).collect()
}

/// The counters that pass the search and the filter, group by group.
pub fn rows<'a>(scene: &Scene<'a>) -> Vec<(&'a Text, &'static Meaning)> {
    let (search, windows) = (scene.view.search.to_lowercase(), WindowsName::search(&scene.view.search));
    let mut rows = BTreeMap::new();
    for (_, port) in ports(scene) {
        for name in port.reading.counters.keys() {
            let (meaning, has_moved) =
                (port.reading.meaning(name), port.movers.get(name).is_some_and(|mover| mover.rise > 0));
            let holds = |word: &str| {
                [&**name, meaning.group, meaning.text].iter().any(|text| text.to_lowercase().contains(word))
            };
            if (has_moved || !scene.view.shows_only_movers)
                && (search.split_whitespace().all(holds) || windows.iter().any(|windows| windows.is(name)))
            {
                rows.insert((GROUPS.iter().position(|group| *group == meaning.group), name), meaning);
            }
        }
    }
    rows.into_iter().map(|((_, name), meaning)| (name, meaning)).collect()
}

/// The rate, the change since the baseline, and the total.
fn cells(scene: &Scene<'_>, port: &PortHistory, name: &str) -> [String; 3] {
    let (Some(counter), mover) = (port.reading.counters.get(name), port.movers.get(name)) else {
        return Default::default();
    };
    let rate = match counter.status {
        Status::Ok => mover.and_then(|mover| rate(scene, mover)).unwrap_or("·".to_owned()),
        Status::Gauge => "level".to_owned(),
        Status::Pegged => "pegged".to_owned(),
        Status::Stale => "stale".to_owned(),
        Status::Unavailable => "n/a".to_owned(),
    };
    let rise = mover
        .filter(|mover| mover.rise > 0)
        .map_or("·".to_owned(), |mover| format!("+{}", units::count(mover.rise as f64)));
    [rate, rise, units::or_dash(counter.value.map(|value| value as f64), units::count)]
}

pub fn table(scene: &Scene<'_>, frame: Frame<'_>) {
    const FIGURES: usize = 25;
    let (theme, view, ports, rows) = (scene.theme, scene.view, ports(scene), rows(scene));
    let search = if view.is_typing || !view.search.is_empty() {
        format!("/{}{}", view.search, if view.is_typing { "▏" } else { "" })
    } else {
        String::new()
    };
    let flag = |is_set: bool, text: &str| (if is_set { text } else { "" }.to_owned(), theme.warning());
    let since = units::clock(scene.timeline.now - scene.timeline.baseline);
    let figures = [
        (search, theme.accent().bold()),
        flag(view.shows_only_movers, "only what moved"),
        flag(is_stale(scene), "stale"),
    ];
    let (inside, buffer) =
        frame.open("Counters", &figures, &[("shown", rows.len().to_string()), ("change over", since)]);
    if rows.is_empty() {
        let has_some = ports.iter().any(|(_, port)| !port.reading.counters.is_empty());
        return placeholder(
            buffer,
            inside,
            if has_some { "No counter here matches" } else { "No counters yet" },
            theme,
        );
    }
    let spare = usize::from(inside.width).saturating_sub(4 + ports.len() * FIGURES);
    let spark = Some(spare.saturating_sub(46) / ports.len()).filter(|width| *width >= 6).unwrap_or(0);
    let name_width = spare - spark * ports.len();
    let columns = |[rate, rise, total]: [String; 3]| format!("{rate:>11}{rise:>7}{total:>7}");
    let across = |cell: &dyn Fn(&(Whose, &PortHistory)) -> String| {
        " ".repeat(name_width + 3) + &ports.iter().map(cell).collect::<String>()
    };
    let headings = [
        Line::styled(
            across(&|(whose, port)| {
                format!("{:>1$}", format!("{} {}", whose.name(), port.reading.id), spark + FIGURES)
            }),
            theme.strong(),
        ),
        Line::styled(
            across(&|_| " ".repeat(spark) + &columns(["rate", "change", "total"].map(String::from))),
            theme.muted(),
        ),
    ];
    let selected = view.row.min(rows.len() - 1);
    let starts_group = |index: usize| index == 0 || rows[index - 1].1.group != rows[index].1.group;
    let slots: Vec<(bool, usize)> = (0..rows.len())
        .flat_map(|index| starts_group(index).then_some((true, index)).into_iter().chain([(false, index)]))
        .collect();
    let line = |&(is_heading, index): &(bool, usize)| {
        let (name, meaning) = rows[index];
        if is_heading {
            return Line::styled(format!(" {}", meaning.group), theme.accent().bold());
        }
        let has_moved = ports.iter().any(|(_, port)| port.movers.get(name).is_some_and(|mover| mover.rise > 0));
        let (flag, style) = match theme.severity(meaning.severity) {
            _ if !has_moved => (' ', theme.muted()),
            _ if meaning.severity == Severity::Info => (' ', Style::new()),
            marked => marked,
        };
        let label = fit(if name_width >= 40 { name } else { catalogue::short(name) }, name_width);
        let mut spans = vec![Span::styled(
            format!("{}{flag} {label}", if view.pins.contains(name) { '*' } else { ' ' }),
            if index == selected { theme.selected() } else { style },
        )];
        for (_, port) in &ports {
            let history = port.movers.get(name).and_then(|mover| mover.history.as_deref());
            spans.push(Span::styled(
                sparkline(scene, history, spark),
                if flag == ' ' { theme.throughput().line } else { style },
            ));
            spans.push(Span::styled(columns(cells(scene, port, name)), style));
        }
        Line::from(spans)
    };
    let (room, place) = (
        usize::from(inside.height).saturating_sub(2),
        slots.iter().position(|slot| *slot == (false, selected)).unwrap_or(0),
    );
    let skipped = (place + 1 + room / 3).min(slots.len()).saturating_sub(room);
    write_lines(buffer, inside, headings.into_iter().chain(slots.iter().skip(skipped).map(line)));
}

pub fn explanation(scene: &Scene<'_>, frame: Frame<'_>) {
    let (theme, rows) = (scene.theme, rows(scene));
    let selected = rows.get(scene.view.row).or(rows.last());
    let windows = WindowsName::search(&scene.view.search);
    let windows = windows.iter().find(|windows| selected.is_none_or(|(name, _)| windows.is(name)));
    let mut lines: Vec<Line<'_>> =
        windows.map(|windows| Line::styled(windows.describe(), theme.accent())).into_iter().collect();
    let (mut figures, mut footer) = (Vec::new(), Vec::new());
    if let Some((name, meaning)) = selected {
        let kind = match meaning.kind {
            Kind::Wraps => format!("wraps at {} bits", meaning.bits),
            Kind::Saturates => format!("sticks at {} bits", meaning.bits),
            Kind::Gauge => "a level".to_owned(),
        };
        figures.push((meaning.severity.name().to_owned(), theme.severity(meaning.severity).1));
        figures.extend((meaning.group != "other").then(|| (format!("{}, {kind}", meaning.unit), theme.muted())));
        footer.extend(
            ports(scene)
                .iter()
                .filter_map(|(whose, port)| Some((whose.name(), port.reading.counters.get(*name)?.value?.to_string()))),
        );
        lines.push(Line::raw(meaning.text));
        lines.extend(
            (!meaning.next_step.is_empty()).then(|| Line::styled(format!("→ {}", meaning.next_step), theme.good())),
        );
    }
    let (inside, buffer) = frame.open(selected.map_or("Meaning", |(name, _)| name), &figures, &footer);
    Paragraph::new(lines).wrap(Wrap { trim: true }).render(inside.inner(Margin::new(1, 0)), buffer);
}
