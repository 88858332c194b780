//! Starts the server of `serve`, and of a launched agent.

use std::sync::Arc;

use tokio::{sync::watch, task::JoinSet};

use super::{
    cli::{Output, ServeOptions},
    fleet::agent::{Service, Tester},
    request, system_failure,
};
use crate::{
    engine::{accelerator::Vendor, endpoint::is_rdma, placement::Placement, rules::exclude, verbs},
    failure::Result,
    peer::{Server, ServerConfig, Token},
    timeline::event::{Feed, NoticeKind},
};

/// Serves until the returned set is dropped. The receiver tells whether a coordinator has come and gone.
pub fn start(
    options: &ServeOptions,
    token: Option<Token>,
    output: &Output,
    feed: Feed,
) -> Result<(JoinSet<()>, watch::Receiver<Service>)> {
    let placement = Placement {
        devices: request::device_list(options.devices.as_deref()),
        port: options.ib_port,
        gid_index: options.gid_index,
        cores: options.core.clone().map(|cores| cores.0).unwrap_or_default(),
        accelerator: options.device_memory.accelerator()?,
        wrapping: options.keys.wrapping()?,
        sysfs: output.sysfs_root.clone(),
        ..Placement::default()
    };
    if let Some(accelerator) = &placement.accelerator {
        let is_habana = accelerator.vendor == Vendor::Habana;
        exclude(
            (true, "`serve`"),
            &[(is_habana, "--use-hl")],
            "its buffer cannot be cleared, and a stranger could read it",
        )?;
        accelerator.check()?;
    }
    for device in placement.devices.iter().filter(|device| is_rdma(device)) {
        verbs::survey(device)?;
    }
    let (service, watcher) = watch::channel(Service::Awaited);
    let hands = Arc::new(Tester { placement: placement.clone(), token: token.clone(), service });
    let audience = if token.is_some() { "clients that have the token" } else { "anyone who can reach it" };
    let server = Server::bind(
        options.bind,
        options.port,
        ServerConfig {
            placement,
            permissions: options.permit.clone(),
            token,
            hands: Some(hands),
            ..ServerConfig::default()
        },
    )?;
    let port = server.address().map_err(system_failure)?.port();
    let place = options.bind.map_or("every address".to_owned(), |address| address.to_string());
    feed.notice(NoticeKind::Listening, format!("Listening on port {port} of {place}, for {audience}."));
    let mut tasks = JoinSet::new();
    tasks.spawn(server.serve(feed));
    Ok((tasks, watcher))
}
