//! Plays a recording into the console's timeline, at any speed and from any point.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use crate::{
    failure::Result,
    recording::{Outline, Recording},
    timeline::{Timeline, event::Entry},
    widgets::view::Playback,
};

/// How long one frame may spend reading, so that keys are answered during a long seek.
const BUDGET: Duration = Duration::from_millis(80);
/// Further back than this many seconds, a seek takes latencies and counters in coarser steps.
const FINE: f64 = 300.0;
const SPEEDS: [f64; 9] = [0.25, 0.5, 1.0, 2.0, 5.0, 15.0, 60.0, 600.0, 3600.0];
/// A jump lands this long after its event, so that what followed is in view too.
const AFTER_MARK: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cue {
    TogglePause,
    Speed(isize),
    /// By this many half windows.
    Seek(f64),
    NextEvent,
    PreviousEvent,
}

pub struct Replay {
    path: PathBuf,
    recording: Recording,
    outline: Outline,
    waiting: Option<Entry>,
    position: f64,
    /// Where the position is going.
    target: f64,
    speed: usize,
    is_paused: bool,
    is_seeking: bool,
    moved_at: Instant,
}

impl Replay {
    pub fn open(path: &Path) -> Result<Self> {
        let (outline, recording) = (Recording::open(path)?.outline(), Recording::open(path)?);
        let (position, moved_at) = (outline.span.start, Instant::now());
        Ok(Self {
            path: path.to_owned(),
            recording,
            outline,
            waiting: None,
            position,
            target: position,
            speed: 2,
            is_paused: false,
            is_seeking: false,
            moved_at,
        })
    }

    /// `window` is how many seconds the charts show.
    pub fn cue(&mut self, cue: Cue, window: f64) {
        let landings = || self.outline.marks.iter().map(|mark| mark + AFTER_MARK);
        let target = match cue {
            Cue::TogglePause => return self.is_paused ^= true,
            Cue::Speed(step) => return self.speed = self.speed.saturating_add_signed(step).min(SPEEDS.len() - 1),
            Cue::Seek(halves) => self.target + halves * window / 2.0,
            Cue::NextEvent => landings().find(|landing| *landing > self.target + AFTER_MARK).unwrap_or(f64::MAX),
            Cue::PreviousEvent => landings().rfind(|landing| *landing < self.target - AFTER_MARK).unwrap_or(0.0),
        };
        self.is_paused |= !matches!(cue, Cue::Seek(_));
        self.target = target.min(self.outline.span.end).max(self.outline.span.start);
    }

    /// Brings the timeline as near to where it should be as one frame allows.
    pub fn advance(&mut self, timeline: &mut Timeline) -> Playback {
        let started = Instant::now();
        let passed = started.duration_since(std::mem::replace(&mut self.moved_at, started)).as_secs_f64();
        if !self.is_paused && !self.is_seeking {
            self.target += passed * SPEEDS[self.speed];
        }
        // The stream can only be read forward. If the file has gone meanwhile, what has been read stays.
        if self.target < self.position
            && let Ok(recording) = Recording::open(&self.path)
        {
            (self.recording, self.waiting, self.position, *timeline) =
                (recording, None, self.outline.span.start, Timeline::default());
        }
        self.is_seeking = true;
        while self.is_seeking && started.elapsed() < BUDGET {
            for _ in 0..200 {
                if !self.step(timeline) {
                    (self.position, self.is_seeking) = (self.target, false);
                    break;
                }
            }
        }
        timeline.now = timeline.now.max(self.position);
        let span = &self.outline.span;
        Playback {
            share: (self.position - span.start) / (span.end - span.start),
            speed: SPEEDS[self.speed],
            is_paused: self.is_paused,
            is_seeking: self.is_seeking,
        }
    }

    /// Returns whether an entry was due.
    fn step(&mut self, timeline: &mut Timeline) -> bool {
        let ahead = self.target - self.position;
        self.recording.set_stride(Duration::from_secs_f64(if ahead > FINE { (ahead / FINE).min(60.0) } else { 0.0 }));
        let Some(entry) = self.waiting.take().or_else(|| self.recording.next()) else {
            // The file may still be growing.
            self.target = self.target.min(self.outline.span.end).max(self.position);
            return false;
        };
        let at = entry.at.as_secs_f64();
        self.outline.span.end = self.outline.span.end.max(at);
        if at > self.target {
            self.waiting = Some(entry);
            return false;
        }
        timeline.apply(&entry);
        self.position = self.position.max(at);
        true
    }
}
