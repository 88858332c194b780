//! The charts over time. They share one window, one cursor and the markers of changes.

use ratatui::{buffer::Buffer, layout::Rect, style::Style};

use super::{
    parts::{Frame, percent, placeholder, write},
    plot::{GUTTER, Plot, data_area},
    theme::Ink,
    view::Scene,
};
use crate::scale::Scale;
use crate::{
    counters::catalogue::Severity,
    engine::offloads::Limiter,
    timeline::{
        Episode, Notice, Status,
        event::{NoticeKind, Whose},
        series::{Series, Sketch, Spread},
    },
    units,
};

pub fn time_plot(scene: &Scene<'_>, inside: Rect, y: Scale, buffer: &mut Buffer) -> Option<Plot> {
    let x = Scale::time(scene.window(), scene.timeline.now, usize::from(inside.width / 14).max(2));
    Plot::new(inside, GUTTER, x, y, scene.theme, buffer)
}

/// Changes of plan and of state, findings, failures and the cursor.
pub fn mark(scene: &Scene<'_>, plot: &Plot, buffer: &mut Buffer) {
    let (window, theme) = (scene.window(), scene.theme);
    // A watch draws one port of many.
    let port = scene.chosen_port(Whose::Here).filter(|_| scene.is_watch()).map(|port| &port.reading.id);
    let is_about_it = |notice: &Notice| port.is_none_or(|port| notice.message.contains(&format!(" {port} ")));
    for notice in scene.timeline.notices.iter().filter(|notice| window.contains(&notice.at) && is_about_it(notice)) {
        let (label, style) = match notice.kind {
            Some(NoticeKind::PlanChanged | NoticeKind::Paused | NoticeKind::Resumed) => {
                (&*notice.message, theme.warning())
            }
            Some(NoticeKind::PortChanged) => (notice.message.rsplit(' ').next().unwrap_or(""), theme.accent()),
            Some(NoticeKind::DeviceEvent) => ("event", theme.accent()),
            None => ("failed", theme.alarm()),
            Some(_) => continue,
        };
        plot.rule(notice.at, "┊", style, buffer);
        write(buffer, plot.area, plot.column(notice.at), plot.area.y, &format!("▾{label} "), style);
    }
    for outage in &scene.timeline.outages {
        let (began, ended) = (
            outage.began.as_secs_f64(),
            outage.length.map_or(f64::MAX, |length| outage.began.saturating_add(length).as_secs_f64()),
        );
        if began < window.end && ended > window.start {
            let columns =
                usize::from(plot.column(ended.min(scene.timeline.now)).saturating_sub(plot.column(began))) + 1;
            write(buffer, plot.area, plot.column(began), plot.area.bottom() - 1, &"▄".repeat(columns), theme.alarm());
        }
    }
    for Episode { finding, began, .. } in &scene.timeline.episodes {
        if finding.severity >= Severity::Warn
            && window.contains(began)
            && port.is_none_or(|port| finding.subject.port.as_ref() == Some(port))
        {
            let (glyph, style) = theme.severity(finding.severity);
            plot.rule(*began, "┊", style, buffer);
            write(buffer, plot.area, plot.column(*began), plot.area.y + 1, &format!("{glyph} {} ", finding.id), style);
        }
    }
    if let Some(cursor) = scene.view.cursor {
        for row in plot.area.rows() {
            write(buffer, plot.area, plot.column(cursor), row.y, "│", theme.strong());
        }
    }
}

