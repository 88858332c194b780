//! What differs between two recordings, and whether a difference in the figures is more than their noise.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use serde_json::{Value, json};

use super::{
    Format,
    digest::{Batch, Digest, Group},
};
use crate::{counters::catalogue::Severity, text::Text, timeline::event::Whose, units};

const FEWEST_BATCHES: usize = 4;
/// A difference counts once it is this many standard errors, and more than the recording's own resolution.
const STANDARD_ERRORS: f64 = 3.0;

struct Measure {
    name: &'static str,
    key: &'static str,
    of: fn(&Batch) -> Option<f64>,
    show: fn(f64) -> String,
    more_is_better: bool,
    resolution: f64,
}

const MEASURES: [Measure; 4] = [
    Measure {
        name: "throughput",
        key: "bits_per_second",
        of: |batch| batch.figures.bits_per_second(),
        show: units::bit_rate,
        more_is_better: true,
        resolution: 0.005,
    },
    Measure {
        name: "messages",
        key: "messages_per_second",
        of: |batch| batch.figures.per_second(),
        show: units::message_rate,
        more_is_better: true,
        resolution: 0.005,
    },
    Measure {
        name: "p50",
        key: "p50_ns",
        of: |batch| Some(batch.latency.summary()?.p50 as f64),
        show: units::latency,
        more_is_better: false,
        resolution: 0.03,
    },
    Measure {
        name: "p99",
        key: "p99_ns",
        of: |batch| Some(batch.latency.summary()?.p99 as f64),
        show: units::latency,
        more_is_better: false,
        resolution: 0.03,
    },
];

struct Difference {
    /// `result`, `setting`, `fact`, `counter` or `finding`.
    kind: &'static str,
    heading: String,
    name: String,
    shown: [String; 2],
    verdict: String,
    fields: Value,
}

pub struct Comparison<'a> {
    digests: &'a [Digest; 2],
    differences: Vec<Difference>,
}

/// The variance of the mean over the batches. The last one may be a sliver, and is left out then.
fn variance_of_mean(group: &Group, measure: &Measure) -> Option<f64> {
    let longest = group.batches.iter().map(|batch| batch.figures.nanos).max()?;
    let values: Vec<f64> =
        group.batches.iter().filter(|batch| batch.figures.nanos >= longest / 2).filter_map(measure.of).collect();
    let (count, mean) = (values.len() as f64, values.iter().sum::<f64>() / values.len() as f64);
    (values.len() >= FEWEST_BATCHES)
        .then(|| values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0) / count)
}

fn result(groups: [&Group; 2], measure: &Measure) -> Option<Difference> {
    let (a, b) = ((measure.of)(&groups[0].total).filter(|a| *a > 0.0)?, (measure.of)(&groups[1].total)?);
    let noise = variance_of_mean(groups[0], measure)
        .zip(variance_of_mean(groups[1], measure))
        .map(|(x, y)| (STANDARD_ERRORS * (x + y).sqrt() / a).max(measure.resolution));
    let change = b / a - 1.0;
    let is_significant = noise.map(|noise| change.abs() > noise);
    let verdict = match noise {
        None => "too short to tell from noise".to_owned(),
        Some(noise) if change.abs() <= noise => format!("within the noise of {:.1}%", noise * 100.0),
        Some(noise) => format!(
            "{}, beyond the noise of {:.1}%",
            if (change > 0.0) == measure.more_is_better { "better" } else { "WORSE" },
            noise * 100.0
        ),
    };
    let plan = &groups[0].plan;
    Some(Difference {
        kind: "result",
        heading: format!("{} {}", plan.test, plan.shape()),
        name: measure.name.to_owned(),
        shown: [a, b].map(measure.show),
        verdict: format!("{:+.1}%, {verdict}", change * 100.0),
        fields: json!({ "name": measure.key, "test": plan.test, "size": plan.size, "a": a, "b": b, "change": change, "noise": noise, "significant": is_significant }),
    })
}

fn flatten(name: String, value: &Value, into: &mut BTreeMap<String, String>) {
    match value {
        Value::Object(members) => members.iter().for_each(|(key, member)| {
            flatten(if name.is_empty() { key.clone() } else { format!("{name}.{key}") }, member, into)
        }),
        Value::Null => {}
        Value::String(text) => drop(into.insert(name, text.clone())),
        other => drop(into.insert(name, other.to_string())),
    }
}

