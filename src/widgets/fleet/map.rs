//! Who sends, down; who receives, across. Few hosts get a tile for each pair, and many a dot for each block of pairs.

use std::ops::Range;

use ratatui::{
    buffer::Buffer,
    layout::{Margin, Position, Rect},
    style::{Color, Style},
};

use super::FleetView;
use crate::{
    timeline::fleet::{Board, Cell, Grade, Host, Pair, Worst},
    units,
    widgets::{
        parts::{Frame, placeholder, write},
        theme::Theme,
    },
};

const LONGEST_LABEL: usize = 16;
/// From this width on, a tile has room for its figure.
const WIDE_TILE: u16 = 5;

pub struct Grid {
    area: Rect,
    gutter: u16,
    /// Hosts along each side of a block.
    pub per: usize,
    /// A block's width in cells, and its height in half cells.
    size: (u16, u16),
    /// The blocks in view, down and across.
    rows: Range<usize>,
    columns: Range<usize>,
    pub is_closest: bool,
}

impl Grid {
    pub(super) fn new(board: &Board, view: &FleetView, panel: Rect) -> Self {
        let (inside, hosts) = (panel.inner(Margin::new(1, 1)), board.hosts().max(1));
        let longest = board.roster.hosts.iter().map(|name| name.chars().count()).max().unwrap_or(0);
        let gutter = (longest.min(LONGEST_LABEL) as u16 + 2).min(inside.width / 3);
        let (width, height) = (inside.width - gutter, inside.height.saturating_sub(2));
        let area = Rect::new(inside.x + gutter, inside.y + 1, width, height);
        let (width, height) = (usize::from(width.max(1)), usize::from(height.max(1)));
        let fitting = hosts.div_ceil(width.min(2 * height));
        let has_tiles = hosts <= height.min(width / 2) || view.zoom > fitting.next_power_of_two().ilog2();
        let per = if has_tiles { 1 } else { fitting.div_ceil(1 << view.zoom) };
        let size = match (height / hosts).clamp(1, 4) {
            _ if !has_tiles => (1, 1),
            _ if hosts > height.min(width / 2) => (2, 2),
            tall => ((width / hosts).clamp(2, 3 * tall + 4) as u16, 2 * tall as u16),
        };
        // The view moves by half a screen at a time, so that it stays still under a moving cursor.
        let around = |host: Host, room: usize| {
            let (blocks, half) = (hosts.div_ceil(per), room.div_ceil(2).max(1));
            let start =
                ((usize::from(host) / per).saturating_sub(half / 2) / half * half).min(blocks.saturating_sub(room));
            start..blocks.min(start + room)
        };
        let rows = around(view.cursor.from, 2 * height / usize::from(size.1));
        let columns = around(view.cursor.to, width / usize::from(size.0));
        Self { area, gutter, per, size, rows, columns, is_closest: has_tiles }
    }

    pub fn pair_at(&self, position: Position) -> Option<Pair> {
        let (x, y) = (position.x.checked_sub(self.area.x)?, position.y.checked_sub(self.area.y)?);
        let (row, column) =
            (self.rows.clone().nth((2 * y / self.size.1).into())?, self.columns.clone().nth((x / self.size.0).into())?);
        Some(Pair { from: (row * self.per) as Host, to: (column * self.per) as Host })
    }

    /// The worst pair of the block that holds this one.
    pub fn worst_near(&self, board: &Board, rail: usize, pair: Pair) -> Option<Worst> {
        let block = |host: Host| usize::from(host) / self.per * self.per..(usize::from(host) / self.per + 1) * self.per;
        board.worst_of(rail, block(pair.from), block(pair.to))
    }

    fn place(&self, pair: Pair) -> Position {
        let offset =
            |host: Host, shown: &Range<usize>| (usize::from(host) / self.per).saturating_sub(shown.start) as u16;
        let (x, halves) = (offset(pair.to, &self.columns) * self.size.0, offset(pair.from, &self.rows) * self.size.1);
        Position::new(self.area.x + x, self.area.y + halves / 2)
    }

