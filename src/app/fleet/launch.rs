//! Starts an agent on each host through srun, mpirun or ssh, and stops them again.

use std::{process::Stdio, sync::Arc, time::Duration};

use clap::ValueEnum;
use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{agent::READY, hosts::Member};
use crate::{
    peer::Token,
    text::Text,
    timeline::event::{Feed, NoticeKind},
};

/// How long a launcher gets to end by itself, and then again after SIGTERM.
const GRACE: Duration = Duration::from_secs(5);
/// One host that is down keeps srun or mpirun from starting any, so the list is then halved. If this many halvings
/// have brought no agent up, the fault is no single host's.
const BLIND_HALVINGS: u32 = 3;
/// How long a launcher gets to start its first agent.
const PATIENCE: Duration = Duration::from_secs(45);
const MOST_OUTPUT: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Launcher {
    Srun,
    Mpirun,
    Ssh,
}

#[derive(Clone, Debug)]
pub enum Stage {
    Starting,
    /// Some agent that was started along with this host's listens.
    Up(Instant),
    /// Its launcher has ended, and said this.
    Ended(Text),
}

/// How far a launcher got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    NotRun,
    NoAgent,
    Agents,
}

pub struct Job {
    pub launcher: Launcher,
    /// The agent's program and its options, except for the port.
    pub agent: Vec<String>,
}

struct Launch {
    job: Job,
    token: Token,
    members: Vec<(Member, watch::Sender<Stage>)>,
    stop: watch::Receiver<bool>,
    feed: Feed,
}

impl Job {
    pub fn program(&self) -> &'static str {
        ["srun", "mpirun", "ssh"][self.launcher as usize]
    }

    /// Each forwards its standard input to every agent, and lets the others live when one dies.
    fn command(&self, members: &[&Member]) -> Command {
        let (count, names) =
            (members.len(), members.iter().map(|member| &*member.name).collect::<Vec<&str>>().join(","));
        let agent = [&self.agent[..], &[format!("--port={}", members[0].port)]].concat();
        let mut command = Command::new(self.program());
        match self.launcher {
            Launcher::Srun => {
                let share =
                    if std::env::var_os("SLURM_JOB_ID").is_some() { "--overlap --whole" } else { "--exclusive" };
                command.args([format!("--nodelist={names}"), format!("--nodes={count}"), format!("--ntasks={count}")]);
                command.args("--ntasks-per-node=1 --cpu-bind=none --mpi=none --input=all --unbuffered".split(' '));
                command.args("--kill-on-bad-exit=0 --no-kill --wait=0 --immediate=20".split(' '));
                command.args(share.split(' ')).args(agent)
            }
            Launcher::Mpirun => {
                command.args(["--host", &names, "-n", &count.to_string()]);
                command.args("--map-by node --bind-to none --stdin all --enable-recovery".split(' ')).args(agent)
            }
            Launcher::Ssh => {
                // The far end hands the line to a shell.
                let line = shlex::try_join(agent.iter().map(String::as_str)).unwrap_or_default();
                command.args(["-T", "-oBatchMode=yes", "-oConnectTimeout=15", "--", &names, &line])
            }
        };
        // In a group of its own, Ctrl-C does not reach it before the agents have been told.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        command
    }
}

/// Calls `each` for the lines of a stream, and then drains it.
async fn read_lines(stream: Option<impl AsyncRead + Unpin>, mut each: impl FnMut(&str)) {
    let Some(mut stream) = stream else { return };
    let mut lines = BufReader::new((&mut stream).take(MOST_OUTPUT)).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        each(String::from_utf8_lossy(&line).trim());
    }
    let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
}

async fn see_off(child: &mut Child) {
    if timeout(GRACE, child.wait()).await.is_err() {
        let _ = child.id().and_then(|id| Pid::from_raw(id as i32)).map(|pid| kill_process(pid, Signal::TERM));
        if timeout(GRACE, child.wait()).await.is_err() {
            let _ = child.kill().await;
        }
    }
}

