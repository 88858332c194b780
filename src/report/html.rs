//! A recording as one page, with no script and nothing to fetch.

use std::collections::BTreeMap;

use html_escape::encode_text as escaped;

use super::{
    digest::Digest,
    fleet, fleet_page, plain,
    svg::{self, COLUMNS, Trace},
};
use crate::{
    counters::catalogue::{self, Severity},
    scale::Scale,
    timeline::{
        Episode, Record,
        event::Whose,
        series::{Series, Spread},
    },
    units::{self, or_dash},
};

const STYLE: &str = include_str!("../../assets/report.css");
const MOST_COUNTER_CHARTS: usize = 12;
const MOST_PORT_CHARTS: usize = 16;

/// Nothing, where there is no row. Every cell is escaped here.
pub(super) fn table<const N: usize>(
    title: &str,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let row = |tag: &str, cells: [&str; N]| {
        format!("<tr>{}</tr>\n", cells.map(|cell| format!("<{tag}>{}</{tag}>", escaped(cell))).concat())
    };
    let rows: String = rows.into_iter().map(|cells| row("td", cells.each_ref().map(String::as_str))).collect();
    if rows.is_empty() { rows } else { format!("<h2>{title}</h2><table>{}{rows}</table>\n", row("th", headings)) }
}

fn figures(digest: &Digest) -> String {
    let (run, main) = (
        &digest.timeline.endurance,
        digest.groups.iter().max_by_key(|group| group.total.figures.nanos).map(|group| &group.total),
    );
    let latency = main.and_then(|main| main.latency.summary());
    let grave = digest.timeline.episodes.iter().filter(|episode| episode.finding.severity >= Severity::Warn).count();
    let figures = [
        ("throughput", main.and_then(|main| main.figures.bits_per_second()).map(units::bit_rate)),
        ("median latency", latency.map(|summary| units::latency(summary.p50 as f64))),
        ("p99", latency.map(|summary| units::latency(summary.p99 as f64))),
        ("available", run.availability().map(|share| format!("{:.3}%", share * 100.0))),
        ("outages", run.length().map(|_| run.outages.to_string())),
        ("warnings", Some(grave.to_string())),
    ];
    let cards: String = figures
        .into_iter()
        .filter_map(|(name, value)| Some(format!("<div><small>{name}</small><b>{}</b></div>", value?)))
        .collect();
    format!("<div class=\"figures\">{cards}</div>\n")
}

fn charts(digest: &Digest) -> String {
    fn columns<const BUCKETS: usize>(digest: &Digest, series: &Series<Spread, BUCKETS>) -> Vec<Option<Spread>> {
        series.columns(digest.span.clone(), COLUMNS)
    }
    let timeline = &digest.timeline;
    let chart = |heading: String, height: f64, traces: &[Trace], scale: &dyn Fn(f64, f64) -> Scale| {
        svg::range(traces).map_or(String::new(), |(least, most)| {
            format!("{heading}{}\n", svg::chart(digest, traces, &scale(least, most), height))
        })
    };
    let heading = |title: &str, legend: &[(&str, &str)]| {
        format!(
            "<h2>{}{}</h2>",
            escaped(title),
            legend.iter().map(|(class, name)| format!("<span class=\"{class}\">{name}</span>")).collect::<String>()
        )
    };
    let from_zero =
        |steps: usize, show: fn(f64) -> String| move |_: f64, most: f64| Scale::from_zero(most, steps, show);
    let mut html = chart(
        heading("Throughput", &[("faint", "mean, in a band from least to most")]),
        240.0,
        &[("a", columns(digest, &timeline.throughput))],
        &from_zero(5, units::bit_rate),
    );
    let latencies = [("faint", &timeline.max), ("c", &timeline.p99), ("b", &timeline.p50)]
        .map(|(class, series)| (class, columns(digest, series)));
    html += &chart(
        heading("Latency", &[("b", "p50"), ("c", "p99"), ("faint", "max")]),
        220.0,
        &latencies,
        &|least, most| Scale::latency(least, most, 6),
    );
    for (id, port) in timeline.here.ports.iter().filter(|_| timeline.watched.is_some()).take(MOST_PORT_CHARTS) {
        let traces = [("a", columns(digest, &port.traffic[0])), ("d", columns(digest, &port.traffic[1]))];
        let show = if port.counts_packets { units::message_rate } else { units::bit_rate };
        html +=
            &chart(heading(&id.to_string(), &[("a", "sent"), ("d", "received")]), 150.0, &traces, &from_zero(3, show));
    }
    let loads = [("c", columns(digest, &timeline.here.busy)), ("b", columns(digest, &timeline.peer.busy))];
    html += &chart(
        heading("CPU, all cores", &[("c", "here"), ("b", "peer")]),
        130.0,
        &loads,
        &from_zero(2, |share| format!("{:.0}%", share * 100.0)),
    );

    let ports = Whose::BOTH
        .into_iter()
        .flat_map(|whose| timeline.host(whose).ports.iter().map(move |(id, port)| (whose, id, port)));
    let mut movers: Vec<_> = ports
        .flat_map(|(whose, id, port)| port.movers.iter().map(move |(name, mover)| (whose, id, name, mover)))
        .collect();
    movers.retain(|(.., mover)| mover.meaning.severity > Severity::Info);
    movers.sort_by_key(|(.., mover)| std::cmp::Reverse(mover.meaning.severity));
    html.extend((!movers.is_empty()).then(|| heading("Counters that rose", &[("faint", "a second")])));
    for (whose, id, name, mover) in movers.into_iter().take(MOST_COUNTER_CHARTS) {
        let title = format!("{} +{} ({}, {id})", catalogue::short(name), mover.rise, whose.name());
        let heading = format!("<h3>{}</h3><p><small>{}</small></p>", escaped(&title), escaped(mover.meaning.text));
        let traces: Vec<Trace> = mover.history.iter().map(|history| ("bad", columns(digest, history))).collect();
        html += &chart(heading, 84.0, &traces, &from_zero(2, units::count));
    }
    html
}

