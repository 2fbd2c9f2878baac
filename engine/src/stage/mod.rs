//! The loop of a pipeline's stage: an input, its [`output`]s and a timer.
//!
//! Each output has a queue for what finds no room, so the application never blocks in a write.
//! While any queue holds something the input holds its records, and still reports checkpoints.
//! [`run_size`] keeps the application from spending long on one run. [`running`] has the loop's step,
//! and [`syncing`] makes barriers durable in stored outputs.

mod output;
mod run_size;
mod running;
mod syncing;

use std::fmt;
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tidegate_transport::{Error, ErrorExt, ErrorKind, Result};

pub use output::Output;

use crate::wait::deadline_after;
use crate::{Input, InputBuilder, InputEvent, Partition, PartitionBuilder, Records, RefusedInput};
use running::{StageLoop, StageStep, of_output};

/// What a [`Stage`] asks its application to handle.
#[derive(Debug)]
#[non_exhaustive]
pub enum StageItem<'a> {
    /// Records of one channel: as many as the application handles in about a millisecond.
    Records(Records<'a>),
    /// An event of the input. At the next read the stage passes on its
    /// [`downstream`](InputEvent::downstream) event, after all that was written meanwhile.
    Event(InputEvent),
    /// The [timer](Stage::set_timer) is due and the outputs have room, or the input's data is about to end.
    Timer,
}

/// An item, and the outputs to write its results to.
type Next<'a> = Result<Option<(StageItem<'a>, &'a mut [Output])>>;

/// An [`Input`] and its outputs, in a loop that never blocks in front of a barrier.
///
/// A read waits for input, for room in the outputs or for the timer. Writes never wait: what finds
/// no room is queued, and until that is sent reads give no records, watermarks or timers, but
/// still checkpoints. The stage passes watermarks and barriers on by itself. In [`Unaligned`](crate::CheckpointMode::Unaligned) mode a
/// barrier overtakes the queues, and their contents are part of the checkpoint's state.
///
/// Watermarks that waited for a queue come as one. One that has another event behind it, such as
/// `EndOfData`, does not wait.
///
/// When the input has ended the stage finishes its outputs, and gives `None` once their consumers
/// have read everything. If a channel has failed and was not replaced, it fails them instead. A channel
/// that joins after that is cancelled. Of a stored output, it waits for the consumers that are connected.
///
/// ```
/// use tidegate::{Address, CheckpointMode, Input, InputEvent, Node, Stage, StageItem};
/// # let (node, here) = (Node::builder().start()?, Address::this_node());
/// # let mut words = node.partition("words").open()?;
/// # words.write(0, "tide")?;
/// # words.emit(&tidegate::Event::Barrier(tidegate::Barrier::new(1, 0)))?;
/// # let _finish = words.finish();
/// # let mut sink = node.gate().channel(&here, "loud", 0).open()?;
/// # let sink = std::thread::spawn(move || while sink.next().unwrap().is_some() {});
///
/// let gate = node.gate().channel(&here, "words", 0).open()?;
/// let input = Input::builder(gate).mode(CheckpointMode::Unaligned).consumers(1);
/// let mut stage = Stage::open(input, [node.partition("loud").open()?])?;
/// let (mut count, mut snapshot, mut stored) = (0, 0, None);
/// while let Some((item, outputs)) = stage.next()? {
///     match item {
///         StageItem::Records(words) => {
///             for word in words {
///                 count += 1;
///                 outputs[0].write_keyed(word, &word.to_ascii_uppercase())?;
///             }
///         }
///         StageItem::Event(InputEvent::Snapshot(_)) => snapshot = count,
///         StageItem::Event(InputEvent::Completed(done)) => stored = Some((snapshot, done.into_state())),
///         _ => {}
///     }
/// }
/// // The word was either counted at the snapshot, or is in the state.
/// assert!(stored.is_some_and(|(counted, state)| counted + state.records() == 1));
/// # sink.join().unwrap();
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct Stage(StageLoop);

impl Stage {
    /// Opens `input`, with `outputs` to write to. A sink has none. A source's input is a channel on
    /// which its barriers come, and it writes at its timer.
    ///
    /// What a [restored](InputBuilder::restore) state holds for the outputs is sent first, and then
    /// its watermark is reported again. It is refused if an output that it holds data for now has
    /// another number of subpartitions, or if a stored one goes on after another barrier. A refusal hands the input's builder back, and fails the outputs.
    pub fn open(
        mut input: InputBuilder,
        outputs: impl IntoIterator<Item = Partition>,
    ) -> Result<Self, RefusedInput> {
        let partitions = Vec::from_iter(outputs);
        let subpartitions = Vec::from_iter(partitions.iter().map(Partition::subpartitions));
        match check_logs(&input, &partitions).and_then(|()| input.first_state(&subpartitions)) {
            Ok(state) => Ok(Self(StageLoop::new(input, state, partitions))),
            Err(error) => Err(input.refuse(error)),
        }
    }

    /// Like [`open`](Self::open), and opens the outputs too. If the input [restores](InputBuilder::restore) a
    /// state, each stored output [appends after](crate::Store::append_after_barrier) that checkpoint's barrier.
    /// So the same call starts a stage and restarts it. No log is changed if the state does not fit.
    ///
    /// After [`InputState::rescale`](crate::InputState::rescale) the outputs belong to new consumers, so
    /// they open as they are set up.
    pub fn build(
        mut input: InputBuilder,
        outputs: impl IntoIterator<Item = PartitionBuilder>,
    ) -> Result<Self, RefusedInput> {
        let (outputs, barrier) = (Vec::from_iter(outputs), input.output_barrier());
        let open = |(index, output): (usize, PartitionBuilder)| {
            let output = barrier.into_iter().fold(output, PartitionBuilder::append_after_barrier);
            output.open().map_err(|error| of_output(index, error))
        };
        let opened = input
            .first_state(&Vec::from_iter(outputs.iter().map(PartitionBuilder::subpartition_count)))
            .and_then(|state| Ok((state, outputs.into_iter().enumerate().map(open).collect::<Result<_>>()?)));
        match opened {
            Ok((state, partitions)) => Ok(Self(StageLoop::new(input, state, partitions))),
            Err(error) => Err(input.refuse(error)),
        }
    }

