//! perftest's options that are recognised only to be refused with a reason.

/// A reason, and its options: the long name, with `=` where it takes a value, after the short one where there is one.
const GROUPS: &[(&str, &str)] = &[
    (
        "this build has no GPU or accelerator memory, and never measures host memory in its place",
        "use-cuda= use-cuda-bus-id= use-cuda-dmabuf cuda-mem-type= use-cuda-pcie-mapping use-data-direct use-rocm= \
         use-rocm-dmabuf use-neuron= use-neuron-dmabuf use-hl= use-mlu= use-mlu-dmabuf use-opencl= opencl-platform-id= \
         gpu-touch= use-musa= use-musa-bus-id= use-musa-dmabuf use-musa-pcie-mapping use-ib-dm-dmabuf=",
    ),
    (
        "it belongs to the raw Ethernet tests",
        "B,source-mac= E,dest-mac= G,use-rss J,dest-ip= j,raw-source-ip= K,dest-port= k,source-port= Y,ethertype= Z,server \
         P,client v,mac-fwd vlan-en vlan-pcp= flows= flows-burst= promiscuous reply-every= sniffer tcp raw-ipv6 raw-mcast \
         local-mac= remote-mac= local-ip= remote-ip= local-port= remote-port= typical-pkt-size=",
    ),
    (
        "this build lacks that feature of the adapter",
        "log-dci-streams= log-active-dci-streams= aes-xts encrypt-on-tx sig-before aes-block-size= data-enc-keys-number= \
         kek-path= credentials-path= data-enc-key-app-path= odp use-null-mr use-ooo congest-type= unsolicited-write ph= \
         tph-mem= cpu-id= sig-offload",
    ),
    ("perftest itself leaves as soon as it meets a peer that gives no version", "dont-xchg-versions"),
];

pub struct Refused {
    pub short: Option<char>,
    pub name: &'static str,
    pub takes_value: bool,
    pub reason: &'static str,
}

pub fn all() -> impl Iterator<Item = Refused> {
    GROUPS.iter().flat_map(|&(reason, options)| {
        options.split_whitespace().map(move |option| {
            let (short, long) =
                option.split_once(',').map_or((None, option), |(short, long)| (short.chars().next(), long));
            Refused { short, name: long.trim_end_matches('='), takes_value: long.ends_with('='), reason }
        })
    })
}