impl<'a> Comparison<'a> {
    pub fn of(digests: &'a [Digest; 2]) -> Self {
        let mut this = Self { digests, differences: Vec::new() };
        let longest =
            digests.each_ref().map(|digest| digest.groups.iter().max_by_key(|group| group.total.figures.nanos));
        let shape = |group: &Group| (group.plan.test, group.plan.shape());
        let partner = |a: &'a Group| Some([a, digests[1].groups.iter().find(|b| shape(a) == shape(b))?]);
        let mut pairs: Vec<[&Group; 2]> = digests[0].groups.iter().filter_map(partner).collect();
        pairs.extend(longest[0].zip(longest[1]).map(<[&Group; 2]>::from).filter(|_| pairs.is_empty()));
        this.differences
            .extend(pairs.iter().flat_map(|pair| MEASURES.iter().filter_map(|measure| result(*pair, measure))));
        this.add("result", "outages", |digest| {
            let run = &digest.timeline.endurance;
            run.availability()
                .into_iter()
                .flat_map(|share| {
                    [
                        ("outages".to_owned(), run.outages.to_string()),
                        ("available".to_owned(), format!("{:.3}%", share * 100.0)),
                    ]
                })
                .collect()
        });
        let mut plans = pairs.first().into_iter().flatten();
        this.add("setting", "settings", |_| {
            let mut settings = BTreeMap::new();
            flatten(String::new(), &json!(plans.next().map(|group| &group.plan)), &mut settings);
            settings
        });
        for whose in Whose::BOTH {
            this.add("fact", &format!("facts ({})", whose.name()), |digest| digest.facts(whose).into_iter().collect());
            this.add("counter", &format!("counters ({})", whose.name()), |digest| {
                digest.rises(whose).into_iter().map(|(name, rise)| (name.to_owned(), format!("+{rise}"))).collect()
            });
        }
        this.add("finding", "findings", |digest| {
            let findings = digest
                .timeline
                .episodes
                .iter()
                .map(|episode| &episode.finding)
                .filter(|finding| finding.severity > Severity::Info);
            findings
                .map(|finding| {
                    (format!("{} ({})", finding.id, finding.subject.whose.name()), finding.severity.name().to_owned())
                })
                .collect()
        });
        this
    }

    /// `values` is asked of A, and then of B.
    fn add(&mut self, kind: &'static str, heading: &str, values: impl FnMut(&Digest) -> BTreeMap<String, String>) {
        let [a, b] = self.digests.each_ref().map(values);
        for name in a
            .keys()
            .chain(b.keys())
            .collect::<BTreeSet<&String>>()
            .into_iter()
            .filter(|name| a.get(*name) != b.get(*name))
        {
            let (values, heading) = ([a.get(name), b.get(name)], heading.to_owned());
            let fields = json!({ "name": name, "a": values[0], "b": values[1] });
            self.differences.push(Difference {
                kind,
                heading,
                name: name.clone(),
                shown: values.map(|value| value.cloned().unwrap_or("-".to_owned())),
                verdict: String::new(),
                fields,
            });
        }
    }

    pub fn text(&self, names: [Text; 2], format: Format) -> String {
        if format == Format::Json {
            let line = |Difference { kind, heading, fields, .. }: &Difference| {
                let object =
                    ("difference", super::json::joined([json!({ "kind": kind, "group": heading }), fields.clone()]));
                format!("{}\n", super::json::line(object, SystemTime::now(), &self.digests[1].host, 0))
            };
            return self.differences.iter().map(line).collect();
        }
        let title = |((letter, name), digest): ((&str, &Text), &Digest)| {
            format!("{letter}  {name}: {}, {}\n", digest.host, digest.period())
        };
        let mut text: String = ["A", "B"].into_iter().zip(&names).zip(self.digests).map(title).collect();
        for section in self.differences.chunk_by(|a, b| a.heading == b.heading) {
            text += &format!("\n{:<30} {:>14} {:>14}\n", section[0].heading, "A", "B");
            for Difference { name, shown: [a, b], verdict, .. } in section {
                text = text + format!("  {name:<28} {a:>14} {b:>14}  {verdict}").trim_end() + "\n";
            }
        }
        let alike: Vec<String> = ["setting", "fact", "counter", "finding"]
            .iter()
            .filter(|kind| self.differences.iter().all(|found| found.kind != **kind))
            .map(|kind| format!("{kind}s"))
            .collect();
        text + &if alike.is_empty() { String::new() } else { format!("\nNo difference in: {}.\n", alike.join(", ")) }
    }
}
