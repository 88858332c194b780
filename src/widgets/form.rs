//! The setup form: every option, this host's ports, and the commands that the form amounts to.

use ratatui::{
    buffer::Buffer,
    layout::{
        Constraint::{Fill, Length},
        Layout, Margin, Rect,
    },
    style::Style,
    text::{Line, Span},
    widgets::{Paragraph, Widget, Wrap},
};

use super::{
    chrome,
    parts::{Frame, fit, placeholder, write_lines},
    theme::Theme,
};
use crate::{
    counters::sysfs::PortId,
    failure::Failure,
    text::Text,
    timeline::{host::HostHistory, inventory::PortFacts},
    units,
};

pub struct Row {
    pub heading: &'static str,
    pub label: String,
    pub value: Text,
    /// What holds while the value is empty.
    pub usual: String,
    pub is_typed: bool,
    pub has_choices: bool,
    pub is_wrong: bool,
}

pub struct FormScene<'a> {
    pub rows: Vec<Row>,
    pub selected: usize,
    pub help: String,
    pub mistake: Option<Failure>,
    /// A prompt, or what has just been done.
    pub message: Option<Text>,
    pub commands: [Text; 2],
    /// Nothing while they are being looked for.
    pub ports: Option<&'a [PortFacts]>,
    pub chosen_port: Option<PortId>,
    pub chosen_gid: Option<u8>,
    pub traffic: &'a HostHistory,
    pub hints: &'a [(&'a str, &'a str)],
}

/// The title, the options, the ports, the help, the commands and the hints.
fn regions(area: Rect) -> [Rect; 6] {
    let commands = if area.height < 20 {
        0
    } else if area.height < 30 {
        4
    } else {
        6
    };
    let [title, body, help, commands, hints] =
        Layout::vertical([Length(1), Fill(1), Length(3), Length(commands), Length(1)]).areas(area);
    let [options, ports] =
        Layout::horizontal([Length(if area.width < 70 { area.width } else { (area.width / 2 - 2).min(72) }), Fill(1)])
            .areas(body);
    [title, options, ports, help, commands, hints]
}

/// For each line in view: whether it is a heading, and the row that it shows or stands over.
fn lines_in_view(scene: &FormScene<'_>, height: u16) -> Vec<(bool, usize)> {
    let starts_section = |index: usize| index > 0 && scene.rows[index - 1].heading != scene.rows[index].heading;
    let lines: Vec<(bool, usize)> = (0..scene.rows.len())
        .flat_map(|index| starts_section(index).then_some((true, index)).into_iter().chain([(false, index)]))
        .collect();
    let place = lines.iter().position(|line| *line == (false, scene.selected)).unwrap_or(0);
    let skipped = (place + 1 + usize::from(height / 4)).min(lines.len()).saturating_sub(height.into());
    lines.into_iter().skip(skipped).take(height.into()).collect()
}

pub fn row_at(scene: &FormScene<'_>, area: Rect, column: u16, row: u16) -> Option<usize> {
    let inside =
        Some(regions(area)[1].inner(Margin::new(1, 1))).filter(|inside| inside.contains((column, row).into()))?;
    lines_in_view(scene, inside.height).get(usize::from(row - inside.y)).map(|(_, index)| *index)
}

fn options(scene: &FormScene<'_>, frame: Frame<'_>) {
    let theme = frame.theme;
    let (inside, buffer) =
        frame.open("Test", &[], &[("option", format!("{} of {}", scene.selected + 1, scene.rows.len()))]);
    let in_view = lines_in_view(scene, inside.height);
    let longest = in_view.iter().map(|(_, index)| scene.rows[*index].label.len() + 1).max().unwrap_or(1);
    let label_width = if inside.width >= 60 { 25 } else { longest };
    let room = usize::from(inside.width).saturating_sub(label_width + 6);
    let line = |(is_heading, index): (bool, usize)| {
        let (row, is_selected) = (&scene.rows[index], index == scene.selected);
        if is_heading {
            return Line::styled(format!(" {}", row.heading), theme.strong().underlined());
        }
        let label = format!("{} {}", if row.is_wrong { '!' } else { ' ' }, fit(&row.label, label_width - 1));
        let (open, close) = if is_selected && row.has_choices { ("‹ ", " ›") } else { ("  ", "") };
        // The end of a long value is the part being typed.
        let value: String = row.value.chars().skip(row.value.chars().count().saturating_sub(room)).collect();
        Line::from(vec![
            Span::styled(label, if is_selected { theme.selected() } else { Style::new() }),
            Span::styled(open, theme.accent()),
            Span::styled(value, if row.is_wrong { theme.alarm() } else { theme.accent().bold() }),
            Span::styled(if is_selected && row.is_typed { "▏" } else { "" }, theme.accent()),
            Span::styled(
                if row.value.is_empty() { fit(&row.usual, room).trim_end().to_owned() } else { String::new() },
                theme.muted(),
            ),
            Span::styled(close, theme.accent()),
        ])
    };
    write_lines(buffer, inside, in_view.into_iter().map(line));
}

