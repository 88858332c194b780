//! A fleet's screen: the heat map, the worst hosts and pairs, and one pair in detail.

mod lists;
mod map;
mod pair;

use ratatui::{
    buffer::Buffer,
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
    text::{Line, Span},
    widgets::Widget,
};

pub use self::map::Grid;
use super::{
    chrome,
    parts::{Frame, gauge},
    view::Scene,
};
use crate::{
    timeline::fleet::{Board, Pair},
    units,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Part {
    #[default]
    Map,
    Hosts,
    Pairs,
}

#[derive(Clone, Copy, Default)]
pub struct FleetView {
    /// Nothing follows the rail under test.
    pub rail: Option<usize>,
    pub focus: Part,
    pub cursor: Pair,
    /// How many times the map's scale has been doubled from the one that fits.
    pub zoom: u32,
    /// In the list that has the focus.
    pub row: usize,
    pub shows_pair: bool,
}

impl FleetView {
    pub fn rail(&self, board: &Board) -> usize {
        self.rail.unwrap_or(board.rail).min(board.rails.len().saturating_sub(1))
    }
}

/// The map, the worst hosts and the worst pairs. On a narrow screen, only the one with the focus has an area.
pub fn parts(scene: &Scene<'_>, area: Rect) -> [(Part, Rect); 3] {
    let (body, focus) = (super::screen::regions(scene, area)[2], scene.view.fleet.focus);
    if body.width < 70 || scene.view.is_expanded {
        return [Part::Map, Part::Hosts, Part::Pairs].map(|part| (part, if part == focus { body } else { Rect::ZERO }));
    }
    let [map, lists] = Layout::horizontal([Fill(1), Length((body.width * 2 / 5).clamp(36, 64))]).areas(body);
    let [hosts, pairs] = Layout::vertical([Fill(1), Fill(1)]).areas(lists);
    [(Part::Map, map), (Part::Hosts, hosts), (Part::Pairs, pairs)]
}

pub fn grid(scene: &Scene<'_>, board: &Board, area: Rect) -> Grid {
    Grid::new(board, &scene.view.fleet, parts(scene, area)[0].1)
}

fn progress(scene: &Scene<'_>, board: &Board, area: Rect, buffer: &mut Buffer) {
    let (theme, (round, rounds), hosts) = (scene.theme, board.rounds, board.hosts());
    let left =
        board.seconds_left().map(|seconds| format!(", {} left", units::clock(seconds.ceil()))).unwrap_or_default();
    let (share, words) = match scene.timeline.is_active() {
        true if rounds == 0 => (0.0, format!("{} of {hosts} hosts have answered", board.enlisted)),
        true if board.retests_left > 0 => {
            (f64::from(round) / f64::from(rounds), format!("retesting {} alone{left}", board.retests_left))
        }
        true => (f64::from(round.saturating_sub(1)) / f64::from(rounds), format!("round {round} of {rounds}{left}")),
        false => (f64::from(round) / f64::from(rounds.max(1)), format!("{round} of {rounds} rounds")),
    };
    let label = Span::styled(format!(" {words} "), theme.strong());
    let bar = gauge(&[(share, "━", theme.accent())], usize::from(area.width).saturating_sub(label.width() + 1), theme);
    Line::from([vec![label], bar].concat()).render(area, buffer);
}

pub fn draw(scene: &Scene<'_>, board: &Board, area: Rect, buffer: &mut Buffer) {
    let ([title, under_title, body, notice, playback, hints], view) =
        (super::screen::regions(scene, area), &scene.view.fleet);
    chrome::title(scene, title, buffer);
    progress(scene, board, under_title, buffer);
    for (part, area) in parts(scene, area).into_iter().filter(|(_, area)| !area.is_empty() && !view.shows_pair) {
        let frame = Frame { area, theme: scene.theme, is_focused: part == view.focus, buffer };
        match part {
            Part::Map => map::draw(board, view, frame),
            Part::Hosts => lists::hosts(board, view, frame),
            Part::Pairs => lists::pairs(board, view, frame),
        }
    }
    if view.shows_pair {
        pair::draw(board, view, scene.theme, body, buffer);
    }
    chrome::notice(scene, notice, buffer);
    chrome::playback(scene, playback, buffer);
    chrome::hints(scene.hints, scene.theme, hints, buffer);
}
