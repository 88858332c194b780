//! What the console shows, and what each key and click does to it. It does no I/O, and asks for the rest.

use std::collections::BTreeMap;

use crossterm::event::{KeyCode, KeyEvent, MouseButton, MouseEvent, MouseEventKind};
use ratatui::{buffer::Buffer, layout::Rect};

use super::{
    fleet,
    form::{Form, Wish, edit},
    keys::{self, Action, Role},
    replay::Cue,
};
use crate::{
    app::{conductor::Steer, knob::Knob, settings::Settings},
    engine::plan::{Direction, Rate},
    timeline::{
        Timeline,
        event::{Entry, Event},
        host::HostHistory,
    },
    widgets::{
        self, counter_table, form, help,
        screen::{self, Panel, Screen},
        theme::Theme,
        view::{ClientRow, Scene, View},
    },
};

/// How many clients that have left stay on a server's list.
const MOST_FORMER_CLIENTS: usize = 16;

pub enum Effect {
    Start(Settings),
    Steer(Steer),
    Copy(String),
    Record,
    Cue(Cue),
    Quit,
}

pub struct Console {
    role: Role,
    pub timeline: Timeline,
    /// A server's clients; nothing otherwise.
    clients: Option<BTreeMap<u64, Timeline>>,
    /// Nothing follows the newest.
    chosen_client: Option<u64>,
    frozen: Option<Timeline>,
    pub view: View,
    pub form: Form,
    pub shows_form: bool,
    /// The traffic on all ports, for the form.
    pub traffic: HostHistory,
    /// How far the help is scrolled, while it shows.
    help: Option<usize>,
    area: Rect,
}

impl Console {
    pub fn new(form: Form, theme: Theme, role: Role) -> Self {
        Self {
            role,
            timeline: Timeline::default(),
            clients: (role == Role::Server).then(BTreeMap::new),
            chosen_client: None,
            frozen: None,
            view: View::new(theme),
            form,
            shows_form: false,
            traffic: HostHistory::default(),
            help: None,
            area: Rect::default(),
        }
    }

    pub fn apply(&mut self, entry: &Entry) {
        let Some(clients) = &mut self.clients else {
            if matches!(&entry.event, Event::Began(segment) if segment.sweep.is_some_and(|point| point.index == 0)) {
                self.view.show(Screen::Sweep);
            }
            return self.timeline.apply(entry);
        };
        if entry.client == 0 {
            clients.values_mut().for_each(|timeline| timeline.apply(entry));
            return self.timeline.apply(entry);
        }
        clients.entry(entry.client).or_default().apply(entry);
        let former: Vec<u64> =
            clients.iter().filter(|(_, timeline)| timeline.run_span.1.is_some()).map(|(number, _)| *number).collect();
        former.iter().rev().skip(MOST_FORMER_CLIENTS).for_each(|number| drop(clients.remove(number)));
    }

    /// Time stands still for a run that has ended, so that it does not scroll out of view.
    pub fn advance(&mut self, now: f64) {
        let timelines = self.clients.iter_mut().flat_map(BTreeMap::values_mut).chain([&mut self.timeline]);
        timelines.filter(|timeline| timeline.is_active()).for_each(|timeline| timeline.now = timeline.now.max(now));
    }

    fn role(&self) -> Role {
        if self.role == Role::Replay && self.timeline.fleet.is_some() { Role::FleetReplay } else { self.role }
    }

    fn shown_client(&self) -> Option<u64> {
        let clients = self.clients.as_ref()?;
        self.chosen_client.filter(|number| clients.contains_key(number)).or(clients.keys().next_back().copied())
    }

    fn shown(&self) -> &Timeline {
        let client = self.shown_client().and_then(|number| self.clients.as_ref()?.get(&number));
        self.frozen.as_ref().or(client).unwrap_or(&self.timeline)
    }