impl Launch {
    /// Runs one launcher to its end. Returns how far it got, and what it said.
    async fn attempt(&self, group: &[(Member, watch::Sender<Stage>)]) -> (Reach, String) {
        let members: Vec<&Member> = group.iter().map(|(member, _)| member).collect();
        let mut child = match self.job.command(&members).spawn() {
            Ok(child) => child,
            Err(error) => return (Reach::NotRun, format!("cannot run {}: {error}", self.job.program())),
        };
        let (mut input, out, errors) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        if let Some(input) = &mut input {
            let _ = input.write_all(self.token.line().as_bytes()).await;
        }
        let (mut is_up, mut said, mut stop) = (false, String::new(), self.stop.clone());
        let listen = read_lines(out, |line| {
            if line.ends_with(READY) && !std::mem::replace(&mut is_up, true) {
                group.iter().for_each(|(_, stage)| drop(stage.send_replace(Stage::Up(Instant::now()))));
            }
        });
        let note = read_lines(errors, |line| {
            if said.len() < 400 && line.contains(char::is_alphanumeric) {
                said += &format!(" {line}");
            }
        });
        let reading = async { tokio::join!(listen, note) };
        let stalled = async {
            sleep(PATIENCE).await;
            let is_up = matches!(*group[0].1.borrow(), Stage::Up(_));
            if is_up {
                std::future::pending::<()>().await;
            }
        };
        let mut what = "ended".to_owned();
        let ending = async {
            tokio::select! {
                () = stalled => what = format!("started no agent in {} s", PATIENCE.as_secs()),
                _ = child.wait() => {}
                _ = stop.wait_for(|stop| *stop) => {}
            }
            // An agent leaves when its input closes.
            drop(input);
            see_off(&mut child).await;
        };
        {
            // What the launcher left behind may hold its pipes open, so the reading gets only a moment more.
            let (mut reading, mut ending) = (std::pin::pin!(reading), std::pin::pin!(ending));
            tokio::select! {
                _ = &mut reading => ending.await,
                () = &mut ending => drop(timeout(Duration::from_millis(200), reading).await),
            }
        }
        let reach = if is_up { Reach::Agents } else { Reach::NoAgent };
        (reach, format!("{} {what}:{}", self.job.program(), if said.is_empty() { " it said nothing" } else { &said }))
    }

    async fn start(&self, group: &[(Member, watch::Sender<Stage>)], halvings: u32) {
        let (reach, said) = self.attempt(group).await;
        let is_any_up = self.members.iter().any(|(_, stage)| matches!(*stage.borrow(), Stage::Up(_)));
        let may_be_one_host = reach == Reach::NoAgent && (is_any_up || halvings < BLIND_HALVINGS);
        if !may_be_one_host || group.len() == 1 || *self.stop.borrow() {
            return group.iter().for_each(|(_, stage)| drop(stage.send_replace(Stage::Ended(said.as_str().into()))));
        }
        self.feed.notice(NoticeKind::Note, format!("Trying {} hosts in two halves, since {said}", group.len()));
        let (first, second) = group.split_at(group.len() / 2);
        Box::pin(async { tokio::join!(self.start(first, halvings + 1), self.start(second, halvings + 1)) }).await;
    }
}

/// The launchers that are running.
pub struct Launched {
    pub stages: Vec<watch::Receiver<Stage>>,
    stop: watch::Sender<bool>,
    task: JoinSet<()>,
}

impl Launched {
    pub fn start(job: Job, members: &[Member], token: &Token, feed: Feed) -> Self {
        let (senders, stages): (Vec<_>, _) = members.iter().map(|_| watch::channel(Stage::Starting)).unzip();
        let ((stop, stopped), mut task) = (watch::channel(false), JoinSet::new());
        let members = members.iter().cloned().zip(senders).collect();
        let launch = Arc::new(Launch { job, token: token.clone(), members, stop: stopped, feed });
        task.spawn(async move {
            let at_once = if launch.job.launcher == Launcher::Ssh { 1 } else { launch.members.len() };
            join_all(launch.members.chunks(at_once).map(|group| launch.start(group, 0))).await;
        });
        Self { stages, stop, task }
    }

    pub async fn stop(mut self) {
        self.stop.send_replace(true);
        self.task.join_next().await;
    }
}
