//! Every key, declared once: for handling, for the hints, for the `?` overlay and for the manual.

use crossterm::event::{
    KeyCode::{self, Char},
    KeyEvent, KeyModifiers,
};

use super::replay::Cue;
use crate::{
    app::knob::Knob,
    timeline::segment::Axis,
    widgets::{help::Section, screen::Screen},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Quit,
    Help,
    Back,
    Setup,
    Again,
    SweepSizes,
    Stop,
    Pause,
    Turn(Knob),
    ScaleRate(f64),
    Show(Screen),
    Focus(isize),
    Expand,
    Freeze,
    Zoom(Option<isize>),
    Cursor(f64),
    Scroll(isize),
    Record,
    Cue(Cue),
    Choose,
    Search,
    OnlyMovers,
    ResetCounters,
    NextPort(isize),
    Overlay,
    Theme,
    Braille,
}

/// What the console is for. Only a test can be started or changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Test,
    Server,
    Watch,
    Replay,
    Fleet,
    FleetReplay,
}

impl Role {
    fn bindings(self) -> impl Iterator<Item = &'static Binding> {
        BINDINGS.iter().filter(move |binding| match binding.section {
            TEST | KNOBS => self == Self::Test,
            RECORDING => matches!(self, Self::Test | Self::Watch),
            REPLAY => matches!(self, Self::Replay | Self::FleetReplay),
            FLEET => self.is_fleet(),
            ALWAYS => true,
            _ => !self.is_fleet(),
        })
    }

    fn is_fleet(self) -> bool {
        matches!(self, Self::Fleet | Self::FleetReplay)
    }
}

pub struct Binding {
    section: &'static str,
    label: &'static str,
    what: &'static str,
    keys: &'static [(KeyCode, Action)],
}

const fn bind(
    section: &'static str,
    label: &'static str,
    what: &'static str,
    keys: &'static [(KeyCode, Action)],
) -> Binding {
    Binding { section, label, what, keys }
}

const TEST: &str = "Test";
const KNOBS: &str = "Knobs: halve, double";
const TIME: &str = "Time";
const RECORDING: &str = "Recording";
const REPLAY: &str = "Replay";
const COUNTERS: &str = "Counters";
const LOOK: &str = "Look";
const FLEET: &str = "Fleet";
const ALWAYS: &str = "Everywhere";

