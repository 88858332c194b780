//! The findings: a list, and the selected one with its evidence and next step.

use ratatui::{
    layout::Margin,
    style::Style,
    text::{Line, Span},
    widgets::{Paragraph, Widget, Wrap},
};

use super::{
    parts::{Frame, fit, placeholder, write_lines},
    view::Scene,
};
use crate::{timeline::Episode, units};

pub fn headline<'a>(scene: &Scene<'_>, episode: &'a Episode) -> Line<'a> {
    let (glyph, style) = scene.theme.severity(episode.finding.severity);
    Line::from(vec![
        Span::styled(format!(" {glyph} "), style),
        Span::styled(format!("{}  ", units::clock(episode.began)), scene.theme.muted()),
        Span::styled(&*episode.finding.message, style.not_bold()),
    ])
}

pub fn list(scene: &Scene<'_>, frame: Frame<'_>) {
    let (theme, episodes) = (scene.theme, scene.timeline.episodes_by_weight());
    let ceiling = scene.timeline.current.as_ref().and_then(|current| current.ceiling.as_ref());
    let footer = ceiling.map(|ceiling| {
        (
            "ceiling",
            format!(
                "{}: {}",
                units::bit_rate(ceiling.bits_per_second),
                fit(&ceiling.basis, usize::from(frame.area.width).saturating_sub(26)).trim_end()
            ),
        )
    });
    let (inside, buffer) = frame.open("Findings", &[], footer.as_slice());
    if episodes.is_empty() {
        return placeholder(buffer, inside, "Nothing found", theme);
    }
    let selected = scene.view.row.min(episodes.len() - 1);
    let line = |(place, episode): (usize, &&Episode)| {
        let (finding, (glyph, style)) = (&episode.finding, theme.severity(episode.finding.severity));
        let (style, text) =
            if episode.ended.is_some() { (theme.muted(), theme.muted()) } else { (style, Style::new()) };
        Line::from(vec![
            Span::styled(format!(" {glyph} {} ", finding.severity.name()), style),
            Span::styled(
                format!(" {} ", fit(&finding.id, 18)),
                if place == selected { theme.selected() } else { style },
            ),
            Span::styled(
                format!(" {} {} ", units::clock(episode.began), if episode.ended.is_some() { "over" } else { "    " }),
                theme.muted(),
            ),
            Span::styled(fit(&finding.message, usize::from(inside.width).saturating_sub(44)), text),
        ])
    };
    write_lines(
        buffer,
        inside,
        episodes.iter().enumerate().skip((selected + 1).saturating_sub(inside.height.into())).map(line),
    );
}

pub fn detail(scene: &Scene<'_>, frame: Frame<'_>) {
    let (theme, episodes) = (scene.theme, scene.timeline.episodes_by_weight());
    let Some(Episode { finding, began, ended }) = episodes.get(scene.view.row).or(episodes.last()) else {
        frame.open("Evidence", &[], &[]);
        return;
    };
    let span = ended.map_or_else(
        || format!("since {}", units::clock(*began)),
        |ended| format!("{} to {}", units::clock(*began), units::clock(ended)),
    );
    let figures =
        [(format!("{}: {}", finding.subject.whose.name(), finding.subject), theme.accent()), (span, theme.muted())];
    let (inside, buffer) = frame.open(&finding.id, &figures, &[]);
    let lines = vec![
        Line::styled(&*finding.message, theme.severity(finding.severity).1),
        Line::from(vec![Span::styled("Evidence: ", theme.muted()), Span::raw(&*finding.evidence)]),
        Line::styled(format!("→ {}", finding.next_step), theme.good()),
    ];
    Paragraph::new(lines).wrap(Wrap { trim: true }).render(inside.inner(Margin::new(1, 0)), buffer);
}