pub fn nothing_yet(scene: &Scene<'_>) -> &'static str {
    match scene.timeline.status {
        Status::Idle if scene.clients.is_some() => "Waiting for a client",
        Status::Idle => "Press s to set up a test",
        Status::Connecting(..) => "Connecting…",
        _ => "No samples here",
    }
}

/// Each column covers everything from its lowest to its highest sample, so that a short dip stays visible.
fn trace(plot: &mut Plot, columns: &[Option<Spread>], ink: Ink) {
    let known = || columns.iter().enumerate().filter_map(|(x, spread)| Some((x, (*spread)?)));
    if let Some(fill) = ink.fill {
        known().for_each(|(x, spread)| plot.stroke(x, 0, plot.dot_y(spread.min.into()), fill));
    }
    for (x, spread) in known() {
        let before = x.checked_sub(1).and_then(|before| columns[before]).unwrap_or(spread);
        let (low, high) = (spread.min.min(before.max), spread.max.max(before.min));
        plot.stroke(x, plot.dot_y(low.into()), plot.dot_y(high.into()), ink.line);
    }
}

/// `scale` gets the least and the most that is in view, and how many steps fit.
pub fn chart<const BUCKETS: usize>(
    scene: &Scene<'_>,
    (inside, buffer): (Rect, &mut Buffer),
    lines: &[(&Series<Spread, BUCKETS>, Ink)],
    ceiling: Option<&Sketch>,
    scale: impl Fn(f64, f64, usize) -> Scale,
) {
    let dots = usize::from(data_area(inside, GUTTER).width) * 2;
    let columns: Vec<Vec<Option<Spread>>> =
        lines.iter().map(|(series, _)| series.columns(scene.window(), dots)).collect();
    let spreads = || columns.iter().flatten().flatten();
    let Some((least, most)) =
        spreads().map(|spread| spread.min).reduce(f32::min).zip(spreads().map(|spread| spread.max).reduce(f32::max))
    else {
        return placeholder(buffer, inside, nothing_yet(scene), scene.theme);
    };
    // A ceiling far above would flatten the curve; the title still gives the share.
    let mut ceiling = ceiling.map(|ceiling| ceiling.columns(scene.window(), dots)).unwrap_or_default();
    ceiling.iter_mut().for_each(|column| *column = column.filter(|spread| spread.max <= most * 4.0));
    let most = ceiling.iter().flatten().map(|spread| spread.max).fold(most, f32::max);
    let Some(mut plot) =
        time_plot(scene, inside, scale(least.into(), most.into(), usize::from(inside.height / 2)), buffer)
    else {
        return;
    };
    for (x, spread) in
        ceiling.iter().enumerate().filter_map(|(x, spread)| spread.filter(|_| x % 4 < 2).map(|spread| (x, spread)))
    {
        plot.stroke(x, plot.dot_y(spread.max.into()), plot.dot_y(spread.max.into()), scene.theme.muted());
    }
    for (columns, (_, ink)) in columns.iter().zip(lines) {
        trace(&mut plot, columns, *ink);
        plot.paint(scene.theme, buffer);
    }
    mark(scene, &plot, buffer);
}

/// The figure for a title: under the cursor, with its range where that is wide, or else `present`.
fn figure(scene: &Scene<'_>, series: &Series, present: Option<f64>, show: fn(f64) -> String) -> String {
    match scene.view.cursor.map(|_| scene.read(series)) {
        None => present.map(show).unwrap_or_default(),
        Some(None) => "no data".to_owned(),
        Some(Some(Spread { min, max, .. })) if min < max * 0.9 => {
            format!("{} to {}", show(min.into()), show(max.into()))
        }
        Some(Some(spread)) => show(spread.mean.into()),
    }
}

/// Messages and bits a second.
fn present_rates(scene: &Scene<'_>) -> (Option<f64>, Option<f64>) {
    let current = scene
        .timeline
        .current
        .as_ref()
        .filter(|_| scene.timeline.status != Status::Paused && scene.timeline.endurance.open.is_none());
    current.and_then(|current| Some((current.rate?, current.rate? * f64::from(current.total.size) * 8.0))).unzip()
}

pub fn throughput(scene: &Scene<'_>, frame: Frame<'_>) {
    let (timeline, theme, (messages, bits)) = (scene.timeline, scene.theme, present_rates(scene));
    let limit = timeline.current.as_ref().and_then(|current| {
        let plan = &current.segment.plan;
        Some(format!("limit {}{}", plan.rate?, if plan.offloads.limiter == Limiter::Software { "" } else { " a QP" }))
    });
    let ceiling =
        timeline.current.as_ref().and_then(|current| current.ceiling.as_ref()).filter(|_| scene.view.cursor.is_none());
    let share =
        ceiling.zip(bits).map(|(ceiling, bits)| format!("{} of ceiling", percent(bits / ceiling.bits_per_second)));
    let figures = [
        (figure(scene, &timeline.throughput, bits, units::bit_rate), theme.throughput().line.bold()),
        (figure(scene, &timeline.message_rate, messages, units::message_rate), theme.messages().line),
        (share.filter(|_| limit.is_none()).unwrap_or_default(), theme.muted()),
        (limit.unwrap_or_default(), theme.muted()),
    ];
    let in_view = timeline.throughput.over(scene.window());
    let footer = in_view.map(|spread| {
        [("mean", spread.mean), ("min", spread.min), ("max", spread.max)]
            .map(|(name, bits)| (name, units::bit_rate(bits.into())))
    });
    let run = &timeline.endurance;
    let availability = run
        .availability()
        .map(|share| [("up", format!("{:.3}%", share * 100.0)), ("outages", run.outages.to_string())]);
    let footer: Vec<(&str, String)> = availability.into_iter().flatten().chain(footer.into_iter().flatten()).collect();
    let opened = frame.open("Throughput", &figures, &footer);
    chart(scene, opened, &[(&timeline.throughput, theme.throughput())], Some(&timeline.ceiling), |_, most, steps| {
        Scale::from_zero(most * 1.08, steps, units::bit_rate)
    });
}

pub fn message_rate(scene: &Scene<'_>, frame: Frame<'_>) {
    let (series, ink) = (&scene.timeline.message_rate, scene.theme.messages());
    let total =
        scene.timeline.current.as_ref().map(|current| ("messages", units::count(current.total.messages as f64)));
    let opened = frame.open(
        "Message rate",
        &[(figure(scene, series, present_rates(scene).0, units::message_rate), ink.line.bold())],
        total.as_slice(),
    );
    chart(scene, opened, &[(series, ink)], None, |_, most, steps| {
        Scale::from_zero(most * 1.08, steps, units::message_rate)
    });
}

pub fn latency(scene: &Scene<'_>, frame: Frame<'_>) {
    let (timeline, theme) = (scene.timeline, scene.theme);
    let plain = |line: Style| Ink { line, fill: None };
    let named = [
        ("p50", &timeline.p50, plain(theme.latency().line)),
        ("p99", &timeline.p99, plain(theme.warning())),
        ("probe", &timeline.probe_p50, plain(theme.good())),
        ("max", &timeline.max, plain(theme.muted())),
    ];
    let legend = |(name, series, ink): &(&str, &Series, Ink)| {
        let value = scene.read(series).map(|spread| if *name == "max" { spread.max } else { spread.mean });
        (value.map(|nanos| format!("{name} {}", units::latency(nanos.into()))).unwrap_or_default(), ink.line)
    };
    let rates = present_rates(scene).0.map(|messages| ("rate", units::message_rate(messages)));
    let opened = frame.open("Latency", &named.each_ref().map(legend), rates.as_slice());
    let lines: Vec<(&Series, Ink)> = named.iter().rev().map(|(_, series, ink)| (*series, *ink)).collect();
    chart(scene, opened, &lines, None, Scale::latency);
}

pub fn cpu(scene: &Scene<'_>, frame: Frame<'_>) {
    let (timeline, theme) = (scene.timeline, scene.theme);
    let peer = Ink { line: theme.latency().line, fill: None };
    let legend = |name: &str, series: &Series, ink: Ink| {
        (scene.read(series).map(|busy| format!("{name} {}", percent(busy.mean.into()))).unwrap_or_default(), ink.line)
    };
    let mut lines = vec![(&timeline.here.busy, theme.cpu())];
    let mut figures = vec![legend("here", &timeline.here.busy, theme.cpu())];
    if timeline.current.as_ref().is_some_and(|current| !current.segment.is_local) {
        lines.push((&timeline.peer.busy, peer));
        figures.push(legend("peer", &timeline.peer.busy, peer));
    }
    chart(scene, frame.open("All cores", &figures, &[]), &lines, None, |_, most, steps| {
        Scale::from_zero(most.max(0.02), steps, percent)
    });
}
