//! Plays bytes as a stock server's answers.

use std::{
    io::Write,
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::Arc,
};

use super::{
    Line, Manner, Stock, Wire,
    records::{Format, Record},
    report,
};
use crate::{
    engine::{
        endpoint::{Endpoint, Site},
        keys::Keys,
        loops::PeerKind,
        plan::{Plan, Side},
    },
    failure::Result,
    peer::{Target, fuzz::segment, greeting},
    timeline::{
        event::Event,
        measurement::{Extremes, Measurement},
        segment::End,
    },
};

/// The preamble, the options of 6.28, one QP's keys and the report.
async fn follow(mut line: Line, has_gid: bool) -> Result<Vec<Event>> {
    let (plan, mut site) = (Plan::default(), Site::default());
    site.endpoints.push(Endpoint { gid_index: has_gid.then_some(0), ..Endpoint::default() });
    let version = Stock::admit(&line.exchange(&greeting::CONTROL).await?, &Target::default(), &plan)?;
    let mut stock = Stock::open(line, version, Manner::default(), &plan, &site).await?;
    if stock.negotiates {
        stock.negotiate(&plan, 1).await?;
    }
    stock.trade_keys(&[Keys::blank(1)]).await?;
    let mut fields = Vec::new();
    while let (Ok(field), ..9) = (stock.line.exchange(&[0; 8]).await, fields.len()) {
        fields.push(field);
    }
    let Some((size, theirs)) = report::decode(&fields) else { return Ok(Vec::new()) };
    let segment = segment(Plan { size, ..plan }, Side::Server, End::default(), PeerKind::Perftest);
    let result = Measurement::new(segment.clone(), &[Default::default()], &theirs, Extremes::default(), true);
    Ok(vec![Event::Began(segment), Event::Ended(Arc::new(result))])
}

pub fn conversation(bytes: &[u8]) -> std::io::Result<Vec<Event>> {
    // These come only over rdma_cm.
    for format in [32, 40].map(|gid_offset| Format::Binary { gid_offset, gid_index: 0 }) {
        let record = Record::decode(bytes, format);
        assert_eq!(record.and_then(|record| Record::decode(&record.encode(format), format)), record);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut events = Vec::new();
    for has_gid in [false, true] {
        let (ours, mut theirs) = UnixStream::pair()?;
        theirs.write_all(&bytes[..bytes.len().min(4096)])?;
        theirs.shutdown(Shutdown::Write).and(ours.set_nonblocking(true))?;
        let _inside = runtime.enter();
        let wire = Wire::Tcp(tokio::net::TcpStream::from_std(OwnedFd::from(ours).into())?);
        events.extend(runtime.block_on(follow(Line { wire, side: Side::Client }, has_gid)).unwrap_or_default());
    }
    Ok(events)
}
