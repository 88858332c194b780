//! Text for people: an opening, a row for each interval or sweep point, and a summary.

use super::tally::RunTally;
use crate::{
    engine::{distribution::Distribution, endpoint::Endpoint, loops::PeerKind, plan::Direction},
    timeline::{
        endurance::Endurance,
        event::Whose,
        finding::Finding,
        measurement::{Extreme, Figures, Measurement},
        parts::PartKind,
        periods::Interval,
        segment::{End, Segment},
        sweep::Curve,
    },
    units::{self, or_dash},
};

/// Beyond this many QPs, the summary gives only the slowest and the fastest.
const MOST_QPS_LISTED: usize = 8;

fn rates(figures: &Figures) -> String {
    format!(
        "{}  {}",
        or_dash(figures.bits_per_second(), units::bit_rate),
        or_dash(figures.per_second(), units::message_rate)
    )
}

fn columns([first, bits, messages, p50, p99, max]: [&str; 6]) -> String {
    format!("{first:>10} {bits:>12} {messages:>13} {p50:>10} {p99:>10} {max:>10}\n")
}

fn row(first: &str, figures: &Figures, latency: &Distribution) -> String {
    let times = latency.summary().map(|summary| [summary.p50, summary.p99, summary.max]);
    let [p50, p99, max] = [0, 1, 2].map(|column| or_dash(times.map(|times| times[column] as f64), units::latency));
    let (bits, messages) =
        (or_dash(figures.bits_per_second(), units::bit_rate), or_dash(figures.per_second(), units::message_rate));
    columns([first, &bits, &messages, &p50, &p99, &max])
}

fn describe(end: &End) -> String {
    let ports: Vec<String> = end.endpoints.iter().map(Endpoint::details).collect();
    let cores: Vec<String> = end.cores().map(|core| core.to_string()).collect();
    let cores = if cores.is_empty() { String::new() } else { format!(", core {}", cores.join(",")) };
    let buffer = end.buffer().map_or(String::new(), |buffer| format!(", buffers on {}", buffer.place));
    format!("{} {}{cores}{buffer}", end.host, ports.join(", "))
}

pub fn opening(segment: &Segment, has_intervals: bool) -> String {
    if segment.sweep.is_some_and(|point| point.index > 0) {
        return String::new();
    }
    let mut text = match segment.sweep {
        Some(point) => format!(
            "{}  {} from {} to {}\n",
            segment.plan.test,
            point.axis.name(),
            point.axis.label(point.first),
            point.axis.label(point.last)
        ),
        None => format!("{}  {}\n", segment.plan.test, segment.plan.shape()),
    };
    if segment.index == 0 {
        let peer = if segment.plan.is_alone() {
            "none: there is no control connection".to_owned()
        } else if segment.peer_kind == PeerKind::Perftest {
            format!("{}, a perftest server", segment.peer.host)
        } else {
            describe(&segment.peer)
        };
        text += &format!("  here      {}\n  peer      {peer}\n", describe(&segment.here));
    }
    let first = segment.sweep.map(|point| point.axis.name()).or(has_intervals.then_some("time"));
    text + &first.map_or(String::new(), |first| columns([first, "throughput", "messages", "p50", "p99", "max"]))
}

pub fn interval(interval: &Interval) -> String {
    match interval.segment.sweep {
        Some(_) => String::new(),
        None => row(&format!("{:.1} s", interval.elapsed_ns as f64 / 1e9), &interval.figures, &interval.latency),
    }
}

pub fn finding(finding: &Finding) -> String {
    let next_step =
        if finding.next_step.is_empty() { String::new() } else { format!("      next step: {}\n", finding.next_step) };
    format!(
        "{:<5} {}: {}\n      evidence: {}\n{next_step}",
        finding.severity.name(),
        finding.id,
        finding.message,
        finding.evidence
    )
}

pub fn percentiles(latency: &Distribution) -> Option<String> {
    let summary = latency.summary()?;
    let named = [
        ("min", summary.min),
        ("p50", summary.p50),
        ("p99", summary.p99),
        ("p99.9", summary.p99_9),
        ("max", summary.max),
    ];
    Some(named.map(|(name, nanos)| format!("{name} {}", units::latency(nanos as f64))).join("  "))
}

/// Labels and texts.
pub fn endurance_rows(run: &Endurance) -> Vec<(&'static str, String)> {
    let time = units::clock(run.length().unwrap_or_default().as_secs_f64());
    let outages = match run.outages {
        0 => "no outage".to_owned(),
        count => format!(
            "{count} outage(s) of {:.1} s in all, the longest {:.1} s",
            run.downtime().as_secs_f64(),
            run.longest_outage().as_secs_f64()
        ),
    };
    let mut rows = vec![
        ("total", format!("{}  {} messages in {time}", or_dash(run.bits_per_second(), units::bit_rate), run.messages)),
        ("available", format!("{:.4}%, {outages}", run.availability().unwrap_or(1.0) * 100.0)),
    ];
    rows.extend(run.open.iter().map(|outage| ("at the end", format!("still down: {}", outage.cause))));
    rows.extend(percentiles(&run.latency).map(|percentiles| ("latency", percentiles)));
    rows.extend(run.worst.iter().map(|second| {
        ("worst 1 s", format!("{} at {}", units::bit_rate(second.bits_per_second), units::moment(second.ended)))
    }));
    rows
}