    /// Blocks until there is something to handle. `None` once the stage is done.
    ///
    /// An error of the input names its [`channel`](crate::Error::channel). One of an output does not, and
    /// has the output's number in its message. The stage can go on after either.
    #[allow(clippy::should_implement_trait, reason = "an item borrows from the stage")]
    pub fn next(&mut self) -> Next<'_> {
        let Poll::Ready(next) = self.next_before(None) else { unreachable!("there is no deadline") };
        next
    }

    /// Like [`next`](Self::next), but `Pending` if there is nothing within `timeout`.
    pub fn next_timeout(&mut self, timeout: Duration) -> Poll<Next<'_>> {
        self.next_before(deadline_after(timeout))
    }

    /// Like [`next`](Self::next), but `Pending` if there is nothing now.
    pub fn try_next(&mut self) -> Poll<Next<'_>> {
        self.0.try_advance().map_ok(|step| step.map(|step| self.item(step)))
    }

    /// Like [`try_next`](Self::try_next), and after `Pending` the task is woken when there is more.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Next<'_>> {
        self.0.poll_advance(cx).map_ok(|step| step.map(|step| self.item(step)))
    }

    /// [`next`](Self::next) for a task, on any executor. Dropping the future loses nothing.
    pub async fn next_async(&mut self) -> Next<'_> {
        let step = poll_fn(|cx| self.0.poll_advance(cx)).await?;
        Ok(step.map(|step| self.item(step)))
    }

    /// As [`Input::readiness_fd`]. It also becomes readable for room in an output, and for the timer.
    pub fn readiness_fd(&mut self) -> Result<OwnedFd> {
        self.0.input.readiness_fd()
    }

    /// Asks for one [`StageItem::Timer`] at `time`, in place of any earlier request. It waits while
    /// an output has no room.
    ///
    /// When the input's time or data ends, a pending timer comes at once, so that the final checkpoint
    /// covers what it writes. If it is set again there it keeps its time, and by then the outputs refuse
    /// records. No timer comes once every channel has ended.
    pub fn set_timer(&mut self, time: impl Into<Option<Instant>>) {
        self.0.timer = time.into();
    }

    /// Whether the stage passes on its input's watermarks and idleness, as it does by default. An
    /// application that holds results back in event time sends its own.
    pub fn pass_time_on(&mut self, passes: bool) {
        self.0.passes_time_on = passes;
    }

    /// The input, for its watermarks and its handle.
    pub fn input(&self) -> &Input {
        &self.0.input
    }

    /// The outputs, to write between reads. There are none once the input has ended.
    pub fn outputs(&mut self) -> &mut [Output] {
        &mut self.0.outputs
    }

    /// As [`Input::pause`].
    pub fn pause(&mut self, channel: usize) -> Result<()> {
        self.0.input.pause(channel)
    }

    /// As [`Input::resume`].
    pub fn resume(&mut self, channel: usize) -> Result<()> {
        self.0.input.resume(channel)
    }

    /// As [`Input::cancel`].
    pub fn cancel(&mut self, channel: usize) -> Result<()> {
        self.0.input.cancel(channel)
    }

    /// As [`Input::accept_gap`].
    pub fn accept_gap(&mut self, channel: usize) -> Result<()> {
        self.0.input.accept_gap(channel)
    }

    fn next_before(&mut self, deadline: Option<Instant>) -> Poll<Next<'_>> {
        let mut step = self.0.advance(None, true);
        while step.is_pending() && self.0.wait_until(deadline) {
            step = self.0.advance(None, true);
        }
        step.map_ok(|step| step.map(|step| self.item(step)))
    }

    #[inline]
    fn item(&mut self, step: StageStep) -> (StageItem<'_>, &mut [Output]) {
        let StageLoop { input, outputs, run_sizer, .. } = &mut self.0;
        let item = match step {
            StageStep::Records => {
                let mut records = input.records();
                records.truncate(run_sizer.begin(records.len(), Instant::now()));
                StageItem::Records(records)
            }
            StageStep::Event(event) => StageItem::Event(event),
            StageStep::Timer => StageItem::Timer,
        };
        (item, outputs)
    }
}

/// A stored output of a restored stage must be new, or go on after the checkpoint's barrier.
fn check_logs(input: &InputBuilder, outputs: &[Partition]) -> Result<()> {
    let Some(id) = input.output_barrier() else { return Ok(()) };
    for (index, output) in outputs.iter().enumerate() {
        let mut points =
            (0..output.subpartitions()).filter_map(|subpartition| output.append_point(subpartition));
        if let Some(point) = points.find(|point| point.barrier.map_or(point.records > 0, |last| last != id)) {
            let message = format!(
                "its log goes on at `{}`, and not after the barrier of the restored checkpoint, {id}; open \
                 the stage with `Stage::build`",
                point.position
            );
            return Err(of_output(index, Error::new(ErrorKind::InvalidState, message)));
        }
    }
    Ok(())
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stage")
            .field("input", &self.0.input)
            .field("outputs", &self.0.outputs)
            .finish_non_exhaustive()
    }
}
