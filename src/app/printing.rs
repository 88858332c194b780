//! Output without the console, and the exit code that it ends with.

use std::io::{self, Write};

use super::{
    conductor::{Steer, Wheel},
    hub::Hub,
    shaping::Shaping,
    signals::Endings,
    system_failure,
};
use crate::{
    failure::Result,
    report::{
        Reporter,
        classic::{Extras, Printer},
    },
    timeline::{
        event::{Entries, Entry, Event},
        intent::THRESHOLD_MISSED,
    },
};

/// A reader that has left, as `head` does, is no failure.
pub fn finish_writing(written: io::Result<()>) -> Result<u8> {
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(system_failure(error)),
        _ => Ok(0),
    }
}

pub fn write_out(text: &str) -> Result<u8> {
    finish_writing(io::stdout().write_all(text.as_bytes()))
}

/// The exit code that an entry calls for, given the one so far. A failure outweighs a missed threshold.
pub fn exit_code(so_far: u8, entry: &Entry) -> u8 {
    match &entry.event {
        _ if entry.client > 0 => so_far,
        Event::Connecting(..) => 0,
        Event::Failed(failure) => failure.exit_code(),
        Event::Found(finding) if &*finding.id == THRESHOLD_MISSED && so_far == 0 => 3,
        _ => so_far,
    }
}

/// Prints events until the run has finished or, for a server, until a signal.
pub async fn print(
    mut reporter: Reporter,
    mut appendix: Option<(Printer, &Shaping)>,
    (hub, mut entries): (Hub, Entries),
    wheel: Option<Wheel>,
) -> Result<u8> {
    let (mut endings, mut code, mut written) = (Endings::listen().map_err(system_failure)?, 0, Ok(()));
    let stop = || wheel.as_ref().is_some_and(|wheel| wheel.send(Steer::Stop).is_ok());
    let mut trouble = None;
    let mut report = |entry: &Entry| {
        let Some((printer, shaping)) = &mut appendix else {
            return reporter.report(entry, &mut io::stdout().lock(), &mut io::stderr());
        };
        match shaping.output {
            Some(_) => reporter.report(entry, &mut io::sink(), &mut io::stderr())?,
            None => reporter.report(entry, &mut io::stdout().lock(), &mut io::stderr())?,
        }
        match shaping.deliver(&printer.say(entry, Extras::default)) {
            Ok(false) => return Err(io::ErrorKind::BrokenPipe.into()),
            delivered => trouble = trouble.take().or(delivered.err()),
        }
        Ok(())
    };
    loop {
        tokio::select! {
            Some(entry) = entries.next() => {
                (written, code) = (written.and_then(|()| report(&entry)), exit_code(code, &entry));
                if (matches!(entry.event, Event::Finished) && entry.client == 0) || (written.is_err() && !stop() && wheel.is_none()) {
                    break;
                }
            }
            () = endings.next() => if !stop() && wheel.is_none() { break },
        }
    }
    hub.close().await;
    finish_writing(
        written.and_then(|()| std::iter::from_fn(|| entries.try_next()).try_for_each(|entry| report(&entry))),
    )?;
    trouble.map_or(Ok(code), Err)
}