pub fn endurance(run: &Endurance) -> String {
    block("the whole run", endurance_rows(run))
}

pub fn block<'a>(heading: &str, rows: impl IntoIterator<Item = (&'a str, String)>) -> String {
    rows.into_iter().fold(format!("{heading}\n"), |text, (label, row)| format!("{text}  {label:<9} {row}\n"))
}

fn sweep_row(measurement: &Measurement, run: &mut RunTally) -> Option<String> {
    let point = measurement.segment.sweep?;
    let mut text =
        row(&point.axis.label(point.axis.of(&measurement.segment.plan)), &measurement.total, &measurement.latency);
    if let Some(lost) = measurement.lost().filter(|lost| *lost > 0) {
        text = format!("{}  lost {lost}\n", text.trim_end());
    }
    run.points.push(measurement.clone());
    if let Some(curve) = Curve::of(&run.points).filter(|_| point.index + 1 == point.count) {
        text += &format!("  {}\n", curve.verdict());
    }
    Some(text)
}

pub fn summary(measurement: &Measurement, run: &mut RunTally) -> String {
    if let Some(row) = sweep_row(measurement, run) {
        return row;
    }
    let (plan, total) = (&measurement.segment.plan, &measurement.total);
    let mut lines: Vec<(String, String)> = Vec::new();
    let mut add = |label: &str, text: Option<String>| lines.extend(text.map(|text| (label.to_owned(), text)));
    let amount = format!("{} messages in {} s", total.messages, units::figure(total.seconds()));
    add(if measurement.is_complete { "result" } else { "so far" }, Some(format!("{}  {amount}", rates(total))));
    let target = measurement.target_per_second().zip(total.per_second());
    add(
        "target",
        target.map(|(target, achieved)| {
            format!("{}, achieved {:.2}%", units::bit_rate(measurement.bits(target)), achieved / target * 100.0)
        }),
    );
    let reached = run.ceiling.as_ref().zip(total.bits_per_second());
    add(
        "ceiling",
        reached.map(|(ceiling, bits)| {
            format!(
                "{}, reached {:.1}%: {}",
                units::bit_rate(ceiling.bits_per_second),
                bits / ceiling.bits_per_second * 100.0,
                ceiling.basis
            )
        }),
    );
    let at = |extreme: Extreme| {
        format!("{} at {:.1} s", units::bit_rate(measurement.bits(extreme.per_second)), extreme.elapsed_ns as f64 / 1e9)
    };
    let extremes =
        measurement.peak_and_worst().filter(|_| !run.hides_peak && !plan.test.is_latency() && total.messages > 0);
    add("peak", extremes.map(|(peak, worst)| format!("{}, worst {}", at(peak), at(worst))));
    let parts = measurement.parts();
    for part in parts.iter().filter(|part| part.kind != PartKind::Qp || plan.qps as usize <= MOST_QPS_LISTED) {
        add(&part.label(plan.direction == Direction::Both), Some(rates(&part.figures)));
    }
    let qp_rates =
        || parts.iter().filter(|part| part.kind == PartKind::Qp).filter_map(|part| part.figures.bits_per_second());
    let spread =
        qp_rates().reduce(f64::min).zip(qp_rates().reduce(f64::max)).filter(|_| plan.qps as usize > MOST_QPS_LISTED);
    add(
        "each QP",
        spread.map(|(slowest, fastest)| format!("from {} to {}", units::bit_rate(slowest), units::bit_rate(fastest))),
    );
    let delivery = match (measurement.sent(), measurement.received(), measurement.lost()) {
        (Some(sent), Some(received), Some(lost)) => format!("sent {sent}, received {received}, lost {lost}"),
        _ => "unknown: only one end counted".to_owned(),
    };
    add("delivery", (!plan.is_reliable()).then_some(delivery));
    add("latency", percentiles(&measurement.latency));
    let spread =
        measurement.latency.summary().map(|summary| (units::latency(summary.mean), units::latency(summary.stdev)));
    let (kind, samples) = (plan.test.latency_kind().label(), measurement.latency.count());
    add("", spread.map(|(mean, stdev)| format!("mean {mean}  stdev {stdev}  ({kind}, {samples} samples)")));
    add("probe", measurement.probe.as_ref().and_then(percentiles));
    add("idle", measurement.idle_probe.as_ref().and_then(percentiles));
    let cost = measurement.cpu_nanos_per_message().map(|nanos| format!("engines {} a message", units::latency(nanos)));
    let uses: Vec<String> =
        cost.into_iter().chain(run.host_busy().map(|busy| format!("host {:.0}% busy", busy * 100.0))).collect();
    add("CPU", (!uses.is_empty()).then(|| uses.join(", ")));
    add("verified", (plan.verify && measurement.is_complete).then(|| "every payload was right".to_owned()));
    add("errors", run.rises(Whose::Here, true).map(|rises| format!("here: {rises}")));
    add("errors", run.rises(Whose::Peer, true).map(|rises| format!("at the peer: {rises}")));
    lines.iter().map(|(label, text)| format!("  {label:<9} {text}\n")).collect()
}