fn ports(scene: &FormScene<'_>, frame: Frame<'_>) {
    let theme = frame.theme;
    let (inside, buffer) = frame.open("Ports", &[], &[]);
    let Some(ports) = scene.ports else { return placeholder(buffer, inside, "Looking…", theme) };
    let traffic = |id: &PortId| {
        let (sent, received) = scene.traffic.ports.get(id)?.reading.traffic()?;
        Some(format!("↑ {} ↓ {}", units::bit_rate(sent), units::bit_rate(received)))
    };
    let (mut lines, mut chosen_line) = (Vec::new(), 0);
    for port in ports {
        let ([name, state, link, rate, mtu, numa, address], is_chosen) =
            (port.cells(), scene.chosen_port.as_ref() == Some(&port.id));
        let (glyph, style) = if state == "active" { ('●', theme.good()) } else { ('○', theme.alarm()) };
        chosen_line = if is_chosen { lines.len() } else { chosen_line };
        lines.push(Line::from(vec![
            Span::styled(
                format!("{} {name:<11}", if is_chosen { '▸' } else { ' ' }),
                if is_chosen { theme.accent().bold() } else { theme.strong() },
            ),
            Span::styled(format!(" {glyph} {state:<7}"), style),
            Span::raw(format!("{rate:>9}  NUMA {numa}")),
            Span::styled(format!("  {link}, MTU {mtu}"), theme.muted()),
        ]));
        lines.push(Line::styled(format!("    {address}  {}", traffic(&port.id).unwrap_or_default()), theme.muted()));
        for gid in port.gids.iter().filter(|_| is_chosen) {
            let is_chosen = scene.chosen_gid == Some(gid.index);
            let kind = if port.lid.is_some() {
                "IB"
            } else if gid.is_roce_v2 {
                "v2"
            } else {
                "v1"
            };
            let text = format!("  {} GID {:<2} {kind} {}", if is_chosen { '▸' } else { ' ' }, gid.index, gid.address);
            lines.push(Line::styled(text, if is_chosen { theme.accent() } else { Style::new() }));
        }
    }
    if ports.is_empty() {
        lines.push(Line::styled(" No RDMA device was found.", theme.warning()));
        lines.push(Line::raw(" Without a host, tests use kernel TCP."));
        lines.push(Line::default());
        let interfaces = scene
            .traffic
            .ports
            .keys()
            .map(|id| format!(" {} {}", fit(&id.device, 10), traffic(id).unwrap_or_default()));
        lines.extend(interfaces.map(|text| Line::styled(text, theme.muted())));
    }
    let skipped = chosen_line.min(lines.len().saturating_sub(inside.height.into()));
    write_lines(buffer, inside, lines.into_iter().skip(skipped));
}

pub fn draw(scene: &FormScene<'_>, theme: Theme, area: Rect, buffer: &mut Buffer) {
    let [title, options_area, ports_area, help, commands, hints] = regions(area);
    Line::from(vec![chrome::brand(theme), Span::styled(" Set up a test", theme.strong())]).render(title, buffer);
    options(scene, Frame { area: options_area, theme, is_focused: true, buffer });
    ports(scene, Frame { area: ports_area, theme, is_focused: false, buffer });
    let text = match (&scene.message, &scene.mistake) {
        (Some(message), _) => Paragraph::new(&**message).style(theme.warning()),
        (None, Some(mistake)) => chrome::failure_text(mistake, theme),
        (None, None) => Paragraph::new(scene.help.as_str()),
    };
    text.wrap(Wrap { trim: true }).render(help.inner(Margin::new(1, 0)), buffer);
    let (inside, buffer) =
        Frame { area: commands, theme, is_focused: false, buffer }.open("The same from a shell", &[], &[]);
    let halves = Layout::vertical([Fill(1); 2]).areas::<2>(inside.inner(Margin::new(1, 0)));
    for ((command, style), half) in scene.commands.iter().zip([theme.accent(), theme.muted()]).zip(halves) {
        Paragraph::new(&**command).style(style).wrap(Wrap { trim: true }).render(half, buffer);
    }
    chrome::hints(scene.hints, theme, hints, buffer);
}
