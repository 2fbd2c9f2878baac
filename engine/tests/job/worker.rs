//! One worker of a stage, as a thread. It counts each record, and passes it on to every output.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::Sender;
use std::task::{Context, Poll};
use std::thread;
use std::time::{Duration, Instant};

use tidegate::{
    AbortReason, Destination, Event, InputEvent, InputState, Output, Record, Records, Stage, StageItem,
};
use tidegate_testkit::unparker;

use super::plan::{Ending, Pause, RECORDS_PER_SOURCE, SUBPARTITIONS, StagePlan};

const RECORD_BYTES: usize = 600;
const RECORDS_PER_WATERMARK: usize = 20;
const TICK: Duration = Duration::from_millis(1);

/// How often a worker has had each record. A record's number is its place here.
pub type Counts = Vec<u32>;

/// A stage and a worker of it.
pub type WorkerId = (usize, usize);

pub enum Report {
    Completed(Counts, InputState),
    Aborted(u64, AbortReason),
    /// A source has written its last record.
    Drained,
    /// Its input has ended.
    Ended(Counts),
    Failed(String),
}

pub struct Worker {
    pub id: WorkerId,
    pub plan: StagePlan,
    pub counts: Counts,
    pub subpartitions: Range<usize>,
    /// The edge of each channel that the gate was opened with.
    pub edges: Vec<usize>,
    /// No record may come behind the watermark.
    pub is_punctual: bool,
    /// How many records each source may have written by now.
    pub allowance: Arc<AtomicUsize>,
    /// The source keeps its last record until the allowance has no limit.
    pub lasts: bool,
    pub is_killed: Arc<AtomicBool>,
    pub reports: Sender<(WorkerId, Report)>,
    pub rng: fastrand::Rng,
}

type Outcome = Result<(), Box<dyn std::error::Error>>;

impl Worker {
    /// Runs until the stage is done or the worker is killed, which also unparks it.
    pub fn run(mut self, mut stage: Stage) {
        if let Err(error) = self.work(&mut stage) {
            if !self.is_killed.load(SeqCst) {
                // The coordinator may trip over the dropped gate before it reads the report.
                println!("{:?} has failed: {error}", self.id);
            }
            self.report(Report::Failed(error.to_string()));
        }
    }

    /// A neighbour's death reaches a worker only after its own kill, so what it says then does not count.
    fn report(&self, report: Report) {
        if !self.is_killed.load(SeqCst) {
            let _ = self.reports.send((self.id, report));
        }
    }