fn tables(digest: &Digest) -> String {
    let (timeline, moment) =
        (&digest.timeline, |at: f64| digest.timeline.wall(at).map(units::moment).unwrap_or_default());
    let outages = timeline.outages.iter().map(|outage| {
        [
            moment(outage.began.as_secs_f64()),
            outage.length.map_or("to the end".to_owned(), |length| format!("{:.1} s", length.as_secs_f64())),
            outage.cause.to_string(),
        ]
    });
    let finding = |Episode { finding, began, .. }: &Episode| {
        [
            moment(*began),
            format!("{} {}", finding.severity.name(), finding.id),
            format!("{} ({})", finding.message, finding.evidence),
            finding.next_step.to_string(),
        ]
    };
    let result = |Record { measurement: result, .. }: &Record| {
        let test = format!(
            "{} {}{}",
            result.segment.plan.test,
            result.segment.plan.shape(),
            if result.is_complete { "" } else { " (cut short)" }
        );
        [
            test,
            units::clock(result.total.seconds()),
            result.total.messages.to_string(),
            or_dash(result.total.bits_per_second(), units::bit_rate),
            plain::percentiles(&result.latency).unwrap_or_default(),
        ]
    };
    let mut facts: BTreeMap<String, [String; 2]> = BTreeMap::new();
    for whose in Whose::BOTH {
        digest
            .facts(whose)
            .into_iter()
            .for_each(|(name, value)| facts.entry(name).or_default()[whose as usize] = value);
    }
    [
        table("Outages", ["began", "lasted", "cause"], outages),
        table(
            "Findings",
            ["began", "finding", "what, and the evidence", "next step"],
            timeline.episodes.iter().map(finding),
        ),
        table("Results", ["test", "time", "messages", "throughput", "latency"], timeline.results.iter().map(result)),
        table(
            "Hosts",
            ["", &digest.ends[0].host, &digest.ends[1].host],
            facts.into_iter().map(|(name, [here, peer])| [name, here, peer]),
        ),
    ]
    .concat()
}

pub fn page(digest: &Digest) -> String {
    let hosts: Vec<&str> = [&*digest.host, &digest.ends[1].host].into_iter().filter(|host| !host.is_empty()).collect();
    let board = digest.timeline.fleet.as_ref();
    let title = escaped(&board.map_or_else(|| hosts.join(" → "), |board| fleet::title(&board.roster))).into_owned();
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>rdmascope: {title}</title><style>{STYLE}</style>\n<h1>{title}</h1><p><code>{}</code></p><p>{}</p>\n{}{}{}<h2>Log</h2><pre>{}</pre></html>\n",
        escaped(&*digest.command),
        digest.period(),
        figures(digest),
        board.map_or_else(|| charts(digest), fleet_page::sections),
        tables(digest),
        escaped(&digest.story.0.join("\n")),
    )
}