    fn first_pairs(&self, row: usize) -> impl Iterator<Item = Pair> {
        let host = |block: usize| (block * self.per) as Host;
        self.columns.clone().map(move |column| Pair { from: host(row), to: host(column) })
    }
}

/// The end of a name, which is where hosts differ.
fn tail(name: &str, width: usize) -> String {
    name.chars().skip(name.chars().count().saturating_sub(width)).collect()
}

/// A figure with no unit but its prefix, such as `392G` or `1.6µ`.
fn brief(board: &Board, cell: Cell, width: u16) -> String {
    match cell {
        Cell::Score(score) if width >= WIDE_TILE => {
            let shown = board.roster.show(score);
            let (number, unit) = shown.split_once(' ').unwrap_or_default();
            let number = match number.parse::<f64>() {
                Ok(value) if width == WIDE_TILE && number.len() > 3 => {
                    format!("{value:.0$}", usize::from(value < 9.95))
                }
                _ => number.to_owned(),
            };
            number + &unit.chars().take(1).filter(|prefix| !"bs".contains(*prefix)).collect::<String>()
        }
        Cell::Failed => "✖".to_owned(),
        _ => String::new(),
    }
}

fn tiles(board: &Board, rail: usize, grid: &Grid, theme: Theme, buffer: &mut Buffer) {
    let (width, height) = (grid.size.0, grid.size.1 / 2);
    for pair in grid.rows.clone().flat_map(|row| grid.first_pairs(row)).filter(|pair| pair.from != pair.to) {
        let (Position { x, y }, cell) = (grid.place(pair), board.rails[rail].cell(pair));
        let grade = board.verdict(rail).and_then(|verdict| verdict.grade(cell));
        let (inner, middle) = (usize::from(width - u16::from(width > 2)), y + (height - 1) / 2);
        let Some(grade) = grade else {
            let is_absent = pair.ends().iter().any(|host| board.absence(*host, rail).is_some());
            write(
                buffer,
                grid.area,
                x,
                middle,
                &format!("{:^inner$}", if is_absent { '×' } else { '·' }),
                theme.border(),
            );
            continue;
        };
        let (glyph, colour) = theme.grade(grade);
        let (fill, style) =
            colour.map_or((glyph, Style::new()), |colour| (" ", Style::new().fg(Color::Indexed(16)).bg(colour)));
        for row in y..y + height {
            // A tall tile leaves half a row free under it.
            let edge =
                colour.filter(|_| height > 1 && row + 1 == y + height).map(|colour| ("▀", Style::new().fg(colour)));
            let (fill, style) = edge.unwrap_or((fill, style));
            write(buffer, grid.area, x, row, &fill.repeat(inner), style);
        }
        let figure = brief(board, cell, width);
        let left = inner.saturating_sub(figure.chars().count()).div_ceil(2) as u16;
        write(buffer, grid.area, x + left, middle, &figure, if grade.is_outlier() { style.bold() } else { style });
    }
}

fn dots(board: &Board, rail: usize, grid: &Grid, theme: Theme, buffer: &mut Buffer) {
    let grade = |pair: Pair| Some(board.verdict(rail)?.grade_of(grid.worst_near(board, rail, pair)?.standing));
    for row in grid.rows.clone().step_by(2) {
        for upper in grid.first_pairs(row) {
            let lower = Pair { from: upper.from.saturating_add(grid.per as Host), ..upper };
            let (grades, Position { x, y }) = ([grade(upper), grade(lower)], grid.place(upper));
            let (glyph, style) = match grades.map(|grade| theme.grade(grade?).1) {
                [Some(upper), Some(lower)] => ("▀", Style::new().fg(upper).bg(lower)),
                [Some(upper), None] => ("▀", Style::new().fg(upper)),
                [None, Some(lower)] => ("▄", Style::new().fg(lower)),
                [None, None] => grades
                    .into_iter()
                    .flatten()
                    .min()
                    .map_or(("·", theme.border()), |worst| (theme.grade(worst).0, Style::new())),
            };
            write(buffer, grid.area, x, y, glyph, style);
        }
    }
}

