//! The Live screen of `watch`: every port at a glance, and the chosen one in detail.

use ratatui::{
    style::Style,
    text::{Line, Span},
};

use super::{
    counters::sparkline,
    parts::{Frame, fit, placeholder, write_lines},
    theme::Ink,
    time_charts::chart,
    view::Scene,
};
use crate::scale::Scale;
use crate::{
    timeline::{event::Whose, host::PortHistory},
    units,
};

fn unit(port: &PortHistory) -> fn(f64) -> String {
    if port.counts_packets { units::message_rate } else { units::bit_rate }
}

fn rates(scene: &Scene<'_>, port: &PortHistory) -> [String; 2] {
    port.traffic
        .each_ref()
        .map(|series| units::or_dash(scene.read(series).map(|spread| spread.mean.into()), unit(port)))
}

pub fn list(scene: &Scene<'_>, frame: Frame<'_>) {
    let (theme, ports) = (scene.theme, &scene.timeline.here.ports);
    let active = ports.values().filter(|port| port.reading.state.as_deref() == Some("active")).count();
    let (inside, buffer) = frame.open("Ports", &[(format!("{active} of {} active", ports.len()), theme.muted())], &[]);
    if ports.is_empty() {
        return placeholder(buffer, inside, "No RDMA device was found", theme);
    }
    let spark = Some(usize::from(inside.width).saturating_sub(72) / 2).filter(|width| *width >= 3).unwrap_or(0);
    let chosen = scene.view.port % ports.len();
    let line = |(place, port): (usize, &PortHistory)| {
        let (reading, [sent, received], troubles) = (&port.reading, rates(scene, port), port.troubles());
        let state = if reading.is_stale() { "stale" } else { reading.state.as_deref().unwrap_or("-") };
        let (glyph, style) = if state == "active" { ('●', theme.good()) } else { ('○', theme.alarm()) };
        let link = units::or_dash(reading.rate_gbps, |rate| units::round(&units::bit_rate(rate * 1e9)));
        let qps = reading.owners.as_ref().map(|owners| owners.iter().map(|owner| f64::from(owner.qps)).sum());
        Line::from(vec![
            Span::styled(
                format!(" {}", fit(&reading.id.to_string(), 15)),
                if place == chosen { theme.selected() } else { Style::new() },
            ),
            Span::styled(format!(" {glyph} {}", fit(state, 6)), style),
            Span::styled(format!("{link:>9} "), theme.muted()),
            Span::styled(
                format!("{}{sent:>11} ", sparkline(scene, Some(&port.traffic[0]), spark)),
                theme.throughput().line,
            ),
            Span::styled(
                format!("{}{received:>11}", sparkline(scene, Some(&port.traffic[1]), spark)),
                theme.messages().line,
            ),
            match troubles {
                0 => Span::styled(format!("{:>8}", "·"), theme.muted()),
                _ => Span::styled(format!("{:>8}", format!("+{}", units::count(troubles as f64))), theme.alarm()),
            },
            Span::raw(format!("{:>5}", units::or_dash(qps, units::count))),
        ])
    };
    let heading = format!(
        " {:<15}   {:<6}{:>9} {:>wide$} {:>wide$}{:>8}{:>5}",
        "port",
        "state",
        "link",
        "sent",
        "received",
        "errors",
        "QPs",
        wide = spark + 11
    );
    let lines = ports.values().enumerate().skip((chosen + 2).saturating_sub(inside.height.into())).map(line);
    write_lines(buffer, inside, [Line::styled(heading, theme.muted())].into_iter().chain(lines));
}

pub fn traffic(scene: &Scene<'_>, frame: Frame<'_>) {
    let theme = scene.theme;
    let Some(port) = scene.chosen_port(Whose::Here) else {
        frame.open("Traffic", &[], &[]);
        return;
    };
    let [sent, received] = rates(scene, port);
    let figures = [
        (format!("↑ {sent}"), theme.throughput().line.bold()),
        (format!("↓ {received}"), theme.messages().line.bold()),
    ];
    let lines = [(&port.traffic[0], theme.throughput()), (&port.traffic[1], Ink { fill: None, ..theme.messages() })];
    chart(scene, frame.open(&port.reading.id.to_string(), &figures, &[]), &lines, None, |_, most, steps| {
        Scale::from_zero((most * 1.08).max(10.0), steps, unit(port))
    });
}

pub fn adapter(scene: &Scene<'_>, frame: Frame<'_>) {
    let (theme, (inside, buffer)) = (scene.theme, frame.open("Adapter", &[], &[]));
    let facts = scene.chosen_port(Whose::Here).map(|port| port.reading.adapter.facts()).unwrap_or_default();
    let line = |(name, value): (&str, String)| {
        Line::from(vec![Span::styled(format!(" {name:<14}"), theme.muted()), Span::raw(value)])
    };
    write_lines(buffer, inside, facts.into_iter().map(line));
}

pub fn owners(scene: &Scene<'_>, frame: Frame<'_>) {
    let (theme, (inside, buffer)) = (scene.theme, frame.open("Who has QPs", &[], &[]));
    let Some(owners) = scene.chosen_port(Whose::Here).and_then(|port| port.reading.owners.as_ref()) else {
        return placeholder(buffer, inside, "The kernel does not say", theme);
    };
    if owners.is_empty() {
        return placeholder(buffer, inside, "Nobody", theme);
    }
    let lines = owners.iter().map(|owner| {
        let (pid, style) =
            owner.pid.map_or(("kernel".to_owned(), theme.muted()), |pid| (format!("pid {pid}"), Style::new()));
        Line::styled(
            format!(" {:>5}  {} {pid}", owner.qps, fit(&owner.name, usize::from(inside.width).saturating_sub(21))),
            style,
        )
    });
    write_lines(buffer, inside, lines);
}
