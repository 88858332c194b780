//! The fuzz targets. Each parses its input, and hands the result to everything that would show it. None may panic or
//! hang, and no control character may reach the output.

#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    fs, io,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{console, fleet::hosts, profile, review};
use crate::{
    counters::{self, sampler::Observation},
    diagnosis::conclusions::Conclusions,
    engine::cores,
    peer,
    recording::{Recording, SIGNATURE, VERSION},
    report::{
        Format, Reporter,
        classic::{Extras, Printer, Style},
        comparison::Comparison,
        html,
        metrics::Metrics,
        tables,
    },
    timeline::{
        event::{Entry, Event, Whose},
        fleet::MOST_HOSTS,
        segment::End,
    },
};

/// How many entries an input came to. An error is the target's own, such as a full disk.
pub type Reach = io::Result<usize>;

fn assert_harmless(output: &str) {
    assert!(!output.contains(|c: char| c.is_control() && !c.is_ascii_whitespace()), "{output:?}");
}

fn show(entries: &[Entry], choice: usize) -> Reach {
    if entries.is_empty() {
        return Ok(0);
    }
    let (mut out, mut errors, metrics) = (Vec::new(), Vec::new(), Metrics::default());
    for format in [Format::Plain, Format::Json] {
        let mut reporter = Reporter::new(format, Duration::from_secs(1));
        entries.iter().try_for_each(|entry| reporter.report(entry, &mut out, &mut errors))?;
    }
    entries.iter().for_each(|entry| metrics.apply(entry));
    [String::from_utf8_lossy(&[out, errors].concat()).into(), metrics.text()]
        .iter()
        .for_each(|text| assert_harmless(text));
    console::fuzz::draw(entries, choice);
    Ok(entries.len())
}

fn show_live(events: Vec<Event>, choice: usize) -> Reach {
    let (mut conclusions, mut printer) = (Conclusions::default(), Printer::new(Style::default()));
    let entry = |(event, halves): (Event, u32)| {
        let at = Duration::from_millis(500) * halves;
        Entry { at, time: SystemTime::UNIX_EPOCH + at, client: 0, event }
    };
    let entries: Vec<Entry> =
        events.into_iter().zip(1..).map(entry).flat_map(|entry| conclusions.take(entry)).collect();
    entries.iter().for_each(|entry| assert_harmless(&printer.say(entry, Extras::default).out));
    show(&entries, choice)
}

pub fn control(bytes: &[u8]) -> Reach {
    show_live(peer::fuzz::control(bytes), bytes.len() / 2)
}

pub fn perftest(bytes: &[u8]) -> Reach {
    show_live(peer::fuzz::perftest(bytes)?, bytes.len())
}

/// A whole file, or else the records alone, which are then compressed: few changes to a file get past Zstandard.
pub fn recording(bytes: &[u8]) -> Reach {
    let file = tempfile::NamedTempFile::new()?;
    match bytes.starts_with(SIGNATURE) {
        true => fs::write(&file, bytes)?,
        false => fs::write(&file, [&SIGNATURE[..], &VERSION.to_le_bytes(), &zstd::encode_all(bytes, 1)?].concat())?,
    }
    let (Ok(mut recording), mut entries) = (Recording::open(file.path()), Vec::new()) else { return Ok(0) };
    let (open, second) = (|| Recording::open(file.path()).map_err(|_| io::ErrorKind::NotFound), Duration::from_secs(1));
    let digest = || review::digest(file.path()).map(|(digest, _)| digest).map_err(|_| io::ErrorKind::NotFound);
    match bytes.len() % 5 {
        0 => assert_harmless(&digest().map(|digest| digest.text() + &html::page(&digest))?),
        1 => drop(Comparison::of(&[digest()?, digest()?]).text(Default::default(), Format::Plain)),
        2 => tables::csv(&mut recording, open()?.tells_of_fleet(), second, io::sink())?,
        3 => drop(tables::hlog(&mut recording, second, io::sink())),
        _ => {
            let Ok(_) = recording.read_all::<Infallible>(|entry| {
                entries.push(entry.clone());
                Ok(())
            });
        }
    }
    show(&entries, bytes.len() / 5).map(|shown| shown.max(1))
}

pub fn profile(bytes: &[u8]) -> Reach {
    let Some(settings) = str::from_utf8(bytes).ok().and_then(|text| profile::parse(text).ok()) else { return Ok(0) };
    let saved = profile::to_toml(&settings).map(|text| profile::parse(&text));
    assert_eq!(saved.ok().and_then(Result::ok).as_ref(), Some(&settings));
    // A request reads the files that it names.
    let names_a_file =
        settings.given().any(|(field, _)| ["-file", "-path"].iter().any(|end| field.name().ends_with(end)));
    if let Some(Ok(request)) = (!names_a_file).then(|| settings.request(Path::new("/nonexistent"))) {
        let _ = (settings.command_line(), settings.perftest_command_line(&request), request.plan.shape());
    }
    Ok(settings.given().count())
}

pub fn hosts(bytes: &[u8]) -> Reach {
    let members = str::from_utf8(bytes).ok().and_then(|text| hosts::parse(text, 18515).ok()).unwrap_or_default();
    let is_inert =
        |name: &str| !name.starts_with('-') && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-:".contains(c));
    assert!(members.len() <= MOST_HOSTS && members.iter().all(|member| is_inert(&member.name)), "{members:?}");
    Ok(members.len())
}

pub fn sysfs(bytes: &[u8]) -> Reach {
    let root = tempfile::tempdir()?;
    let readings = counters::fuzz::readings(bytes, root.path())?;
    let cores = readings.iter().filter_map(|reading| cores::parse_list(reading.adapter.local_cores.as_ref()?));
    assert!(cores.flatten().all(|core| core < rustix::thread::CpuSet::MAX_CPU));
    let observed = readings.into_iter().map(|reading| {
        Event::Observed(Whose::Here, Arc::new(Observation { ports: vec![Arc::new(reading)], ..Observation::default() }))
    });
    let watching = Event::Watching(Arc::new(End::here(Vec::new(), root.path())));
    show_live([watching].into_iter().chain(observed).chain([Event::Finished]).collect(), bytes.len())
}
