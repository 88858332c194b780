//! The rules on synthetic histories, since most of these counters need a real adapter.

use std::time::Duration;

use super::*;
use crate::{
    counters::{
        adapter::{Adapter, PcieLink},
        catalogue::Severity::{self, *},
        port::PortReading,
    },
    engine::plan::{Plan, Rate, Test},
    timeline::{
        event::{
            Reading,
            Whose::{self, *},
        },
        segment::Segment,
        synthetic::{self, Player},
    },
};

/// Three seconds of a test between two 100 Gb/s RoCE ports.
struct History {
    segment: Segment,
    gbps: f64,
    /// The share of its time that the engine waits.
    waiting: f64,
    ports: [PortReading; 2],
}

impl History {
    fn healthy() -> Self {
        let port = synthetic::port(&[
            ("counters/port_xmit_packets", 1000),
            ("counters/port_rcv_packets", 1000),
            ("ethtool/rx_prio3_pause", 0),
        ]);
        Self {
            segment: (*synthetic::segment(0, Plan::default(), None)).clone(),
            gbps: 97.0,
            waiting: 0.9,
            ports: [port.clone(), port],
        }
    }

    fn at(gbps: f64) -> Self {
        Self { gbps, ..Self::healthy() }
    }

    fn rising(mut self, whose: Whose, rises: &[(&str, u64)]) -> Self {
        self.ports[whose as usize].counters.extend(synthetic::port(rises).counters);
        self
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn adapter(&mut self, whose: Whose) -> &mut Adapter {
        Arc::make_mut(&mut self.ports[whose as usize].adapter)
    }

    fn events(self) -> Vec<Event> {
        let (mut analyst, mut events) = (Analyst::default(), Vec::new());
        let mut player = Player::new(|entry| events.extend(analyst.take(&entry)));
        let per_second = self.gbps * 1e9 / 8.0 / f64::from(self.segment.plan.size);
        player.send(Event::Began(Arc::new(self.segment)));
        for tenth in 1..=30 {
            player.at = Duration::from_millis(tenth * 100);
            let (elapsed_ns, seconds) = (tenth * 100_000_000, tenth as f64 / 10.0);
            let latency = (0..1000).map(|n| if n < 5 { 90_000 } else { 2000 }).collect();
            player.send(Event::Reading(Reading {
                elapsed_ns,
                messages: (per_second * seconds) as u64,
                waited_ns: (self.waiting * seconds * 1e9) as u64,
                latency,
                latency_since_ns: None,
            }));
            Whose::BOTH
                .into_iter()
                .filter(|_| tenth % 5 == 0)
                .for_each(|whose| player.observe(whose, self.ports[whose as usize].clone()));
        }
        events
    }

    fn findings(self) -> Vec<Arc<Finding>> {
        self.events()
            .into_iter()
            .filter_map(|event| if let Event::Found(finding) = event { Some(finding) } else { None })
            .collect()
    }

    #[track_caller]
    fn finds(self, id: &str, severity: Severity, whose: Whose, phrase: &str) {
        let findings = self.findings();
        let is_it = |finding: &Arc<Finding>| {
            (&*finding.id, finding.severity, finding.subject.whose) == (id, severity, whose)
                && format!("{finding:?}").contains(phrase)
        };
        assert!(
            findings.iter().any(is_it) && findings.iter().all(|finding| !finding.next_step.is_empty()),
            "{findings:#?}"
        );
    }

    fn ceiling_gbps(self) -> f64 {
        let ceiling = self
            .events()
            .into_iter()
            .rev()
            .find_map(|event| if let Event::Ceiling(ceiling) = event { Some(ceiling) } else { None });
        (ceiling.unwrap().bits_per_second / 1e8).round() / 10.0
    }
}

const GEN3_X8: PcieLink = PcieLink { gigatransfers: 8.0, lanes: 8 };
const SILENT: [(&str, u64); 1] = [("counters/port_rcv_packets", 0)];

#[test]
fn a_healthy_link_and_a_slowly_paced_one_have_no_finding() {
    assert_eq!(History::healthy().findings(), []);
    let paced = History::at(0.0)
        .rising(Here, &SILENT)
        .with(|history| history.segment.plan.rate = Some(Rate::MessagesPerSecond(0.1)));
    assert_eq!(paced.findings(), []);
}

#[test]
fn the_ceiling_follows_framing_mtu_size_encoding_and_pcie() {
    assert_eq!(History::healthy().ceiling_gbps(), 98.0);
    assert_eq!(
        History::healthy().with(|history| history.segment.peer.endpoints[0].mtu = Some(1024)).ceiling_gbps(),
        92.6
    );
    assert_eq!(History::healthy().with(|history| history.segment.plan.size = 64).ceiling_gbps(), 39.5);
    assert_eq!(History::healthy().with(|history| history.adapter(Peer).pcie = Some(GEN3_X8)).ceiling_gbps(), 57.6);
    let qdr = History::healthy().with(|history| {
        history.segment.here.endpoints[0].kind = "InfiniBand".into();
        (history.ports[0].rate_gbps, history.adapter(Here).signalling) = (Some(40.0), Some("4X QDR".into()));
    });
    assert_eq!(qdr.ceiling_gbps(), 31.8);
}

#[test]
fn link_faults() {
    let state = |state: &str| History::healthy().with(|history| history.ports[1].state = Some(state.into()));
    state("down").finds("link-down", Crit, Peer, "no signal");
    state("down").with(|history| history.adapter(Peer).physical_state = Some("Disabled".into())).finds(
        "link-down",
        Crit,
        Peer,
        "disabled",
    );
    state("init").finds("no-subnet-manager", Crit, Peer, "opensm");
    History::healthy().rising(Here, &[("counters/link_downed", 1)]).finds("link-down", Crit, Here, "came back");
    History::healthy().with(|history| history.adapter(Here).signalling = Some("1X EDR".into())).finds(
        "link-degraded",
        Note,
        Here,
        "one lane",
    );
    History::at(60.0).rising(Peer, &[("counters/symbol_error", 4)]).finds(
        "physical-errors",
        Warn,
        Peer,
        "symbol_error +4",
    );
    History::at(60.0).rising(Peer, &[("counters/port_rcv_remote_physical_errors", 4)]).finds(
        "physical-errors",
        Warn,
        Peer,
        "ibqueryerrors",
    );
    History::healthy().rising(Here, &[("hw_counters/req_remote_access_errors", 1)]).finds(
        "error-counter",
        Crit,
        Here,
        "refused access",
    );
}

#[test]
fn loss_and_back_pressure() {
    let lossy = || History::at(60.0).rising(Here, &[("hw_counters/packet_seq_err", 38)]);
    lossy().finds("packet-loss", Warn, Peer, "PFC is probably off");
    lossy().rising(Peer, &[("ethtool/rx_crc_errors_phy", 9)]).finds("packet-loss", Warn, Peer, "damages");
    lossy().with(|history| Whose::BOTH.into_iter().for_each(|whose| history.adapter(whose).link_layer = None)).finds(
        "packet-loss",
        Warn,
        Peer,
        "load balancing",
    );
    History::at(60.0).rising(Here, &[("hw_counters/implied_nak_seq_err", 3)]).finds(
        "packet-loss",
        Warn,
        Here,
        "toward here",
    );
    History::at(60.0).rising(Here, &[("hw_counters/rnr_nak_retry_err", 50)]).finds(
        "receiver-not-ready",
        Warn,
        Peer,
        "-r",
    );
    History::at(60.0).rising(Here, &[("counters/port_xmit_wait", 9999)]).finds("congestion", Note, Here, "holds");
    History::at(60.0).rising(Here, &[("hw_counters/rp_cnp_handled", 99)]).finds("congestion", Note, Here, "throttling");
    History::at(60.0)
        .rising(Peer, &[("ethtool/tx_prio3_pause", 99), ("ethtool/outbound_pci_stalled_wr_events", 1)])
        .finds("slow-host", Warn, Peer, "PCIe");
}

#[test]
fn silence_lists_only_the_causes_that_are_left_open() {
    let message = |history: History| {
        history
            .rising(Here, &SILENT)
            .findings()
            .into_iter()
            .find(|finding| &*finding.id == "no-response")
            .unwrap()
            .message
            .clone()
    };
    let closed = message(History::at(0.0).rising(Peer, &SILENT).with(|history| history.segment.plan.size = 64));
    assert!(closed.contains("4791") && closed.contains("GIDs") && !closed.contains("MTU"), "{closed}");
    let narrow = message(History::at(0.0).rising(Peer, &[("counters/port_xmit_packets", 0)]));
    assert!(narrow.contains("MTU") && !narrow.contains("4791") && !narrow.contains("GIDs"), "{narrow}");
    let mixed = History::at(0.0).with(|history| {
        (history.segment.here.endpoints[0].gid, history.segment.peer.endpoints[0].gid) =
            ("::ffff:192.0.2.2".parse().ok(), "::ffff:192.0.2.1".parse().ok());
        history.segment.peer.endpoints[0].kind = "RoCE v1".into();
    });
    mixed.finds("wrong-gid", Crit, Peer, "v1");
}

#[test]
fn limits_of_the_rate() {
    let narrow = History::at(56.0).with(|history| {
        (history.adapter(Peer).pcie, history.adapter(Peer).pcie_most) =
            (Some(GEN3_X8), Some(PcieLink { lanes: 16, ..GEN3_X8 }))
    });
    narrow.finds("pcie-limit", Warn, Peer, "8 GT/s x16");
    History::at(92.0).with(|history| history.segment.peer.endpoints[0].mtu = Some(1024)).finds(
        "small-mtu",
        Note,
        Peer,
        "4200",
    );
    let far = History::at(60.0).with(|history| {
        (history.adapter(Here).numa_node, history.adapter(Here).local_cores) = (Some(1), Some("8-15".into()))
    });
    far.finds("numa-remote", Warn, Here, "core 3");
    let small = || History::at(4.0).with(|history| history.segment.plan.size = 64);
    small().with(|history| history.waiting = 0.01).finds("cpu-bound", Note, Here, "-l");
    small().finds("message-rate", Note, Here, "packet rate");
    History::at(40.0).with(|history| history.segment.plan.tx_depth = 1).finds(
        "shallow-queue",
        Note,
        Here,
        "64 KiB in flight",
    );
    History::at(40.0).finds("below-ceiling", Info, Here, "41% of the ceiling");
    History::healthy().rising(Here, &[("counters/port_xmit_packets", 0), SILENT[0]]).finds(
        "idle-counters",
        Note,
        Here,
        "stand still",
    );
    History::at(0.01).with(|history| history.segment.plan = Plan::new(Test::ReadLat)).finds(
        "latency-tail",
        Note,
        Here,
        "governor",
    );
}

#[test]
fn a_finding_is_told_once_and_ends_when_its_evidence_does() {
    let (mut analyst, mut events) = (Analyst::default(), Vec::new());
    Player::new(|entry| events.extend(analyst.take(&entry))).play(synthetic::segment(0, Plan::default(), None), 200);
    events.retain(|event| !matches!(event, Event::Ceiling(_)));
    assert!(
        matches!(&events[..], [Event::Found(found), Event::Cleared(cleared)] if found == cleared && &*found.id == "packet-loss"),
        "{events:#?}"
    );
}
