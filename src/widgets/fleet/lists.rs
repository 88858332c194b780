//! The worst hosts and the worst pairs.

use ratatui::{
    style::Style,
    text::{Line, Span},
};

use super::FleetView;
use crate::{
    timeline::fleet::{Blame, Board},
    widgets::{
        parts::{Frame, fit, percent, placeholder, write_lines},
        theme::Theme,
    },
};

/// The glyph and colour of a verdict.
fn mark(blame: Blame, theme: Theme) -> (char, Style) {
    match blame {
        Blame::Host | Blame::Path => ('!', theme.alarm()),
        Blame::Load => ('•', theme.warning()),
        Blame::Nothing => (' ', theme.muted()),
    }
}

/// A name, figures of a fixed width, a verdict, and its look.
type Row = (String, String, &'static str, (char, Style));

fn list(
    frame: Frame<'_>,
    view: &FleetView,
    title: &str,
    count: String,
    heading: &str,
    rows: impl Iterator<Item = Row>,
) {
    let (theme, selected) = (frame.theme, frame.is_focused.then_some(view.row));
    let (inside, buffer) = frame.open(title, &[(count, theme.alarm())], &[]);
    let room = usize::from(inside.height.saturating_sub(1));
    let rows: Vec<(usize, Row)> =
        rows.enumerate().skip((selected.unwrap_or(0) + 1).saturating_sub(room)).take(room).collect();
    let Some(longest) = rows.iter().map(|(_, row)| row.0.chars().count()).max() else {
        return placeholder(buffer, inside, "No result yet", theme);
    };
    let width = longest.min(usize::from(inside.width).saturating_sub(heading.len() + 8));
    let line = |(place, (name, figures, word, (glyph, style))): (usize, Row)| {
        Line::from(vec![
            Span::styled(format!("{glyph} "), style),
            Span::styled(fit(&name, width), if Some(place) == selected { theme.selected() } else { Style::new() }),
            Span::styled(figures, if word.is_empty() { Style::new() } else { style }),
            Span::styled(format!("  {word}"), style),
        ])
    };
    let heading = Line::styled(format!("{:1$}{heading}", "", width + 2), theme.muted());
    write_lines(buffer, inside, [heading].into_iter().chain(rows.into_iter().map(line)));
}

fn counted(count: usize, what: &str) -> String {
    if count == 0 { String::new() } else { format!("{count} {what}") }
}

pub fn hosts(board: &Board, view: &FleetView, frame: Frame<'_>) {
    let (theme, all) = (frame.theme, board.verdict(view.rail(board)).map_or(&[][..], |verdict| &verdict.hosts));
    let rows = all.iter().map(|host| {
        let [sends, receives] =
            host.roles.map(|role| role.standing().map_or("-".to_owned(), |share| percent(share.into())));
        let look = if host.absence.is_some() { ('✖', theme.alarm()) } else { mark(host.blame(), theme) };
        (board.roster.name(host.host).to_owned(), format!("{sends:>6}{receives:>6}"), host.word(), look)
    });
    let count = all.iter().filter(|host| host.absence.is_some() || host.blame() == Blame::Host).count();
    list(frame, view, "Worst hosts", counted(count, "bad or absent"), "   out    in", rows);
}

pub fn pairs(board: &Board, view: &FleetView, frame: Frame<'_>) {
    let longest = board.roster.hosts.iter().map(|name| name.len()).max().unwrap_or(0);
    let (theme, rail, is_wide) = (frame.theme, view.rail(board), usize::from(frame.area.width) >= 2 * longest + 44);
    let (verdict, roster) = (board.verdict(rail), &board.roster);
    let rows = verdict.iter().flat_map(|verdict| &verdict.pairs).map(|standing| {
        let alone = if is_wide {
            format!("{:>11}", roster.show_cell(board.rails[rail].retest(standing.pair)))
        } else {
            String::new()
        };
        let word = if is_wide { standing.blame.word() } else { standing.blame.word().rsplit(' ').next().unwrap_or("") };
        (
            roster.route(standing.pair),
            format!("{:>10}{alone}", roster.show_cell(standing.cell)),
            word,
            mark(standing.blame, theme),
        )
    });
    let count = counted(verdict.map_or(0, |verdict| verdict.bad_paths), "bad paths");
    list(frame, view, "Worst pairs", count, if is_wide { "  in round      alone" } else { "  in round" }, rows);
}
