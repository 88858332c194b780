//! perftest's names against the stock programs, in both roles. `scripts/interop` runs the whole matrix.

use std::{
    env,
    io::{Read, Write},
    process::{Child, Command, Stdio},
};

use crate::{
    site::{OneShot, SITE, UNCALIBRATED, fresh_port, lab_only, on_core, once_calibrated, shell},
    support::{
        BINARY, Ran, command, rows, run,
        scripted::{self, Channel},
    },
};

const TESTS: [&str; 8] =
    ["write_bw", "read_bw", "send_bw", "atomic_bw", "write_lat", "read_lat", "send_lat", "atomic_lat"];

/// A mode's options, the tests that perftest allows it on, and those among them that every run of the suite takes.
const MODES: &[(&str, &str, &str)] = &[
    ("-n 20", "_", ""),
    ("-a -n 5", "write read send", ""),
    ("-a -n 5 -c UD", "send", "send_bw"),
    ("-a -n 5 -b", "write_bw send_bw", ""),
    ("-D 2", "_", "write_lat"),
    ("-n 20 -b", "_bw", "send_bw"),
    ("-D 2 -b --report-both --cpu_util", "write_bw", ""),
    ("-D 2 -b", "send_bw", ""),
    ("-n 20 -q 4", "_bw", "atomic_bw"),
    ("-n 20 -c UC", "write send", "write_bw"),
    ("-n 20 -c UD", "send", ""),
    ("-n 20 -R", "_", "read_bw"),
    ("-n 20 -R -c UD", "send", ""),
    ("-n 20 -R -c UD -b -q 2", "send_bw", "send_bw"),
    ("-n 20 -R -T 8 -q 4", "write_bw", ""),
    ("-n 20 -z", "_", "read_lat"),
    // Two stock ends of send_lat -e often hang, each waiting for an event.
    ("-n 20 -e", "read send_bw atomic", "atomic_lat"),
    ("-n 20 --use-srq", "send", "send_lat"),
    ("-n 20 --reversed", "_", "write_bw"),
    ("-n 20 -l 4 --report_gbits -W hw_counters/sent_pkts", "write_bw", ""),
    ("-n 20 -H", "send_lat", ""),
    ("-n 20 --output=message_rate", "send_bw", ""),
];

/// `PERFTEST_DIR` names a folder with another release.
fn stock(test: &str) -> String {
    env::var("PERFTEST_DIR").map_or(format!("ib_{test}"), |folder| format!("{folder}/ib_{test}"))
}

/// The server's output and the client's.
#[track_caller]
fn meet(server: &str, client: &str, options: &str) -> [Ran; 2] {
    let attempt = || {
        let listener = OneShot::start(&format!("{server} {options}"));
        let line = format!(
            "timeout 240 {client} {options} -F -d {} -p {} {}",
            SITE.client_device, listener.port, SITE.address
        );
        let client: Ran = Command::new("sh").args(["-c", &on_core(1, &line)]).output().unwrap().into();
        // A failed calibration may leave the server waiting.
        let is_clocks_fault = |end: &Ran| end.code != 0 && end.err.contains(UNCALIBRATED);
        let ends = (!is_clocks_fault(&client)).then(|| [listener.finish(), client])?;
        let is_uncalibrated = ends.iter().any(|end| end.err.contains(UNCALIBRATED));
        (!is_uncalibrated || ends.iter().all(|end| end.code == 0)).then_some(ends)
    };
    let ends = once_calibrated(attempt);
    for end in &ends {
        assert_eq!(end.code, 0, "{server} against {client} {options}\n{}{}{}", end.out, ends[0].err, ends[1].err);
    }
    ends
}