const BINDINGS: &[Binding] = {
    use Action::*;
    use Knob::{Double, Halve};

    use super::replay::Cue::{NextEvent, PreviousEvent, Seek, Speed, TogglePause};
    const ZOOM: &[(KeyCode, Action)] = &[
        (Char('+'), Zoom(Some(-1))),
        (Char('='), Zoom(Some(-1))),
        (Char('-'), Zoom(Some(1))),
        (Char('0'), Zoom(None)),
    ];
    const SIDEWAYS: &[(KeyCode, Action)] = &[
        (KeyCode::Left, Cursor(-1.0)),
        (KeyCode::Right, Cursor(1.0)),
        (Char('h'), Cursor(-1.0)),
        (Char('l'), Cursor(1.0)),
    ];
    const UP_DOWN: &[(KeyCode, Action)] =
        &[(KeyCode::Up, Scroll(-1)), (KeyCode::Down, Scroll(1)), (Char('k'), Scroll(-1)), (Char('j'), Scroll(1))];
    &[
        bind(TEST, "s", "set up a test", &[(Char('s'), Setup)]),
        bind(TEST, "n", "run it anew", &[(Char('n'), Again)]),
        bind(TEST, "a", "sweep its size", &[(Char('a'), SweepSizes)]),
        bind(TEST, "space", "pause, resume", &[(Char(' '), Pause)]),
        bind(TEST, "x", "stop", &[(Char('x'), Stop)]),
        bind(KNOBS, "[ ]", "size", &[(Char('['), Turn(Halve(Axis::Size))), (Char(']'), Turn(Double(Axis::Size)))]),
        bind(KNOBS, "{ }", "QPs", &[(Char('{'), Turn(Halve(Axis::Qps))), (Char('}'), Turn(Double(Axis::Qps)))]),
        bind(KNOBS, "d D", "depth", &[(Char('d'), Turn(Halve(Axis::Depth))), (Char('D'), Turn(Double(Axis::Depth)))]),
        bind(
            KNOBS,
            "p P",
            "post list",
            &[(Char('p'), Turn(Halve(Axis::PostList))), (Char('P'), Turn(Double(Axis::PostList)))],
        ),
        bind(KNOBS, "< >", "rate limit", &[(Char('<'), ScaleRate(0.5)), (Char('>'), ScaleRate(2.0))]),
        bind(KNOBS, "u", "no rate limit", &[(Char('u'), Turn(Knob::Unlimit))]),
        bind(KNOBS, "v", "next verb", &[(Char('v'), Turn(Knob::NextVerb))]),
        bind(RECORDING, "r", "start or stop recording", &[(Char('r'), Record)]),
        bind(REPLAY, "space", "pause, play", &[(Char(' '), Cue(TogglePause))]),
        bind(REPLAY, "[ ]", "half a window back, on", &[(Char('['), Cue(Seek(-1.0))), (Char(']'), Cue(Seek(1.0)))]),
        bind(
            REPLAY,
            "Home End",
            "to the start, the end",
            &[(KeyCode::Home, Cue(Seek(-1e12))), (KeyCode::End, Cue(Seek(1e12)))],
        ),
        bind(REPLAY, "p n", "previous, next event", &[(Char('p'), Cue(PreviousEvent)), (Char('n'), Cue(NextEvent))]),
        bind(REPLAY, "< >", "slower, faster", &[(Char('<'), Cue(Speed(-1))), (Char('>'), Cue(Speed(1)))]),
        bind(TIME, "f", "freeze; the test goes on", &[(Char('f'), Freeze)]),
        bind(TIME, "+ - 0", "zoom in, out, reset", ZOOM),
        bind(TIME, "← → h l", "move the cursor", SIDEWAYS),
        bind(TIME, "H L", "move it faster", &[(Char('H'), Cursor(-10.0)), (Char('L'), Cursor(10.0))]),
        bind(COUNTERS, "/", "search", &[(Char('/'), Search)]),
        bind(COUNTERS, "m", "only what moved", &[(Char('m'), OnlyMovers)]),
        bind(COUNTERS, "z", "zero the changes", &[(Char('z'), ResetCounters)]),
        bind(COUNTERS, ", .", "previous, next port", &[(Char(','), NextPort(-1)), (Char('.'), NextPort(1))]),
        bind(
            LOOK,
            "1 to 7",
            "choose a screen",
            &[
                (Char('1'), Show(Screen::Live)),
                (Char('2'), Show(Screen::Latency)),
                (Char('3'), Show(Screen::Counters)),
                (Char('4'), Show(Screen::Host)),
                (Char('5'), Show(Screen::Sweep)),
                (Char('6'), Show(Screen::Findings)),
                (Char('7'), Show(Screen::Runs)),
            ],
        ),
        bind(LOOK, "Tab", "focus the next panel", &[(KeyCode::Tab, Focus(1)), (KeyCode::BackTab, Focus(-1))]),
        bind(LOOK, "e", "expand the panel", &[(Char('e'), Expand)]),
        bind(LOOK, "↑ ↓ k j", "select or scroll", UP_DOWN),
        bind(LOOK, "PgUp PgDn", "by ten rows", &[(KeyCode::PageUp, Scroll(-10)), (KeyCode::PageDown, Scroll(10))]),
        bind(LOOK, "Enter", "pin, mark, or say why", &[(KeyCode::Enter, Choose)]),
        bind(LOOK, "o", "overlay earlier sweeps", &[(Char('o'), Overlay)]),
        bind(LOOK, "b", "braille or blocks", &[(Char('b'), Braille)]),
        bind(FLEET, "↑ ↓ k j", "sender, or row of a list", UP_DOWN),
        bind(FLEET, "← → h l", "receiver", SIDEWAYS),
        bind(
            FLEET,
            "K J H L",
            "the same, by ten",
            &[(Char('K'), Scroll(-10)), (Char('J'), Scroll(10)), (Char('H'), Cursor(-10.0)), (Char('L'), Cursor(10.0))],
        ),
        bind(FLEET, "Enter", "open the pair", &[(KeyCode::Enter, Choose)]),
        bind(FLEET, "Tab", "map, hosts, pairs", &[(KeyCode::Tab, Focus(1)), (KeyCode::BackTab, Focus(-1))]),
        bind(FLEET, "e", "expand the panel", &[(Char('e'), Expand)]),
        bind(FLEET, "+ - 0", "zoom in, out, reset", ZOOM),
        bind(FLEET, ", .", "previous, next rail", &[(Char(','), NextPort(-1)), (Char('.'), NextPort(1))]),
        bind(ALWAYS, "t", "next theme", &[(Char('t'), Theme)]),
        bind(ALWAYS, "Esc", "step back", &[(KeyCode::Esc, Back)]),
        bind(ALWAYS, "q", "quit, with a summary", &[(Char('q'), Quit)]),
        bind(ALWAYS, "?", "this list", &[(Char('?'), Help)]),
    ]
};

