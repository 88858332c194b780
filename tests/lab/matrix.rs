//! Verb by transport by mode: ours against ours, and our client against the stock server.

use serde_json::Value;

use crate::{
    site::{OneShot, Ours, SITE, UNCALIBRATED, client_line, lab_only, once_calibrated, shell},
    support::{Ran, number, run},
};

const COUNT: u64 = 40;

/// A test, its options, how many streams of `COUNT` messages that makes, and whether perftest can be the server.
const CASES: &[(&str, &str, u64, bool)] = &[
    ("write-bw", "-s 5000", 1, true),
    ("read-bw", "-s 5000", 1, true),
    ("send-bw", "-s 5000", 1, true),
    ("atomic-bw", "-q 3", 3, true),
    ("write-lat", "", 1, true),
    ("read-lat", "", 1, true),
    ("send-lat", "", 1, true),
    ("atomic-lat", "", 1, true),
    ("write-bw", "-s 64 -c UC", 1, true),
    ("send-bw", "-s 64 -c UC -q 2", 2, true),
    ("send-bw", "-s 64 -c UD", 1, true),
    ("write-lat", "-c UC", 1, true),
    ("send-lat", "-c UC", 1, true),
    ("send-lat", "-c UD", 1, true),
    ("write-bw", "-s 64 -b -q 2", 4, true),
    ("read-bw", "-s 64 -b -o 2", 2, true),
    ("send-bw", "-s 64 -b -c UD", 2, true),
    ("atomic-bw", "-b -A CMP_AND_SWAP", 2, true),
    ("write-bw", "-s 64 --reversed", 1, true),
    ("send-bw", "-s 64 --reversed", 1, true),
    ("read-lat", "--reversed", 1, false),
    ("write-bw", "-s 64 -R -T 4 -q 2", 2, true),
    ("read-lat", "-R", 1, true),
    ("send-bw", "-s 64 -R -c UD", 1, true),
    ("send-lat", "-R -c UD", 1, true),
    ("send-bw", "-s 64 -z", 1, true),
    ("send-bw", "-s 64 --use-srq -q 2", 2, true),
    ("send-lat", "-e", 1, false),
    ("read-bw", "-s 64 -e -X 1", 1, true),
    ("send-bw", "-s 64 -b -e -q 16", 32, false),
    ("write-bw", "-s 64 -l 8 -I 64 --mr_per_qp -q 2", 2, true),
    ("send-bw", "-s 64 -l 8 --recv_post_list 4 --use_old_post_send", 1, true),
    ("write-bw", "-s 64 --write_with_imm -b", 2, false),
    ("write-lat", "--write_with_imm -e", 1, false),
    ("send-bw", "-s 64 --send_with_imm", 1, false),
    ("write-bw", "-s 64 --threads 2 -q 3", 3, false),
    ("write-bw", "-s 3000 -m 512 -u 16 --tclass 32 --flow_label 7 -S 0", 1, true),
];

#[track_caller]
fn assert_counted(result: &Value, streams: u64, case: &str) {
    assert_eq!(result["messages"], streams * COUNT, "{case}: {result}");
    assert!(number(&result["gbps"]) > 0.0, "{case}: {result}");
}

