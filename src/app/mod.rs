//! The command line and the console. This module alone knows all the parts.

mod cli;
mod conductor;
mod console;
mod devices;
mod doctor;
mod hub;
mod knob;
mod options;
mod probe;
mod profile;
mod request;
mod settings;
mod signals;
mod watch;

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
    time::Duration,
};

use clap::ArgMatches;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::{
    cli::{Action, Cli, Output, ServeOptions},
    conductor::Steer,
    console::Opening,
    settings::Settings,
    signals::Endings,
};
use crate::{
    engine::{placement::Placement, plan::Length, verbs},
    failure::{Failure, Result},
    peer::{Server, ServerConfig, Token},
    report::{Format, Reporter, inventory},
    timeline::event::{Entries, Event, Feed, NoticeKind},
};

const USUAL_INTERVAL: Duration = Duration::from_secs(1);
const UNATTENDED_LENGTH: Duration = Duration::from_secs(5);

/// Runs the program with this process's arguments.
pub fn main() -> ExitCode {
    let (cli, matches) = cli::parse();
    // Each TCP lane takes descriptors, and each region locks memory.
    for resource in [Resource::Nofile, Resource::Memlock] {
        let most = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: most, maximum: most });
    }
    // Output stays on this thread and all else goes to the worker, so a blocked terminal stops no test.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).thread_name("control").enable_all().build();
    let ended = runtime.map_err(system_failure).and_then(|runtime| {
        let ended = runtime.block_on(dispatch(&cli, &matches));
        runtime.shutdown_background();
        ended
    });
    ExitCode::from(ended.unwrap_or_else(|failure| {
        let _ =
            Reporter::new(cli.output.format(), Duration::MAX).failure(&failure, &mut io::stdout(), &mut io::stderr());
        failure.exit_code()
    }))
}

fn system_failure(error: io::Error) -> Failure {
    Failure::setup(
        format!("the system refused: {error}"),
        "Check the terminal, the output's destination and `ulimit -a`.",
    )
}

impl Output {
    fn format(&self) -> Format {
        if self.json { Format::Json } else { Format::Plain }
    }

    fn wants_console(&self) -> bool {
        let is_capable = std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        !self.json && !self.plain && is_capable && io::stdout().is_terminal() && io::stdin().is_terminal()
    }

    fn reporter(&self, period: Option<Duration>) -> Reporter {
        Reporter::new(self.format(), self.interval.or(period).unwrap_or(USUAL_INTERVAL)).with_counters(&self.counters)
    }
}

/// Returns the exit code.
async fn dispatch(cli: &Cli, matches: &ArgMatches) -> Result<u8> {
    let (output, (feed, entries)) = (&cli.output, hub::start());
    let profile = cli.profile.as_deref().map(profile::load).transpose()?;
    if profile.is_some() && !matches!(cli.command, None | Some(Action::Run(_))) {
        return Err(Failure::usage(
            "--profile describes a test",
            "Give it to `rdmascope run`, or to `rdmascope` alone.",
        ));
    }
    match &cli.command {
        None if output.wants_console() => {
            console::show(Opening::Form(profile.unwrap_or_default()), output, feed, entries).await
        }
        None => Err(Failure::usage(
            "the console needs a terminal",
            "Name a command, such as `rdmascope run write-bw`; see --help.",
        )),
        Some(Action::Devices) => {
            let ports = devices::inventory(&output.sysfs_root);
            finish_writing(io::stdout().write_all(inventory::listing(&ports, output.format()).as_bytes()))
        }
        Some(Action::Doctor(options)) => {
            let checkup = doctor::examine(options, &output.sysfs_root).await?;
            finish_writing(io::stdout().write_all(checkup.text(output.format()).as_bytes()))?;
            checkup.failure.clone().map_or(Ok(checkup.is_critical().into()), Err)
        }
        Some(Action::Watch(options)) => {
            let wheel =
                watch::start(options, &output.sysfs_root, output.interval.unwrap_or(USUAL_INTERVAL), feed.clone())?;
            if output.wants_console() && options.count.is_none() {
                console::show(Opening::Watching(wheel), output, feed, entries).await
            } else {
                print(output.reporter(None), entries, Some(wheel)).await
            }
        }
        Some(Action::Serve(options)) => {
            let _server = serve(options, output, feed.clone())?;
            if output.wants_console() {
                console::show(Opening::Serving, output, feed, entries).await
            } else {
                print(output.reporter(None), entries, None).await
            }
        }
        Some(Action::Run(_)) => {
            let typed = matches.subcommand().map(|(_, matches)| Settings::typed_in(matches)).unwrap_or_default();
            let settings = typed.over(profile.unwrap_or_default());
            let request = settings.request(&output.sysfs_root)?;
            if output.wants_console() {
                return console::show(Opening::Run(settings), output, feed, entries).await;
            }
            let reporter = output.reporter(request.report_period).with_peak(request.shows_peak);
            print(reporter, entries, Some(conductor::start(request, Length::of(UNATTENDED_LENGTH), feed))).await
        }
    }
}

/// Serves until the returned set is dropped.
fn serve(options: &ServeOptions, output: &Output, feed: Feed) -> Result<tokio::task::JoinSet<()>> {
    let placement = Placement {
        devices: request::device_list(options.devices.as_deref()),
        port: options.ib_port,
        gid_index: options.gid_index,
        cores: options.core.clone().map(|cores| cores.0).unwrap_or_default(),
        sysfs: output.sysfs_root.clone(),
        ..Placement::default()
    };
    for device in placement.devices.iter().filter(|device| &***device != "tcp") {
        verbs::survey(device)?;
    }
    let token = options.token_file.as_deref().map(Token::read).transpose()?;
    let audience = if token.is_some() { "clients that have the token" } else { "anyone who can reach it" };
    let server = Server::bind(
        options.bind,
        options.port,
        ServerConfig { placement, permissions: options.permit.clone(), token },
    )?;
    let port = server.address().map_err(system_failure)?.port();
    let place = options.bind.map_or("every address".to_owned(), |address| address.to_string());
    feed.notice(NoticeKind::Listening, format!("Listening on port {port} of {place}, for {audience}."));
    let mut tasks = tokio::task::JoinSet::new();
    tasks.spawn(server.serve(feed));
    Ok(tasks)
}

/// A reader that has left, as `head` does, is no failure.
fn finish_writing(written: io::Result<()>) -> Result<u8> {
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(system_failure(error)),
        _ => Ok(0),
    }
}

/// Prints events until the run has finished or, for a server, until a signal.
async fn print(mut reporter: Reporter, mut entries: Entries, wheel: Option<conductor::Wheel>) -> Result<u8> {
    let (mut endings, mut code, mut written) = (Endings::listen().map_err(system_failure)?, 0, Ok(()));
    let stop = || wheel.as_ref().is_some_and(|wheel| wheel.send(Steer::Stop).is_ok());
    let is_server = wheel.is_none();
    loop {
        tokio::select! {
            Some(entry) = entries.next() => {
                written = written.and_then(|()| reporter.report(&entry, &mut io::stdout().lock(), &mut io::stderr()));
                match entry.event {
                    Event::Failed(failure) if entry.client == 0 => code = failure.exit_code(),
                    Event::Finished if entry.client == 0 => break,
                    _ if written.is_err() && !stop() && is_server => break,
                    _ => {}
                }
            }
            () = endings.next() => if !stop() { break },
        }
    }
    finish_writing(written).map(|_| code)
}
