//! What the keys do on a fleet's screen.

use super::keys::Action;
use crate::{
    timeline::fleet::{Board, Host, Pair},
    widgets::fleet::{FleetView, Grid, Part},
};

/// The pair that a row of the focused list stands for. A host stands for its worst.
fn listed(view: &FleetView, board: &Board) -> Option<Pair> {
    let (rail, all) = (view.rail(board), 0..board.hosts());
    let verdict = board.verdict(rail)?;
    if view.focus == Part::Pairs {
        return verdict.pairs.get(view.row).map(|standing| standing.pair);
    }
    let host = verdict.hosts.get(view.row)?.host;
    let own = usize::from(host)..usize::from(host) + 1;
    let both = [board.worst_of(rail, own.clone(), all.clone()), board.worst_of(rail, all, own)];
    let worst = both.into_iter().flatten().min_by(|a, b| a.standing.total_cmp(&b.standing));
    Some(worst.map_or(Pair { from: host, to: host }, |worst| worst.pair))
}

/// Returns false for an action that is not the fleet's own.
pub fn act(action: Action, view: &mut FleetView, board: &Board, grid: &Grid) -> bool {
    let moved = |host: Host, blocks: isize| {
        usize::from(host).saturating_add_signed(blocks * grid.per as isize).min(board.hosts().saturating_sub(1)) as Host
    };
    let rail = view.rail(board);
    match action {
        Action::Back if view.shows_pair => (view.shows_pair, view.row, view.focus) = (false, 0, Part::Map),
        Action::Scroll(rows) if view.shows_pair => view.row = view.row.saturating_add_signed(rows).min(48),
        Action::NextPort(step) => {
            view.rail = (rail as isize + step).checked_rem_euclid(board.rails.len() as isize).map(|rail| rail as usize)
        }
        Action::Focus(_) | Action::Cursor(_) | Action::Zoom(_) | Action::Choose if view.shows_pair => {}
        Action::Choose => {
            let near = grid.worst_near(board, rail, view.cursor).map(|worst| worst.pair);
            view.cursor = (if view.focus == Part::Map { near } else { listed(view, board) }).unwrap_or(view.cursor);
            (view.shows_pair, view.row, view.rail) = (true, 0, Some(rail));
        }
        Action::Focus(step) => {
            (view.focus, view.row) =
                ([Part::Map, Part::Hosts, Part::Pairs][(view.focus as isize + step).rem_euclid(3) as usize], 0)
        }
        Action::Scroll(rows) if view.focus == Part::Map => view.cursor.from = moved(view.cursor.from, rows),
        Action::Scroll(rows) => {
            let count = board
                .verdict(rail)
                .map_or(0, |verdict| if view.focus == Part::Hosts { verdict.hosts.len() } else { verdict.pairs.len() });
            view.row = view.row.saturating_add_signed(rows).min(count.saturating_sub(1));
        }
        Action::Cursor(steps) => (view.cursor.to, view.focus) = (moved(view.cursor.to, steps as isize), Part::Map),
        Action::Zoom(Some(..0)) => {
            // It closes in on what stands out.
            view.cursor = grid.worst_near(board, rail, view.cursor).map_or(view.cursor, |worst| worst.pair);
            view.zoom += u32::from(!grid.is_closest);
        }
        Action::Zoom(steps) => view.zoom = steps.map_or(0, |_| view.zoom.saturating_sub(1)),
        _ => return false,
    }
    if view.focus != Part::Map && !view.shows_pair {
        view.cursor = listed(view, board).unwrap_or(view.cursor);
    }
    true
}
