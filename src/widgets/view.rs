//! What the user has chosen to look at.

use std::{collections::BTreeSet, ops::Range};

use super::{
    fleet::FleetView,
    screen::{Panel, Screen},
    theme::Theme,
};
use crate::{
    text::Text,
    timeline::{
        Timeline,
        event::Whose,
        host::PortHistory,
        series::{Series, Spread},
    },
};

const SPANS: [f64; 14] = [
    5.0,
    10.0,
    30.0,
    60.0,
    120.0,
    300.0,
    900.0,
    3600.0,
    10_800.0,
    21_600.0,
    43_200.0,
    86_400.0,
    604_800.0,
    2_592_000.0,
];
const USUAL_ZOOM: usize = 2;
/// The cursor crosses the window in this many steps.
const CURSOR_STEPS: f64 = 100.0;

#[derive(Clone)]
pub struct View {
    pub theme: Theme,
    pub screen: Screen,
    pub focus: Option<Panel>,
    pub is_expanded: bool,
    pub is_frozen: bool,
    zoom: usize,
    /// The window's right edge, where it does not follow the present.
    end: Option<f64>,
    pub cursor: Option<f64>,
    /// Rows scrolled past in a list; on the Runs screen, results back from the latest.
    pub row: usize,
    /// The run and segment that others are compared with.
    pub baseline: Option<(usize, usize)>,
    pub events_back: usize,
    pub playback: Option<Playback>,
    pub overlays_sweeps: bool,
    /// Which of each end's ports is shown in detail.
    pub port: usize,
    pub search: String,
    pub is_typing: bool,
    pub shows_only_movers: bool,
    /// Counters that stay on the Live screen.
    pub pins: BTreeSet<Text>,
    pub fleet: FleetView,
}

impl View {
    pub fn new(theme: Theme) -> Self {
        let (screen, zoom) = (Screen::Live, USUAL_ZOOM);
        Self {
            theme,
            screen,
            focus: None,
            is_expanded: false,
            is_frozen: false,
            zoom,
            end: None,
            cursor: None,
            row: 0,
            baseline: None,
            events_back: 0,
            playback: None,
            overlays_sweeps: true,
            port: 0,
            search: String::new(),
            is_typing: false,
            shows_only_movers: false,
            pins: BTreeSet::new(),
            fleet: FleetView::default(),
        }
    }

    pub fn show(&mut self, screen: Screen) {
        (self.screen, self.focus, self.is_expanded, self.row) = (screen, None, false, 0);
    }

    pub fn span(&self) -> f64 {
        SPANS[self.zoom]
    }

    pub fn window(&self, now: f64) -> Range<f64> {
        let end = self.end.unwrap_or(now);
        end - self.span()..end
    }

    /// Positive steps zoom out; nothing resets. The cursor, if there is one, stays in the middle.
    pub fn zoom(&mut self, steps: Option<isize>, now: f64) {
        self.zoom = steps.map_or(USUAL_ZOOM, |steps| self.zoom.saturating_add_signed(steps).min(SPANS.len() - 1));
        self.end = self.cursor.map(|cursor| (cursor + self.span() / 2.0).min(now));
    }

    /// The window pans when the cursor reaches its edge.
    pub fn place_cursor(&mut self, time: f64, now: f64) {
        let time = time.min(now).max(0.0);
        self.end = Some(self.window(now).end.clamp(time, time + self.span()));
        self.cursor = Some(time);
    }

    pub fn step_cursor(&mut self, steps: f64, now: f64) {
        self.place_cursor(self.cursor.unwrap_or(now) + steps * self.span() / CURSOR_STEPS, now);
    }

    pub fn thaw(&mut self) {
        (self.is_frozen, self.cursor, self.end) = (false, None, None);
    }
}

/// Where a replay stands.
#[derive(Clone, Copy)]
pub struct Playback {
    /// Of the whole recording.
    pub share: f64,
    pub speed: f64,
    pub is_paused: bool,
    pub is_seeking: bool,
}

/// One of a server's clients.
pub struct ClientRow<'a> {
    pub number: u64,
    pub timeline: &'a Timeline,
    pub is_shown: bool,
}

/// All that a frame is drawn from.
pub struct Scene<'a> {
    pub timeline: &'a Timeline,
    pub view: &'a View,
    pub theme: Theme,
    /// Nothing, unless this is a server's console.
    pub clients: Option<&'a [ClientRow<'a>]>,
    /// Keys and what they do, most useful first.
    pub hints: &'a [(&'a str, &'a str)],
}

impl<'a> Scene<'a> {
    /// The ends that have ports to show. A test within one port would show the same counters twice.
    pub fn ends(&self) -> &'static [Whose] {
        let Timeline { current, here, peer, .. } = self.timeline;
        let is_one_port =
            current.as_ref().is_some_and(|current| current.segment.is_local && peer.ports.keys().eq(here.ports.keys()));
        if is_one_port || peer.ports.is_empty() { &[Whose::Here] } else { &Whose::BOTH }
    }

    pub fn chosen_port(&self, whose: Whose) -> Option<&'a PortHistory> {
        let ports = &self.timeline.host(whose).ports;
        ports.values().nth(self.view.port.checked_rem(ports.len())?)
    }

    pub fn screens(&self) -> &'static [Screen] {
        if self.is_watch() { &[Screen::Live, Screen::Counters, Screen::Host, Screen::Findings] } else { &Screen::ALL }
    }

    pub fn is_watch(&self) -> bool {
        self.timeline.watched.is_some()
    }

    pub fn window(&self) -> Range<f64> {
        self.view.window(self.timeline.now)
    }

    /// The stretch of time under the cursor.
    pub fn cursor_span(&self) -> Option<Range<f64>> {
        let reach = self.view.span() / CURSOR_STEPS / 2.0;
        self.view.cursor.map(|cursor| cursor - reach..cursor + reach)
    }

    /// The series under the cursor or, without one, in the last second.
    pub fn read<const BUCKETS: usize>(&self, series: &Series<Spread, BUCKETS>) -> Option<Spread> {
        series.over(self.cursor_span().unwrap_or(
            self.timeline.now - if self.is_watch() || self.view.playback.is_some() { 1.3 } else { 0.7 }
                ..self.timeline.now + 0.1,
        ))
    }

    pub fn is_latency_test(&self) -> bool {
        self.timeline.current.as_ref().is_some_and(|current| current.segment.plan.test.is_latency())
    }
}