pub fn is_interrupt(key: KeyEvent) -> bool {
    key.modifiers.contains(KeyModifiers::CONTROL) && key.code == Char('c')
}

pub fn action(key: KeyEvent, role: Role) -> Option<Action> {
    if key.modifiers.contains(KeyModifiers::CONTROL) && key.code == Char('r') {
        return Some(Action::ResetCounters);
    }
    let mut keys = role.bindings().flat_map(|binding| binding.keys);
    keys.find(|(code, _)| *code == key.code && !key.modifiers.intersects(KeyModifiers::CONTROL | KeyModifiers::ALT))
        .map(|(_, action)| *action)
}

pub fn sections(role: Role) -> Vec<Section<'static>> {
    let section = |bindings: &[&Binding]| {
        (bindings[0].section, bindings.iter().map(|binding| (binding.label, binding.what)).collect())
    };
    role.bindings().collect::<Vec<&Binding>>().chunk_by(|a, b| a.section == b.section).map(section).collect()
}

pub fn hints(screen: Screen, is_running: bool, role: Role) -> Vec<(&'static str, &'static str)> {
    let own: &[(&str, &str)] = match (screen, role) {
        (_, Role::Fleet | Role::FleetReplay) => {
            &[("Enter", "open pair"), ("Tab", "lists"), ("+ -", "zoom"), (", .", "rail")]
        }
        (Screen::Runs, _) => &[("↑ ↓", "select B"), ("Enter", "mark A")],
        (Screen::Counters, _) => &[("/", "search"), ("m", "moved"), ("Enter", "pin"), ("z", "zero"), (", .", "port")],
        (Screen::Findings, _) => &[("↑ ↓", "select")],
        (Screen::Live, Role::Server) => &[("↑ ↓", "client")],
        (Screen::Live, Role::Watch) => &[("↑ ↓", "port"), ("Enter", "its counters"), ("z", "zero")],
        (Screen::Sweep, Role::Test) => &[("a", "sweep"), ("o", "overlay")],
        _ => &[],
    };
    let test: &[(&str, &str)] = match (role, is_running) {
        (Role::Test, true) => &[("s", "setup"), ("space", "pause"), ("[ ]", "size"), ("{ }", "QPs")],
        (Role::Test, false) => &[("s", "setup"), ("n", "run anew")],
        (Role::Replay | Role::FleetReplay, _) => {
            &[("space", "pause"), ("[ ]", "seek"), ("p n", "event"), ("< >", "speed")]
        }
        (Role::Watch, _) => &[("r", "record")],
        _ => &[],
    };
    let time = [("f", "freeze"), ("+ -", "zoom"), ("← →", "cursor"), ("e", "expand")];
    let more: &[(&str, &str)] = if is_running && role == Role::Test {
        &[("r", "record"), ("d D", "depth"), ("< >", "limit"), ("v", "verb")]
    } else {
        &[]
    };
    [own, test, if role.is_fleet() { &[] } else { &time }, more, &[("?", "help"), ("q", "quit")]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_key_is_bound_twice() {
        for role in [Role::Test, Role::Replay, Role::FleetReplay] {
            let codes: Vec<KeyCode> = role.bindings().flat_map(|binding| binding.keys).map(|(code, _)| *code).collect();
            assert_eq!(codes.iter().collect::<std::collections::HashSet<_>>().len(), codes.len());
        }
    }

    #[test]
    fn the_manual_and_the_hints_follow_the_table() {
        let manual = [include_str!("../../../docs/console.md"), include_str!("../../../docs/fleet.md")].concat();
        for Binding { label, what, .. } in BINDINGS {
            assert!(manual.contains(&format!("| `{label}` | {what} |")), "{label}");
        }
        for (key, _) in Screen::ALL.into_iter().flat_map(|screen| {
            [hints(screen, true, Role::Test), hints(screen, false, Role::Test), hints(screen, true, Role::Watch)]
                .concat()
        }) {
            assert!(BINDINGS.iter().any(|binding| binding.label.starts_with(key)), "{key}");
        }
    }
}
