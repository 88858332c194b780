//! The steps around each run, which differ by test, and those that end the conversation.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Stock, line::broken};
use crate::{
    engine::{
        crew::{Crew, Progress},
        meter::{Outcome, Tally},
        plan::{Direction, Length, Plan, Side, Verb},
        ring::Command,
    },
    failure::{Failure, Result},
    peer::traffic::{Readings, Run},
    timeline::measurement::{Figures, Measurement},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Barrier,
    Report,
}

#[derive(Default)]
pub struct Farewell {
    steps: &'static [Step],
    figures: Figures,
    peak_per_second: f64,
}

/// The steps before a run, after it, and after the last run.
fn steps(plan: &Plan, is_sweep: bool) -> [&'static [Step]; 3] {
    use Step::{Barrier as H, Report as R};
    let (both_ways, is_send) = (plan.direction == Direction::Both, plan.test.verb() == Verb::Send);
    match (plan.test.is_latency(), plan.has_arrivals()) {
        (true, true) if is_send => [&[H], &[], &[H]],
        (true, true) => [&[H], &[], &[]],
        (true, false) if plan.test.is_ping_pong() => [&[], &[], &[]],
        (true, false) => [&[], &[], &[H]],
        (false, false) if both_ways => [&[H], if is_sweep { &[H, R] } else { &[R] }, &[H]],
        (false, false) if plan.direction == Direction::In => [&[], &[H, R], &[H]],
        (false, false) => [&[], &[], &[H, R, H]],
        (false, true) if both_ways && is_sweep => [&[H], if is_send { &[R, H] } else { &[H, R] }, &[H]],
        (false, true) if both_ways && plan.length.messages().is_some() => [&[H], &[R], &[H]],
        (false, true) => [&[H], if is_sweep { &[H] } else { &[] }, &[H]],
    }
}

/// What a server's report says that it sent. Its bandwidth is in an unknown unit, but its message rate is not.
fn reported(fields: [[u8; 8]; 5]) -> Option<Outcome> {
    let (messages, millions_per_second) = (u64::from_be_bytes(fields[1]), f64::from_be_bytes(fields[4]));
    let sent =
        Tally { lanes: vec![messages], nanos: (messages as f64 * 1e3 / millions_per_second) as u64, whole: messages };
    (millions_per_second > 0.0).then(|| Outcome { sent, ..Outcome::default() })
}

impl Stock {
    /// Returns the server's own figures, where a report carried them.
    async fn take(&mut self, steps: &[Step], patience: Duration) -> Result<Option<Outcome>> {
        let mut theirs = None;
        for step in steps {
            if *step == Step::Barrier {
                self.line.exchange_within(&self.barrier, patience).await?;
                continue;
            }
            let Farewell { figures, peak_per_second, .. } = self.farewell;
            let per_message =
                f64::from(figures.size) * if self.reports_gbits { 8e-9 } else { 1.0 / f64::from(1 << 20) };
            let per_second = figures.per_second().unwrap_or(0.0);
            let [peak, average, rate] =
                [peak_per_second * per_message, per_second * per_message, per_second / 1e6].map(f64::to_be_bytes);
            let mut fields =
                [u64::from(figures.size).to_be_bytes(), figures.messages.to_be_bytes(), peak, average, rate];
            for field in &mut fields {
                *field = self.line.exchange_within(field, patience).await?.first_chunk().copied().unwrap_or_default();
            }
            theirs = reported(fields);
        }
        Ok(theirs)
    }

    pub async fn run(
        &mut self,
        crew: &mut Crew,
        mut run: Run,
        length: Length,
    ) -> Result<(Measurement, Option<Failure>)> {
        /// A stock server leaves when its own count or timer ends, which may be a moment before ours.
        const GRACE: Duration = Duration::from_secs(1);
        const PATIENCE: Duration = Duration::from_secs(30);
        let segment = run.segment.clone();
        let plan = &segment.plan;
        let [before, after, last] = steps(plan, segment.sweep.is_some());
        self.take(before, PATIENCE).await?;
        crew.start(run.order(length));
        let (mut readings, mut failure, mut left_at, mut was_halted) = (Readings::new(&run), None, None, false);
        let ours = loop {
            tokio::select! {
                progress = crew.progress() => match progress {
                    Progress::Sample(sample) => readings.add_own(sample),
                    Progress::Sent(_) => {}
                    Progress::Failed(reason) => failure = failure.or(Some(reason)),
                    Progress::Finished(outcomes) => break outcomes,
                },
                command = run.next_halt() => {
                    was_halted = true;
                    crew.command(command);
                }
                () = self.line.closed(), if left_at.is_none() => left_at = Some(Instant::now()),
                () = sleep_until(left_at.unwrap_or_else(Instant::now) + GRACE), if left_at.is_some() && failure.is_none() => {
                    failure = Some(broken(std::io::ErrorKind::UnexpectedEof.into()));
                    crew.command(Command::Abort);
                }
            }
        };
        let alone = readings.measure(&ours, &[], failure.is_none());
        let own_stream = alone.streams.iter().find(|stream| stream.direction == Direction::Out);
        let figures = own_stream.map_or(alone.total, |stream| stream.total);
        let peak = alone.peak_and_worst().filter(|_| plan.direction == Direction::Out).map(|(peak, _)| peak.per_second);
        // A server that counts for itself will not be ready for the next step of a run that we cut short.
        let is_abandoned = failure.is_some() || (was_halted && plan.keeps_perftest_busy());
        self.farewell = Farewell {
            steps: if is_abandoned { &[] } else { last },
            figures,
            peak_per_second: peak.or(figures.per_second()).unwrap_or(0.0),
        };
        if is_abandoned {
            return Ok((alone, failure));
        }
        // Where the server posts and we see nothing of it, its run may be of any length.
        let waits_on_server = plan.posts(Side::Server) && !plan.has_arrivals();
        let taken = tokio::select! {
            taken = self.take(after, if waits_on_server { Duration::from_secs(1 << 30) } else { PATIENCE }) => taken,
            _ = run.next_halt() => {
                self.farewell.steps = &[];
                Ok(None)
            }
        };
        Ok(match taken {
            Ok(Some(theirs)) if !plan.has_arrivals() => {
                (Measurement::new(segment.clone(), &ours, &[theirs], alone.extremes, true), None)
            }
            taken => (alone, taken.err()),
        })
    }

    /// Our figures are complete by now, so a server that does not play along changes nothing.
    pub async fn say_goodbye(&mut self) {
        let steps = self.farewell.steps;
        if self.take(steps, Duration::from_secs(4)).await.is_ok() {
            // Let it acknowledge our last message, and close first, so that neither side sees an error.
            let _ = timeout(Duration::from_millis(250), self.line.closed()).await;
            sleep(Duration::from_millis(20)).await;
        }
    }
}
