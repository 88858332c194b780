//! Whole frames, drawn from a made-up run.

use std::time::Instant;

use crossterm::event::{KeyCode, KeyModifiers, MouseButton, MouseEvent};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use ratatui::{buffer::Buffer, layout::Rect, style::Color};

use super::*;
use crate::{
    counters::{
        cpu::{Core, CpuReading},
        sysfs::PortId,
    },
    diagnosis::conclusions::Conclusions,
    engine::plan::{Plan, Test},
    failure::Failure,
    timeline::{
        event::{Reading, Whose},
        fleet::{Absence, News, Pair, Pattern, tests::survey},
        inventory::{GidFacts, PortFacts},
        synthetic::{self, Player},
    },
    widgets::screen::Screen,
};

fn empty(palette: Palette, is_server: bool) -> Console {
    let mut form = Form::new(Settings::of("write-bw there -s 4K -q 4"), "/nonexistent".into());
    let gid = GidFacts { index: 3, address: [192, 0, 2, 1].into(), is_roce_v2: true };
    let port = |device: &str, state: &str| PortFacts {
        id: PortId { device: device.into(), port: Some(1) },
        is_testable: true,
        state: state.into(),
        link_layer: "Ethernet".into(),
        rate_gbps: (state == "active").then_some(100.0),
        mtu: Some(4096),
        numa_node: Some(0),
        usual_gid: Some(gid),
        gids: vec![gid],
        ..PortFacts::default()
    };
    form.set_ports(vec![port("demo0", "active"), port("demo1", "down")]);
    Console::new(form, Theme { palette, has_braille: true }, if is_server { Role::Server } else { Role::Test })
}

fn visited(palette: Palette, is_server: bool) -> Console {
    let mut console = empty(palette, is_server);
    let mut hub = Conclusions::default();
    let mut player = Player::new(|entry| hub.take(entry).iter().for_each(|entry| console.apply(entry)));
    player.client = is_server.into();
    player.visit();
    console
}

fn watching(palette: Palette) -> Console {
    let mut console = Console::new(
        Form::new(Settings::default(), "/nonexistent".into()),
        Theme { palette, has_braille: true },
        Role::Watch,
    );
    let mut hub = Conclusions::default();
    Player::new(|entry| hub.take(entry).iter().for_each(|entry| console.apply(entry))).watch(40);
    console
}

/// The largest and the least figures that a peer could send.
fn extreme(test: Test) -> Console {
    let mut console = empty(Palette::Light, false);
    let mut player = Player::new(|entry| console.apply(&entry));
    player.complete(synthetic::segment(0, Plan::new(test), None), 0);
    player.play(synthetic::segment(1, Plan { size: i32::MAX as u32, qps: 3000, ..Plan::new(test) }, None), 0);
    for (elapsed_ns, messages, nanos) in [(0, 0, 0), (1, u64::MAX, u64::MAX), (1 << 28, 0, 1), (u64::MAX, u64::MAX, 0)]
    {
        player.send(Event::Reading(Reading {
            elapsed_ns,
            messages,
            waited_ns: nanos,
            latency: [nanos, 1].into_iter().collect(),
            latency_since_ns: None,
        }));
    }
    player.at = Duration::from_secs(1);
    let port = synthetic::port(&[("counters/port_xmit_data", u64::MAX), (&"長い名前".repeat(99), 1)]);
    let cores = (0..1024).map(|number| Core { number, busy: f32::NAN, ..Core::default() }).collect();
    player.cpu = Arc::new(CpuReading { seconds: 1e300, busy: f32::INFINITY, cores, engines: Some(-1.0) });
    Whose::BOTH.into_iter().for_each(|whose| player.observe(whose, port.clone()));
    player.send(Event::Failed(Failure::setup("long ".repeat(999), "")));
    console
}

fn press(console: &mut Console, keys: &str) {
    keys.chars().for_each(|key| drop(console.press(KeyCode::Char(key).into())));
}

fn frame(console: &mut Console, width: u16, height: u16) -> Buffer {
    let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
    console.draw(buffer.area, &mut buffer);
    buffer
}

fn text(buffer: &Buffer) -> String {
    let row =
        |row: Rect| row.positions().map(|cell| buffer[cell].symbol()).collect::<String>().trim_end().to_owned() + "\n";
    buffer.area.rows().map(row).collect()
}

#[test]
fn every_screen_looks_as_it_did() {
    for (name, palette, width, height) in
        [("80x24", Palette::Dark, 80, 24), ("160x50", Palette::Dark, 160, 50), ("mono", Palette::Mono, 80, 24)]
    {
        let mut console = visited(palette, false);
        let mut frames =
            vec![frame(&mut visited(palette, true), width, height), frame(&mut watching(palette), width, height)];
        for keys in ["1", "2", "3", "4", "5", "6", "7", "1HHHHHHHHHHHHHHHLLLLLLLLLLLLhhhh", "f?", "?s"] {
            press(&mut console, keys);
            frames.push(frame(&mut console, width, height));
        }
        let has_colour =
            frames.iter().flat_map(Buffer::content).any(|cell| (cell.fg, cell.bg) != (Color::Reset, Color::Reset));
        assert_eq!(has_colour, palette != Palette::Mono);
        insta::assert_snapshot!(name, frames.iter().map(text).collect::<Vec<_>>().join("\n"));
    }
}