/// The text without its figures, and without the differences that docs/perftest.md lists.
fn layout(text: &str) -> Vec<String> {
    let advice =
        ["rdma_cm QP to connect", "same command with", "connected through rdma_cm", "must give the IP address"];
    // Notices stand before the banner, or between it and the rule above the title.
    let all: Vec<&str> = text.lines().collect();
    let title = all.iter().position(|line| line.starts_with("      ") && line.ends_with(" Test")).unwrap_or(1);
    let banner = all.iter().filter(|line| line.starts_with('*'));
    let is_notice =
        |line: &&&str| [" Max msg size in UD", " Changing to this MTU"].iter().any(|notice| line.starts_with(notice));
    let mut lines = Vec::<String>::new();
    for line in banner.chain(all.iter().skip(title - 1)).filter(|line| !is_notice(line)) {
        let is_figure =
            |word: &str| word.starts_with("0x") || word.trim_end_matches([',', '[', 'B', ']']).parse::<f64>().is_ok();
        let line = line.split("\t\tLock-free").next().unwrap();
        // A figure is padded to a width, so the spaces behind it vary with it.
        let (mut masked, mut follows_figure) = (String::new(), false);
        for piece in line.split_inclusive([' ', '\t', '=']) {
            let word = piece.trim_end();
            match word {
                _ if piece == " " && follows_figure => continue,
                _ if is_figure(word) => masked += &format!("#{}", piece[word.len()..].trim_end_matches(' ')),
                _ => masked += piece,
            }
            follows_figure = is_figure(word);
        }
        lines.push(match masked {
            _ if advice.iter().any(|words| line.contains(words)) => "advice".to_owned(),
            _ if line.contains("ibv_wr*") => "ibv_wr".to_owned(),
            masked => masked.replace("[MB/", "[MiB/").replace("\t\t     #", "\t\t   #"),
        });
    }
    // The lists of -H differ in length.
    lines.dedup_by(|next, kept| next == kept && next == "##");
    lines
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn both_roles_against_the_stock_programs() {
    let wanted = env::var("PERFTEST_CASES").ok();
    let (mut count, mut differences) = (0, Vec::new());
    for (mode, allowed, always) in MODES {
        for test in TESTS {
            let is_in = |list: &str| list.split_whitespace().any(|part| test.contains(part));
            let small =
                if test.contains("_bw") && !test.contains("atomic") && !mode.contains("-a") { "-s 1024" } else { "" };
            let (options, ours) = (format!("{mode} {small}"), format!("{BINARY} ib_{test}"));
            let case = format!("{test} {options}");
            if !wanted.as_ref().map_or(is_in(always), |words| is_in(allowed) && case.contains(words)) {
                continue;
            }
            let [our_server, stock_client] = meet(&ours, &stock(test), &options);
            let [stock_server, our_client] = meet(&stock(test), &ours, &options);
            for (ours, theirs) in [(&our_server, &stock_server), (&our_client, &stock_client)] {
                // Size and count, or only the size where a timer sets the count.
                let counts = |ran: &Ran| -> Vec<Vec<f64>> {
                    let rows = rows(&ran.out).into_iter().filter(|row| row.len() > 3);
                    rows.map(|row| row[..if mode.contains("-D") { 1 } else { 2 }].to_vec()).collect()
                };
                let mut lines = layout(&ours.out)
                    .into_iter()
                    .chain(["end".into()])
                    .zip(layout(&theirs.out).into_iter().chain(["end".into()]));
                let other_line =
                    lines.find(|(ours, theirs)| ours != theirs).filter(|_| env::var_os("PERFTEST_DIR").is_none());
                if other_line.is_some() || counts(ours) != counts(theirs) || !ours.err.is_empty() {
                    differences.push(format!("{case}: {other_line:?}\n{}{}{}", ours.err, ours.out, theirs.out));
                }
            }
            assert!(!rows(&(our_client.out + &our_server.out)).is_empty(), "{case}");
            count += 1;
            writeln!(std::io::stderr(), "both roles: {case}").unwrap();
        }
    }
    assert!(count > 0, "PERFTEST_CASES matches no case");
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn two_of_ours_run_what_perftest_cannot() {
    for (test, options) in [
        ("send_bw", "-R -n 9 -s 100"),
        ("write_bw", "-n 40 -s 999 --data_validation"),
        ("write_lat", "-n 9 --write_with_imm -U"),
    ] {
        let ours = format!("{BINARY} ib_{test}");
        let [server, client] = meet(&ours, &ours, options);
        assert_eq!(rows(&server.out).pop().unwrap()[..2], rows(&client.out).pop().unwrap()[..2]);
    }
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn an_endless_receiver_prints_rows_until_its_stock_client_is_killed() {
    let options = "--run_infinitely -D 1 -s 1024";
    let server = OneShot::start(&format!("{BINARY} ib_send_bw {options}"));
    shell(&format!(
        "timeout 5 {} {options} -F -d {} -p {} {} || true",
        stock("send_bw"),
        SITE.client_device,
        server.port,
        SITE.address
    ));
    let server = server.finish();
    assert!(rows(&server.out).iter().filter(|row| row[3] > 0.0).count() >= 2, "{}", server.out);
    server.fails_with(1, &["lost the peer"]);
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn superbench_reads_its_latency_and_rpma_retries_over_rdma_cm() {
    let ours = format!("{BINARY} ib_write_lat");
    let [_, client] = meet(&ours, &ours, "-n 5000");
    let row = rows(&client.out).pop().unwrap();
    assert!(!client.out.contains("BW") && row.len() == 9 && row[1] == 5000.0 && row[2] <= row[5] && row[5] <= row[3]);
    run(&format!("ib_read_bw -R -d {} -p {} {}", SITE.client_device, fresh_port(), SITE.address))
        .fails_with(1, &["Unable to perform rdma_client function"]);
}

/// The program in `cm_pipe.c`.
struct CmPipe(Child);

impl Channel for CmPipe {
    fn send(&mut self, message: &[u8]) {
        self.0
            .stdin
            .as_mut()
            .unwrap()
            .write_all(&[&(message.len() as u16).to_ne_bytes()[..], message].concat())
            .unwrap();
    }

    fn receive(&mut self, len: usize) -> Vec<u8> {
        self.send(&[]);
        let (out, mut sent_len, mut message) = (self.0.stdout.as_mut().unwrap(), [0; 2], vec![0; len]);
        out.read_exact(&mut sent_len).unwrap();
        assert_eq!(usize::from(u16::from_ne_bytes(sent_len)), len);
        out.read_exact(&mut message).unwrap();
        message
    }
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn scripted_peers_of_6_28_and_6_29_over_rdma_cm() {
    lab_only!();
    shell("cc -o /tmp/cm_pipe tests/lab/cm_pipe.c -lrdmacm -libverbs");
    let pipe = |role: &str, port: u16| {
        let mut pipe = Command::new("/tmp/cm_pipe");
        CmPipe(
            pipe.args([role, &SITE.address, &port.to_string()])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    };
    let gid = |last: u8| std::net::Ipv4Addr::new(192, 0, 2, last).to_ipv6_mapped().octets();
    for (version, gid_offset, speaks_first) in
        [("6.28", 32, true), ("6.29", 40, true), ("6.28", 32, false), ("6.29", 40, false)]
    {
        let (theirs, ours) = if speaks_first { (2, 1) } else { (1, 2) };
        let mut keys = [0u32, 1, 0x12a, 7, 9, 0, 0, 4096].map(u32::to_be_bytes).concat();
        keys.resize(gid_offset, 0);
        keys.extend([&gid(theirs)[..], &[0; 8]].concat());
        let mut record = scripted::negotiation(320);
        record[63] = 1;
        let script = scripted::script(version, (version == "6.28").then_some(record), &keys);
        let (heard, ran): (_, Ran) = if speaks_first {
            let server = OneShot::start(&format!("{BINARY} ib_write_bw -z"));
            (scripted::play(&mut pipe("connect", server.port), &script, true), server.finish())
        } else {
            let port = fresh_port();
            let mut listener = pipe("listen", port);
            listener.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            let line = format!("ib_write_bw -z --reversed -d {} -p {port} {}", SITE.client_device, SITE.address);
            let client = command(&line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            (scripted::play(&mut listener, &script, false), client.wait_with_output().unwrap().into())
        };
        assert_eq!((ran.code, rows(&ran.out)), (0, vec![vec![65536.0, 5000.0, 1200.0, 1000.0, 0.016]]), "{}", ran.err);
        assert_eq!(heard.last().unwrap()[gid_offset..gid_offset + 16], gid(ours));
        assert!(ran.out.contains(&format!(
            "QPN 0x012a PSN 0x0007\n GID: 00:00:00:00:00:00:00:00:00:00:255:255:192:00:02:0{theirs}"
        )));
    }
}