/// Our client's output and the stock server's.
fn against_stock(test: &str, options: &str) -> [Ran; 2] {
    once_calibrated(|| {
        let server = OneShot::start(&format!("ib_{} {options}", test.replace('-', "_")));
        let client = run(&client_line(server.port, &format!("{test} {options} --json")));
        let server = server.finish();
        ((client.code, server.code) == (0, 0) || !server.err.contains(UNCALIBRATED)).then_some([client, server])
    })
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn ours_against_ours() {
    let ours = Ours::serve();
    for (test, options, streams, _) in CASES {
        let case = format!("{test} {options} -n {COUNT}");
        println!("{case}");
        let result = ours.run(&case).result();
        assert_counted(&result, *streams, &case);
        if test.starts_with("atomic") && !options.contains("SWAP") {
            assert_eq!(result["atomic_sum"], streams * COUNT, "{case}");
        }
    }
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn ours_against_the_stock_server() {
    for (test, options, streams, _) in CASES.iter().filter(|(.., stock_can)| *stock_can) {
        let case = format!("{test} {options} -n {COUNT}");
        println!("{case}");
        let [ran, server] = against_stock(test, &format!("{options} -n {COUNT}"));
        assert_eq!(server.code, 0, "{case}: {}{}{}", server.out, server.err, ran.err);
        assert_counted(&ran.result(), *streams, &case);
        assert_eq!(ran.lines("start")[0]["peer_program"], "perftest");
    }
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn the_bytes_arrive() {
    let ours = Ours::serve();
    for test in
        ["write-bw -q 2 -b", "read-bw", "send-bw --use-srq", "send-bw -c UD", "write-lat", "send-lat", "read-lat"]
    {
        assert_eq!(ours.run(&format!("{test} -s 1001 -n 60 --verify")).result()["verified"], true, "{test}");
    }
    assert_eq!(ours.run("atomic-bw -n 200 --verify").result()["verified"], true);
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn a_count_that_fits_no_queue_is_exact_over_rdma_cm() {
    assert_eq!(Ours::serve().run("read-bw -R -s 1024 -n 10000 -q 5 -t 12").result()["messages"], 50_000);
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn a_sweep_and_a_timed_run_follow_the_stock_script() {
    let [ran, server] = against_stock("send-bw", "-c UD -a -n 5");
    assert_eq!((ran.lines("result").len() >= 10, server.code), (true, 0));
    let [ran, server] = against_stock("write-bw", "-D 1 -s 1024");
    assert!(server.out.contains(&format!(" {} ", ran.result()["messages"])));
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn the_udapl_style_pair_of_the_manual() {
    let ours = Ours::serve();
    let throughput = run(&ours.line("write-bw -R -D 2.2 -s 4K --plain")).out;
    assert!(
        throughput.lines().filter(|line| line.contains(" s ") && line.contains("b/s")).count() >= 2,
        "{throughput}"
    );
    for waiting in ["", "-e"] {
        assert!(
            run(&ours.line(&format!("send-lat -R -n 50 --plain {waiting}")))
                .out
                .contains("half round trip, 50 samples")
        );
    }
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn devices_and_gids_follow_the_route_and_the_fast_paths_are_used() {
    lab_only!();
    let (_server, port) = crate::support::Background::server("--bind ::");
    for (host, device, gid) in [("192.0.2.1", "rxe_b", 1), ("2001:db8::2", "rxe_a", 2)] {
        let ran = run(&format!("run write-bw {host} -p {port} -n 5 --json"));
        let (start, result) = (&ran.lines("start")[0], ran.result());
        assert_eq!((&result["device"], &start["peer"]["endpoints"][0]["gid_index"]), (&device.into(), &gid.into()));
        let features = &start["here"]["engines"][0]["features"];
        assert_eq!((&features["extended_posts"], &features["extended_polls"]), (&true.into(), &true.into()));
    }
    let both = run("run write-bw -d rxe_a,rxe_b --peer-device rxe_b,rxe_a -n 5 --json");
    assert_eq!(both.lines("part").iter().filter(|part| part["part"] == "port").count(), 2);
}

#[test]
#[ignore = "on_real_verbs runs it"]
fn huge_pages_are_used_or_asked_for() {
    lab_only!();
    let line = format!("run write-bw -d {} -n 5 --use_hugepages --json", SITE.client_device);
    run(&line).fails_with(1, &["huge pages", "vm.nr_hugepages"]);
    shell("echo 4 > /proc/sys/vm/nr_hugepages");
    assert_eq!(run(&line).result()["messages"], 5);
}