    fn work(&mut self, stage: &mut Stage) -> Outcome {
        let waker = unparker();
        let (mut snapshot, mut last_outcome, mut watermark) = (None, 0, i64::MIN);
        let (mut paused, mut finished, mut has_outputs) =
            (Vec::new(), BTreeSet::new(), !stage.outputs().is_empty());
        let mut has_ended = false;
        if let Pause::Join { probe, .. } = self.plan.pause {
            paused = self.channels_of(probe);
            paused.iter().try_for_each(|&channel| stage.pause(channel))?;
        }
        stage.set_timer((self.plan.source.is_some() || self.plan.pause != Pause::Never).then(Instant::now));
        while !self.is_killed.load(SeqCst) {
            let (item, outputs) = match stage.poll_next(&mut Context::from_waker(&waker))? {
                Poll::Ready(Some(next)) => next,
                Poll::Ready(None) => {
                    (!has_ended).then(|| self.report(Report::Ended(self.counts.clone())));
                    break;
                }
                Poll::Pending => {
                    // It may wait long for its consumers to read its end, and takes no checkpoint meanwhile.
                    if has_outputs && stage.outputs().is_empty() {
                        (has_outputs, has_ended) = (false, true);
                        self.report(Report::Ended(self.counts.clone()));
                    }
                    thread::park();
                    continue;
                }
            };
            match item {
                StageItem::Records(records) => self.pass_on(records, outputs, watermark)?,
                StageItem::Timer if self.plan.source.is_some() => self.write(stage)?,
                StageItem::Timer => self.steer(stage, &mut paused, &finished)?,
                StageItem::Event(InputEvent::Watermark(time)) => watermark = time,
                StageItem::Event(InputEvent::Finished { channel }) => _ = finished.insert(channel),
                StageItem::Event(InputEvent::Snapshot(barrier)) => {
                    let earlier = snapshot.replace((barrier.id(), self.counts.clone()));
                    if earlier.is_some() {
                        return Err("a snapshot came before the outcome of the last".into());
                    }
                }
                StageItem::Event(InputEvent::Completed(done)) => {
                    let (id, counts) =
                        snapshot.take().filter(|(id, _)| *id == done.id()).ok_or("no snapshot")?;
                    check_order(&mut last_outcome, id)?;
                    self.report(Report::Completed(counts, InputState::from_bytes(&done.state().to_bytes())?));
                }
                StageItem::Event(InputEvent::Aborted { id, reason, .. }) => {
                    snapshot.take_if(|(own, _)| *own == id);
                    check_order(&mut last_outcome, id)?;
                    self.report(Report::Aborted(id, reason));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn channels_of(&self, edge: usize) -> Vec<usize> {
        (0..self.edges.len()).filter(|&channel| self.edges[channel] == edge).collect()
    }

    fn pass_on(&mut self, records: Records<'_>, outputs: &mut [Output], watermark: i64) -> Outcome {
        if self.plan.is_slow {
            thread::sleep(Duration::from_micros(10) * records.len() as u32);
        }
        for record in records {
            let number = usize::from_le_bytes(*record.first_chunk().ok_or("a short record")?);
            if !self.subpartitions.contains(&(number % SUBPARTITIONS)) {
                return Err(format!("record {number} is another worker's").into());
            }
            if self.is_punctual && time_of(number) < watermark {
                return Err(format!("record {number} came behind the watermark {watermark}").into());
            }
            self.count(number, outputs)?;
        }
        Ok(())
    }

    fn count(&mut self, number: usize, outputs: &mut [Output]) -> tidegate::Result<()> {
        self.counts[number] += 1;
        let mut record = [0; RECORD_BYTES];
        record[..size_of::<usize>()].copy_from_slice(&number.to_le_bytes());
        outputs.iter_mut().try_for_each(|output| output.send(number % SUBPARTITIONS, Record::new(&record)))
    }

    /// A source's turn.
    fn write(&mut self, stage: &mut Stage) -> Outcome {
        let ((total, ending), first) =
            (self.plan.source.expect("it is a source"), self.id.0 * RECORDS_PER_SOURCE);
        let written = self.counts[first..][..total].partition_point(|&count| count > 0);
        let allowance = self.allowance.load(SeqCst);
        let end = (total - usize::from(self.lasts && allowance < usize::MAX))
            .min(allowance)
            .min(written + RECORDS_PER_WATERMARK);
        (written..end).try_for_each(|offset| self.count(first + offset, stage.outputs()))?;
        let event = match ending {
            _ if written < end => Event::Watermark(end as i64),
            _ if written < total => {
                stage.set_timer(Instant::now() + TICK);
                return Ok(());
            }
            Ending::Idle => Event::Idle,
            Ending::EndOfData | Ending::Finish => Event::EndOfData,
        };
        stage.outputs().iter_mut().try_for_each(|output| output.send(Destination::All, &event))?;
        if written < total {
            stage.set_timer(Instant::now());
            return Ok(());
        }
        self.report(Report::Drained);
        if ending == Ending::Finish {
            stage.cancel(0)?;
        }
        Ok(())
    }

    /// Pauses and resumes channels.
    fn steer(&mut self, stage: &mut Stage, paused: &mut Vec<usize>, finished: &BTreeSet<usize>) -> Outcome {
        let mut next = None;
        if let Pause::Join { build, until_finished, .. } = self.plan.pause {
            let is_built = |channel: &usize| match until_finished {
                true => finished.contains(channel),
                false => stage.input().channel_watermark(*channel) == Some(i64::MAX),
            };
            if !self.channels_of(build).iter().all(is_built) {
                stage.set_timer(Instant::now() + TICK);
                return Ok(());
            }
        } else {
            next = paused.is_empty().then(|| self.rng.usize(..stage.input().channels()));
            stage.set_timer(Instant::now() + TICK * self.rng.u32(1..4));
        }
        paused.drain(..).try_for_each(|channel| stage.resume(channel))?;
        paused.extend(next);
        Ok(paused.iter().try_for_each(|&channel| stage.pause(channel))?)
    }
}

fn time_of(number: usize) -> i64 {
    (number % RECORDS_PER_SOURCE) as i64
}

fn check_order(last: &mut u64, id: u64) -> Outcome {
    match std::mem::replace(last, id) {
        before if before < id => Ok(()),
        before => Err(format!("an outcome of {id} followed that of {before}").into()),
    }
}