/// A bad host, a bad path, a pair that fails, and a host that was lost.
fn fleet(hosts: usize, palette: Palette) -> Console {
    let mut console = Console::new(
        Form::new(Settings::default(), "/nonexistent".into()),
        Theme { palette, has_braille: true },
        Role::Fleet,
    );
    let gbps = |pair: Pair, _| match pair.ends().map(|host| usize::from(host) * 8 / hosts) {
        _ if usize::from(pair.from) == hosts / 2 => 97.0,
        _ if pair.ends() == [1, 6] => 0.0,
        [2, 7] if pair.to % 8 == 7 => 290.0,
        _ => 392.0 - f64::from((pair.from * 7 + pair.to * 3) % 11),
    };
    let mut tell = |news: News| {
        console.apply(&Entry {
            at: Duration::ZERO,
            time: std::time::SystemTime::UNIX_EPOCH,
            client: 0,
            event: Event::Fleet(news),
        })
    };
    survey(hosts, Pattern::AllPairs, gbps, &mut tell);
    tell(News::Absent(3, Absence::Lost, "it closed the connection".into()));
    console
}

#[test]
fn a_fleet_looks_as_it_did() {
    let mut frames = Vec::new();
    for (hosts, palette, width, height) in
        [(8, Palette::Dark, 80, 24), (8, Palette::Mono, 160, 50), (200, Palette::Mono, 80, 24)]
    {
        let mut console = fleet(hosts, palette);
        frames.push(frame(&mut console, width, height));
        press(&mut console, "jjjjl++++");
        frames.extend((hosts > 8).then(|| frame(&mut console, width, height)));
        console.press(KeyCode::Enter.into());
        frames.extend((width == 80).then(|| frame(&mut console, width, height)));
    }
    insta::assert_snapshot!("fleet", frames.iter().map(text).collect::<Vec<_>>().join("\n"));
}

thread_local! {
    static FLEETS: std::cell::RefCell<[Console; 3]> = [fleet(2, Palette::Dark), fleet(9, Palette::Mono), fleet(90, Palette::Dark)].into();
    static CONSOLES: std::cell::RefCell<[Console; 7]> = [
        watching(Palette::Dark),
        empty(Palette::Dark, false),
        empty(Palette::Mono, true),
        visited(Palette::Dark, false),
        visited(Palette::Mono, true),
        extreme(Test::WriteBw),
        extreme(Test::SendLat),
    ]
    .into();
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(18515), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_fleet_draws_at_any_size(
        which in 0..3usize,
        (width, height) in prop_oneof![(1..45u16, 1..14u16), (1..260u16, 1..80u16)],
        keys in "[-+0ehlHLjkJK,.]{0,8}",
        last in prop::sample::select(vec![KeyCode::Tab, KeyCode::Enter, KeyCode::Esc]),
        (column, row) in (0..260u16, 0..80u16),
    ) {
        FLEETS.with_borrow_mut(|consoles| {
            let console = &mut consoles[which];
            assert!(!text(&frame(console, width, height)).trim().is_empty());
            console.point(MouseEvent { kind: MouseEventKind::Down(MouseButton::Left), column, row, modifiers: KeyModifiers::NONE });
            press(console, &keys);
            console.press(last.into());
            frame(console, width, height);
        });
    }

    #[test]
    fn every_screen_draws_at_any_size(
        which in 0..7usize,
        (width, height) in prop_oneof![(1..45u16, 1..14u16), (38..90u16, 9..34u16), (1..260u16, 1..80u16)],
        keys in "[-+0fehlHLjkbo?m.,z]{0,6}",
        (column, row) in (0..260u16, 0..80u16),
    ) {
        CONSOLES.with_borrow_mut(|consoles| {
            let console = &mut consoles[which];
            for screen in Screen::ALL.map(Some).into_iter().chain([None]) {
                console.shows_form = screen.is_none();
                screen.into_iter().for_each(|screen| console.view.show(screen));
                assert!(!text(&frame(console, width, height)).trim().is_empty());
                console.point(MouseEvent { kind: MouseEventKind::Down(MouseButton::Left), column, row, modifiers: KeyModifiers::NONE });
                press(console, &keys);
                console.press(KeyCode::Tab.into());
                frame(console, width, height);
            }
        });
    }
}

/// Prints the slowest screen's median, in milliseconds.
#[test]
#[ignore = "scripts/bench runs it"]
fn measure_a_frame_with_a_day_of_history() {
    let mut console = empty(Palette::Dark, false);
    Player::new(|entry| console.apply(&entry)).play(synthetic::segment(0, Plan::default(), None), 864_000);
    press(&mut console, "---------");
    assert_eq!(console.view.span(), 86_400.0);
    let mut terminal = ratatui::Terminal::new(ratatui::backend::TestBackend::new(200, 60)).unwrap();
    let median = |screen| {
        console.view.show(screen);
        let mut times = [(); 101].map(|()| {
            let start = Instant::now();
            terminal.draw(|frame| console.draw(frame.area(), frame.buffer_mut())).unwrap();
            start.elapsed()
        });
        times.sort();
        times[50]
    };
    println!("measured {}", Screen::ALL.map(median).into_iter().max().unwrap().as_secs_f64() * 1e3);
}
