//! Draws every screen from a stream of entries.

use crossterm::event::KeyCode;
use ratatui::{buffer::Buffer, layout::Rect};

use super::{form::Form, keys::Role, state::Console};
use crate::{
    app::settings::Settings,
    timeline::event::Entry,
    widgets::{
        screen::Screen,
        theme::{Palette, Theme},
    },
};

/// `choice` picks one screen, since drawing costs more than all the rest.
pub fn draw(entries: &[Entry], choice: usize) {
    let form = Form::new(Settings::default(), "/nonexistent".into());
    let mut console = Console::new(form, Theme { palette: Palette::Dark, has_braille: true }, Role::Replay);
    entries.iter().for_each(|entry| console.apply(entry));
    console.view.show(Screen::ALL[choice % Screen::ALL.len()]);
    let area = Rect::new(0, 0, 100, 30);
    let mut buffer = Buffer::empty(area);
    console.draw(area, &mut buffer);
    if console.timeline.fleet.is_some() {
        console.press(KeyCode::Enter.into());
        console.draw(area, &mut buffer);
    }
    assert!(buffer.content.iter().all(|cell| !cell.symbol().contains(char::is_control)));
}