    fn with_scene<T>(&self, work: impl FnOnce(&Scene<'_>) -> T) -> T {
        let shown = self.shown_client();
        let rows = self.clients.iter().flatten().map(|(number, timeline)| ClientRow {
            number: *number,
            timeline,
            is_shown: Some(*number) == shown,
        });
        let (rows, is_server): (Vec<ClientRow<'_>>, bool) = (rows.collect(), self.clients.is_some());
        let hints = keys::hints(self.view.screen, self.timeline.is_active(), self.role());
        work(&Scene {
            timeline: self.shown(),
            view: &self.view,
            theme: self.view.theme,
            clients: is_server.then_some(&rows),
            hints: &hints,
        })
    }

    fn panels(&self) -> Vec<(Panel, Rect)> {
        self.with_scene(|scene| screen::panels(scene, self.area))
    }

    pub fn draw(&mut self, area: Rect, buffer: &mut Buffer) {
        self.area = area;
        if screen::is_too_small(area, buffer) {
            return;
        }
        match &self.timeline.fleet {
            _ if self.shows_form => form::draw(&self.form.scene(&self.traffic), self.view.theme, area, buffer),
            Some(board) => self.with_scene(|scene| widgets::fleet::draw(scene, board, area, buffer)),
            None => self.with_scene(|scene| screen::draw(scene, area, buffer)),
        }
        if let Some(scrolled) = self.help {
            help::draw(&keys::sections(self.role()), scrolled, self.view.theme, area, buffer);
        }
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Effect> {
        if keys::is_interrupt(key) {
            return Some(Effect::Quit);
        }
        if self.view.is_typing && !matches!(key.code, KeyCode::Up | KeyCode::Down) {
            match key.code {
                KeyCode::Enter => self.view.is_typing = false,
                KeyCode::Esc => (self.view.is_typing, self.view.search) = Default::default(),
                _ => {
                    edit(&mut self.view.search, key);
                    self.view.row = 0;
                }
            }
            return None;
        }
        if self.shows_form && self.help.is_none() {
            match self.form.press(key)? {
                Wish::Start => return self.start(self.form.effective()),
                Wish::Leave => self.shows_form = false,
                Wish::Copy(text) => return Some(Effect::Copy(text)),
                Wish::Pass => {
                    return self.act(
                        keys::action(key, self.role)
                            .filter(|action| matches!(action, Action::Quit | Action::Help | Action::Theme))?,
                    );
                }
            }
            return None;
        }
        self.act(keys::action(key, self.role())?)
    }

    fn start(&mut self, settings: Settings) -> Option<Effect> {
        self.shows_form = false;
        self.thaw();
        if self.view.screen == Screen::Sweep && settings.get("all").is_empty() && settings.get("sweep").is_empty() {
            self.view.show(Screen::Live);
        }
        Some(Effect::Start(settings))
    }

    fn freeze(&mut self) -> f64 {
        if self.frozen.is_none() {
            (self.frozen, self.view.is_frozen) = (Some(self.shown().clone()), true);
        }
        self.shown().now
    }

    fn thaw(&mut self) {
        self.frozen = None;
        self.view.thaw();
    }

    /// The form's settings, with what the knobs have made of them.
    fn turned_settings(&self) -> Settings {
        let current = self
            .timeline
            .current
            .as_ref()
            .filter(|current| current.segment.index > 0 && current.segment.sweep.is_none());
        current.map_or_else(|| self.form.effective(), |current| self.form.effective().turned_to(&current.segment.plan))
    }

    fn act(&mut self, action: Action) -> Option<Effect> {
        if let Some(board) = self.timeline.fleet.as_ref().filter(|_| self.help.is_none()) {
            let grid = self.with_scene(|scene| widgets::fleet::grid(scene, board, self.area));
            if fleet::act(action, &mut self.view.fleet, board, &grid) {
                return None;
            }
        }
        let view = &mut self.view;
        match action {
            Action::Quit => return Some(Effect::Quit),
            Action::Help => self.help = self.help.xor(Some(0)),
            Action::Back if self.help.is_some() => self.help = None,
            Action::Scroll(rows) if self.help.is_some() => {
                self.help = self.help.map(|scrolled| scrolled.saturating_add_signed(rows).min(32))
            }
            Action::Theme => view.theme.palette = view.theme.palette.next(),
            _ if self.help.is_some() => {}
            Action::Back if view.is_expanded => view.is_expanded = false,
            Action::Back if view.is_frozen => self.thaw(),
            Action::Back if view.screen == Screen::Counters && !view.search.is_empty() => view.search.clear(),
            Action::Back if view.focus.is_some() => view.focus = None,
            Action::Back => view.show(Screen::Live),
            Action::Show(screen) => self.show(screen),
            Action::Focus(step) => self.move_focus(step),
            Action::Expand => {
                self.view.focus = self.view.focus.or(self.panels().first().map(|(panel, _)| *panel));
                self.view.is_expanded ^= true;
            }
            Action::Freeze if view.is_frozen => self.thaw(),
            Action::Freeze => drop(self.freeze()),
            Action::Zoom(steps) => self.view.zoom(steps, self.shown().now),
            Action::Cursor(steps) => {
                let now = self.freeze();
                self.view.step_cursor(steps, now);
            }
            Action::Scroll(rows) => self.scroll(rows),
            Action::Choose => self.choose(),
            Action::Search => {
                view.show(Screen::Counters);
                view.is_typing = true;
            }
            Action::OnlyMovers => {
                view.show(Screen::Counters);
                view.shows_only_movers ^= true;
            }
            Action::ResetCounters => {
                self.thaw();
                self.clients
                    .iter_mut()
                    .flat_map(BTreeMap::values_mut)
                    .chain([&mut self.timeline])
                    .for_each(Timeline::reset_baseline);
            }
            Action::NextPort(step) => {
                let count = self.shown().here.ports.len().max(self.shown().peer.ports.len()).max(1);
                self.view.port = (self.view.port as isize + step).rem_euclid(count as isize) as usize;
            }
            Action::Overlay => view.overlays_sweeps ^= true,
            Action::Braille => view.theme.has_braille ^= true,
            Action::Record => return Some(Effect::Record),
            Action::Cue(cue) => {
                self.thaw();
                return Some(Effect::Cue(cue));
            }
            Action::Setup => {
                self.form.replace(self.turned_settings());
                self.shows_form = true;
            }
            Action::Again => return self.start(self.turned_settings()),
            Action::SweepSizes => return self.start(self.turned_settings().into_size_sweep()),
            Action::Stop => return Some(Effect::Steer(Steer::Stop)),
            Action::Pause => return Some(Effect::Steer(Steer::TogglePause)),
            Action::Turn(knob) => return Some(Effect::Steer(Steer::Turn(knob))),
            Action::ScaleRate(factor) => {
                return Some(Effect::Steer(Steer::Turn(Knob::ScaleRate(factor, self.measured_rate()))));
            }
        }
        None
    }

    fn show(&mut self, screen: Screen) {
        if self.with_scene(|scene| scene.screens().contains(&screen)) {
            self.view.show(screen);
        }
    }

    fn choose(&mut self) {
        match self.view.screen {
            Screen::Runs => {
                let selected = self.shown().results.iter().nth_back(self.view.row).map(|record| record.key());
                self.view.baseline = selected.filter(|key| Some(*key) != self.view.baseline);
            }
            Screen::Counters => {
                let name = self.with_scene(|scene| {
                    counter_table::rows(scene)
                        .into_iter()
                        .take(self.view.row + 1)
                        .next_back()
                        .map(|(name, _)| name.clone())
                });
                if let Some(name) = name.filter(|name| !self.view.pins.remove(name)) {
                    self.view.pins.insert(name);
                }
            }
            Screen::Live if self.shown().watched.is_some() => self.view.show(Screen::Counters),
            _ => self.view.show(Screen::Findings),
        }
    }

    /// One direction's rate, to two digits, as a start for a limit.
    fn measured_rate(&self) -> Option<Rate> {
        let current = self.timeline.current.as_ref()?;
        let (plan, round) = (&current.segment.plan, |rate: f64| format!("{rate:.1e}").parse().ok());
        let messages =
            current.rate.filter(|rate| *rate > 0.0)? / if plan.direction == Direction::Both { 2.0 } else { 1.0 };
        if plan.test.is_latency() {
            round(messages).map(Rate::MessagesPerSecond)
        } else {
            round(messages * f64::from(plan.size) * 8.0).map(Rate::BitsPerSecond)
        }
    }

    fn move_focus(&mut self, step: isize) {
        let was_expanded = std::mem::take(&mut self.view.is_expanded);
        let panels = self.panels();
        let place = panels
            .iter()
            .position(|(panel, _)| Some(*panel) == self.view.focus)
            .map_or(step.min(0), |place| place as isize + step);
        self.view.focus = place.checked_rem_euclid(panels.len() as isize).map(|place| panels[place as usize].0);
        self.view.is_expanded = was_expanded;
    }

    fn scroll(&mut self, rows: isize) {
        if let Some(clients) = self.clients.as_ref().filter(|_| self.view.screen == Screen::Live) {
            let place = clients.keys().position(|number| Some(*number) == self.shown_client()).unwrap_or(0);
            self.chosen_client = clients.keys().nth(place.saturating_add_signed(rows)).copied();
            return self.thaw();
        }
        if self.view.screen == Screen::Live {
            self.view.port =
                self.view.port.saturating_add_signed(rows).min(self.shown().here.ports.len().saturating_sub(1));
            return;
        }
        if self.view.focus == Some(Panel::Events) {
            self.view.events_back = self.view.events_back.saturating_add_signed(-rows).min(self.shown().notices.len());
            return;
        }
        // Lists that grow are counted from their end.
        let timeline = self.shown();
        let (rows, count) = match self.view.screen {
            Screen::Runs => (-rows, timeline.results.len()),
            Screen::Findings => (rows, timeline.episodes.len()),
            Screen::Sweep => (-rows, timeline.sweeps().last().map_or(0, |(_, points)| points.len())),
            Screen::Host => (rows, timeline.here.cpu.as_ref().map_or(0, |reading| reading.cores.len())),
            Screen::Counters => (rows, self.with_scene(|scene| counter_table::rows(scene).len())),
            Screen::Live | Screen::Latency => return,
        };
        self.view.row = self.view.row.saturating_add_signed(rows).min(count.saturating_sub(1));
    }

    pub fn point(&mut self, MouseEvent { kind, column, row, .. }: MouseEvent) {
        let wheel = match kind {
            MouseEventKind::ScrollUp => Some(-1),
            MouseEventKind::ScrollDown => Some(1),
            MouseEventKind::Down(MouseButton::Left) | MouseEventKind::Drag(MouseButton::Left) => None,
            _ => return,
        };
        if let Some(board) = self.timeline.fleet.as_ref().filter(|_| self.help.is_none()) {
            let pair =
                self.with_scene(|scene| widgets::fleet::grid(scene, board, self.area).pair_at((column, row).into()));
            match (wheel, pair.filter(|_| !self.view.fleet.shows_pair)) {
                (Some(rows), _) => drop(self.act(Action::Scroll(rows))),
                (None, Some(pair)) => (self.view.fleet.cursor, self.view.fleet.focus) = (pair, Default::default()),
                (None, None) => {}
            }
            return;
        }
        let under = self.panels().into_iter().find(|(_, area)| area.contains((column, row).into()));
        let time_area = under.and_then(|(panel, area)| panel.time_area(area)).filter(|area| area.width > 1);
        match (wheel, time_area) {
            (Some(rows), _) if self.help.is_some() => drop(self.act(Action::Scroll(rows))),
            (None, _) if self.help.is_some() => self.help = None,
            (Some(rows), _) if self.shows_form => self.form.step(rows),
            (None, _) if self.shows_form => form::row_at(&self.form.scene(&self.traffic), self.area, column, row)
                .into_iter()
                .for_each(|row| self.form.select(row)),
            (Some(steps), Some(_)) => self.view.zoom(Some(steps), self.shown().now),
            (Some(rows), None) => self.scroll(rows),
            (None, _) if row == 1 => self
                .with_scene(|scene| widgets::tab_at(scene, column))
                .into_iter()
                .for_each(|screen| self.view.show(screen)),
            (None, time_area) => {
                self.view.focus = under.map(|(panel, _)| panel).or(self.view.focus);
                if let Some(area) = time_area.filter(|area| area.contains((column, row).into())) {
                    let now = self.freeze();
                    let share = f64::from(column - area.x) / f64::from(area.width - 1);
                    self.view.place_cursor(self.view.window(now).start + share * self.view.span(), now);
                }
            }
        }
    }
}
