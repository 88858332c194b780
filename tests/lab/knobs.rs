//! The console against a server, on real verbs.

use crate::{site::Ours, support::pty::Terminal};

#[test]
#[ignore = "on_real_verbs runs it"]
fn a_change_takes_effect_at_both_ends_and_no_message_is_lost_or_counted_twice() {
    let mut ours = Ours::serve();
    let mut terminal = Terminal::open(&format!("rdmascope {}", ours.line("send-bw -s 4K -t 8")), 100, 60);
    terminal.sees("RC 4 KiB").sees("samples").press("]").sees("RC 8 KiB").sees("samples");
    terminal.press("}").sees("×2 QP").sees("samples").press("q").ends_with(0);
    for (size, qps) in [(4096, 1), (8192, 1), (8192, 2)] {
        let result = ours.server.next("result");
        assert_eq!((&result["size"], &result["qps"]), (&size.into(), &qps.into()));
        assert_eq!((&result["sent"], &result["received"]), (&result["messages"], &result["messages"]));
        terminal.sees(&format!(" {} messages in", result["messages"]));
    }
}
