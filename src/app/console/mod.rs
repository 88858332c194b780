//! The console's loop: events in, frames out, and the runs that keys start and steer.

mod fleet;
mod form;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod keys;
mod offer;
mod replay;
mod state;
mod terminal;
#[cfg(test)]
mod tests;

use std::{
    collections::VecDeque,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use crossterm::{
    clipboard::CopyToClipboard,
    event::{Event as Input, EventStream, MouseEventKind},
    execute,
};
use futures_util::StreamExt;
use tokio::{
    sync::mpsc,
    time::{MissedTickBehavior, interval},
};

pub use self::replay::Replay;
use self::{
    form::Form,
    keys::Role,
    state::{Console, Effect},
    terminal::Takeover,
};
use super::{
    cli::Output,
    conductor::{self, Steer, Wheel},
    devices, exit_code,
    hub::Hub,
    settings::Settings,
    signals::Endings,
    system_failure,
};
use crate::{
    counters::{
        sampler::{Observation, Sampler, Survey},
        sysfs,
    },
    engine::plan::Length,
    failure::Result,
    report::{Format, Reporter},
    timeline::{
        Status,
        event::{Entries, Entry, Event, NoticeKind},
    },
    widgets::theme::{Palette, Theme},
};

const FRAME: Duration = Duration::from_millis(100);
/// How many summaries are left in the scrollback.
const MOST_SUMMARIES: usize = 256;
const MOST_AT_ONCE: usize = 8192;

pub enum Opening {
    Form(Settings),
    Run(Settings),
    Serving,
    Watching(Wheel),
    Fleet(Wheel),
    Replay(Box<Replay>),
}

/// The runs that the console starts, and the text that it leaves behind.
struct Runs {
    hub: Hub,
    replay: Option<Box<Replay>>,
    exit_code: u8,
    sysfs: PathBuf,
    wheel: Option<Wheel>,
    /// Starts once the present run has finished.
    queued: Option<Settings>,
    is_quitting: bool,
    reporter: Reporter,
    /// For standard output, and for standard error.
    transcript: VecDeque<(Vec<u8>, Vec<u8>)>,
}

impl Runs {
    fn steer(&self, steer: Steer) {
        let _ = self.wheel.as_ref().map(|wheel| wheel.send(steer));
    }

    fn start(&mut self, settings: Settings, is_fallback: bool) {
        if self.wheel.is_some() {
            self.queued = Some(settings);
            return self.steer(Steer::Stop);
        }
        match settings.request(&self.sysfs) {
            Ok(request) => {
                if is_fallback {
                    self.hub
                        .feed
                        .notice(NoticeKind::Note, "No RDMA device was found, so this test runs over kernel TCP.");
                }
                self.wheel = Some(conductor::start(request, Length::Endless, self.hub.feed.clone()));
            }
            Err(refusal) => self.hub.feed.notice(NoticeKind::Note, format!("Not started: {}.", refusal.message)),
        }
    }

    fn take(&mut self, entry: &Entry, console: &mut Console) {
        console.apply(entry);
        self.exit_code = exit_code(self.exit_code, entry);
        let mut texts = (Vec::new(), Vec::new());
        if self.reporter.report(entry, &mut texts.0, &mut texts.1).is_ok() && texts != Default::default() {
            self.transcript.drain(..self.transcript.len().saturating_sub(MOST_SUMMARIES));
            self.transcript.push_back(texts);
        }
        if matches!(entry.event, Event::Finished) && entry.client == 0 {
            self.wheel = None;
            if let Some(settings) = self.queued.take().filter(|_| !self.is_quitting) {
                self.start(settings, console.form.falls_back_to_tcp());
            }
        }
    }

    /// A second request to quit does not wait for the run's result.
    fn quit(&mut self) {
        self.steer(Steer::Stop);
        if std::mem::replace(&mut self.is_quitting, true) {
            self.wheel = None;
        }
    }
}

/// Samples every RDMA port or, with none, every interface.
fn watch_all_ports(root: &Path, observations: mpsc::Sender<Arc<Observation>>) -> Sampler {
    let ports = Some(sysfs::rdma_ports(root)).filter(|ports| !ports.is_empty());
    let ports = ports.unwrap_or_else(|| sysfs::interfaces(root).into_iter().take(16).collect());
    Survey::of(root, move || ports.clone()).start(move |observation| drop(observations.try_send(observation)))
}

/// Returns the exit code.
pub async fn show(opening: Opening, output: &Output, (hub, mut entries): (Hub, Entries)) -> Result<u8> {
    let is_colourless = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    // A theme that was asked for wins over NO_COLOR.
    crossterm::style::force_color_output(true);
    let theme = Theme {
        palette: output.theme.unwrap_or(if is_colourless { Palette::Mono } else { Palette::Dark }),
        has_braille: !output.no_braille,
    };
    let (sysfs, reporter) = (output.sysfs_root.clone(), Reporter::new(Format::Plain, Duration::MAX));
    let (shows_form, runs_at_once) = (matches!(opening, Opening::Form(_)), matches!(opening, Opening::Run(_)));
    let mut runs = Runs {
        hub,
        replay: None,
        exit_code: 0,
        sysfs: sysfs.clone(),
        wheel: None,
        queued: None,
        is_quitting: false,
        reporter,
        transcript: VecDeque::new(),
    };
    let (role, settings) = match opening {
        Opening::Form(settings) | Opening::Run(settings) => (Role::Test, settings),
        Opening::Serving => (Role::Server, Settings::default()),
        Opening::Watching(wheel) => {
            runs.wheel = Some(wheel);
            (Role::Watch, Settings::default())
        }
        Opening::Fleet(wheel) => {
            runs.wheel = Some(wheel);
            (Role::Fleet, Settings::default())
        }
        Opening::Replay(replay) => {
            runs.replay = Some(replay);
            (Role::Replay, Settings::default())
        }
    };
    let mut console = Console::new(Form::new(settings, sysfs), theme, role);
    console.shows_form = shows_form;

    let shown = interact(&mut console, &mut runs, &mut entries, runs_at_once).await;
    runs.hub.close().await;
    std::iter::from_fn(|| entries.try_next()).for_each(|entry| runs.take(&entry, &mut console));
    for (out, errors) in &runs.transcript {
        let _ = io::stdout().write_all(out).and(io::stderr().write_all(errors));
    }
    shown.map_err(system_failure)?;
    Ok(runs.exit_code)
}

async fn interact(
    console: &mut Console,
    runs: &mut Runs,
    entries: &mut Entries,
    mut runs_at_once: bool,
) -> io::Result<()> {
    let mut endings = Endings::listen()?;
    let Takeover(terminal) = &mut Takeover::begin()?;
    let (mut inputs, mut frames) = (EventStream::new(), interval(FRAME));
    frames.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let ((observe, mut observations), (found, mut inventories)) = (mpsc::channel(1024), mpsc::channel(1));
    let (mut form_sampler, mut looks_for_ports) = (None, runs_at_once);
    while !runs.is_quitting || runs.wheel.is_some() {
        if console.shows_form != form_sampler.is_some() {
            form_sampler = console.shows_form.then(|| watch_all_ports(&runs.sysfs, observe.clone()));
            looks_for_ports = console.shows_form;
        }
        if std::mem::take(&mut looks_for_ports) {
            let (root, found) = (runs.sysfs.clone(), found.clone());
            tokio::task::spawn_blocking(move || found.blocking_send(devices::inventory(&root)));
        }
        // A large fleet could otherwise keep the keys waiting for as long as it runs.
        std::iter::from_fn(|| entries.try_next()).take(MOST_AT_ONCE).for_each(|entry| runs.take(&entry, console));
        // A command that could not even begin is answered like any other command.
        if runs_at_once
            && console.timeline.run == 0
            && runs.wheel.is_none()
            && matches!(console.timeline.status, Status::Failed(_))
        {
            break;
        }
        match &mut runs.replay {
            Some(replay) => console.view.playback = Some(replay.advance(&mut console.timeline)),
            None => console.advance(runs.hub.feed.now().as_secs_f64()),
        }
        terminal.draw(|frame| console.draw(frame.area(), frame.buffer_mut()))?;
        // Counters alone move once a second, and each round brings its own frame.
        let is_slow = console.timeline.status == Status::Watching && runs.replay.is_none();
        let effect = loop {
            tokio::select! {
                _ = frames.tick(), if !is_slow => break None,
                () = endings.next() => break Some(Effect::Quit),
                Some(observation) = observations.recv() => console.traffic.observe(&observation, runs.hub.feed.now().as_secs_f64()),
                Some(ports) = inventories.recv() => {
                    console.form.set_ports(ports);
                    break (runs_at_once && console.timeline.status == Status::Idle && !console.shows_form).then(|| Effect::Start(console.form.effective()));
                }
                Some(entry) = entries.next() => {
                    runs.take(&entry, console);
                    if (is_slow || !entry.event.is_routine()) && entry.client == 0 {
                        break None;
                    }
                }
                input = inputs.next() => match input.ok_or(io::ErrorKind::UnexpectedEof)?? {
                    Input::Key(key) if key.is_press() => {
                        runs_at_once &= !console.shows_form;
                        break console.press(key);
                    }
                    Input::Mouse(mouse) if mouse.kind == MouseEventKind::Moved => {}
                    Input::Mouse(mouse) => {
                        console.point(mouse);
                        break None;
                    }
                    _ => break None,
                },
            }
        };
        match effect {
            Some(Effect::Start(settings)) => runs.start(settings, console.form.falls_back_to_tcp()),
            Some(Effect::Steer(steer)) => runs.steer(steer),
            Some(Effect::Copy(text)) => execute!(io::stdout(), CopyToClipboard::to_clipboard_from(text))?,
            Some(Effect::Record) => runs.hub.toggle_recording(),
            Some(Effect::Cue(cue)) => runs.replay.iter_mut().for_each(|replay| replay.cue(cue, console.view.span())),
            Some(Effect::Quit) => runs.quit(),
            None => {}
        }
    }
    Ok(())
}