fn labels(board: &Board, view: &FleetView, grid: &Grid, theme: Theme, inside: Rect, buffer: &mut Buffer) {
    let (room, cursor, middle) =
        (usize::from(grid.gutter.saturating_sub(2)), grid.place(view.cursor), grid.size.1.saturating_sub(2) / 4);
    let name = |block: usize, width: usize| tail(board.roster.name((block * grid.per) as Host), width);
    for row in grid.rows.clone().step_by(if grid.is_closest { 1 } else { 4 }) {
        let y = grid.place(Pair { from: (row * grid.per) as Host, to: 0 }).y + middle;
        write(buffer, inside, inside.x, y, &format!("{:>room$}", name(row, room)), theme.muted());
    }
    // Tiles that are too narrow for a name share a label.
    let width = if grid.size.0 >= 3 { usize::from(grid.size.0) - 1 } else { room.min(8) };
    for column in grid.columns.clone().step_by((width + 1).div_ceil(grid.size.0.into())) {
        let (x, label) = (grid.place(Pair { from: 0, to: (column * grid.per) as Host }).x, name(column, width));
        if usize::from(x) + width <= inside.right().into() {
            write(
                buffer,
                inside,
                x,
                inside.y,
                &if grid.size.0 >= 3 { format!("{label:^width$}") } else { label },
                theme.muted(),
            );
        }
    }
    let bottom = grid.area.y + (grid.rows.len() as u16 * grid.size.1).div_ceil(2);
    let pointer = theme.accent().bold();
    write(buffer, inside, grid.area.x.saturating_sub(1), cursor.y + middle, "▶", pointer);
    write(buffer, inside, cursor.x + grid.size.0.saturating_sub(2) / 2, bottom, "▲", pointer);
    if !grid.is_closest || grid.size.0 < WIDE_TILE {
        write(
            buffer,
            grid.area,
            cursor.x,
            cursor.y + middle,
            "◆",
            Style::new().fg(Color::Reset).bg(Color::Reset).bold(),
        );
    } else if let Some(cell) = buffer.cell_mut((cursor.x + grid.size.0 - 1, cursor.y + middle)) {
        cell.set_symbol("◀").set_style(pointer);
    }
}

pub fn draw(board: &Board, view: &FleetView, frame: Frame<'_>) {
    let (theme, rail, grid) = (frame.theme, view.rail(board), Grid::new(board, view, frame.area));
    let typical = board.verdict(rail).and_then(|verdict| verdict.typical);
    let mut figures = vec![
        (
            if board.rails.len() > 1 { format!("rail {} of {}", rail + 1, board.rails.len()) } else { String::new() },
            theme.muted(),
        ),
        (
            typical.map(|score| format!("typically {}", board.roster.show(score))).unwrap_or_default(),
            theme.accent().bold(),
        ),
        (if grid.per > 1 { format!("worst of {0}×{0}", grid.per) } else { String::new() }, theme.muted()),
    ];
    let legend = [(Grade::Good, "good"), (Grade::Fair, "fair"), (Grade::Slow, "slow"), (Grade::Bad, "bad")].map(
        |(grade, word)| {
            let (glyph, colour) = theme.grade(grade);
            (
                format!("{} {word}", colour.map_or(glyph, |_| "■")),
                colour.map_or(Style::new(), |colour| Style::new().fg(colour)),
            )
        },
    );
    figures.extend(legend);
    let (pair, cell) = grid
        .worst_near(board, rail, view.cursor)
        .map_or((view.cursor, Cell::Untested), |worst| (worst.pair, worst.cell));
    let (route, name) = (board.roster.route(pair), board.rails.get(rail).map_or("Pairs", |rail| &rail.name));
    let (inside, buffer) = frame.open(name, &figures, &[(&route, board.roster.show_cell(cell))]);
    if board.rails.is_empty() || grid.area.is_empty() {
        return placeholder(buffer, inside, &format!("{} hosts", units::count(board.hosts() as f64)), theme);
    }
    (if grid.is_closest { tiles } else { dots })(board, rail, &grid, theme, buffer);
    labels(board, view, &grid, theme, inside, buffer);
}
