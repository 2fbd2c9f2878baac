//! A gate, an input or a stage behind one set of calls.

use std::os::fd::OwnedFd;
use std::task::{Context, Poll};
use std::time::Duration;

use tidegate::{
    AbortReason, Barrier, Checkpoint, Error, Event, Gate, Input, InputBuilder, InputEvent, InputItem,
    InputState, Item, Output, Records, RefusedInput, Result, Stage, StageItem,
};

use crate::invalid;
use crate::settings::{self, Setting};

/// The result of a read. `None` is the end.
pub type Polled<T> = Poll<Result<Option<T>>>;

/// What a read gives.
pub enum Step<'a> {
    /// Records of one channel.
    Records(Records<'a>),
    /// Anything else, with its channel if it belongs to one.
    Notice(Option<usize>, Notice),
}

/// The events of gates, inputs and stages together.
pub enum Notice {
    /// A channel's event, or an input's merged one.
    Event(Event),
    /// [`InputEvent::Snapshot`].
    Snapshot(Barrier),
    /// [`InputEvent::Completed`].
    Completed(Checkpoint),
    /// [`InputEvent::Aborted`]: the checkpoint's id, the reason and the alignment time.
    Aborted(u64, AbortReason, Duration),
    /// [`Item::Reconnecting`].
    Reconnecting,
    /// [`Item::Reconnected`].
    Reconnected,
    /// [`StageItem::Timer`].
    Timer,
    /// Something that a later version of the library has added.
    Unknown,
}

/// A step, and the outputs to write its results to. Only a stage has any.
type Next<'a> = (Step<'a>, &'a mut [Output]);

#[inline]
fn of_gate(item: Item<'_>) -> Next<'_> {
    let step = match item {
        Item::Records(records) => Step::Records(records),
        Item::Event { channel, event } => Step::Notice(Some(channel), Notice::Event(event)),
        Item::Reconnecting { channel } => Step::Notice(Some(channel), Notice::Reconnecting),
        Item::Reconnected { channel } => Step::Notice(Some(channel), Notice::Reconnected),
        _ => Step::Notice(None, Notice::Unknown),
    };
    (step, &mut [])
}

fn of_event<'a>(event: InputEvent) -> Step<'a> {
    let (channel, notice) = match event {
        InputEvent::User { channel, payload } => (Some(channel), Notice::Event(Event::User(payload))),
        InputEvent::Gap { channel, records } => (Some(channel), Notice::Event(Event::Gap(records))),
        InputEvent::Finished { channel } => (Some(channel), Notice::Event(Event::End)),
        InputEvent::Reconnecting { channel } => (Some(channel), Notice::Reconnecting),
        InputEvent::Reconnected { channel } => (Some(channel), Notice::Reconnected),
        InputEvent::Snapshot(barrier) => (None, Notice::Snapshot(barrier)),
        InputEvent::Completed(checkpoint) => (None, Notice::Completed(checkpoint)),
        InputEvent::Aborted { id, reason, alignment, .. } => (None, Notice::Aborted(id, reason, alignment)),
        merged => (None, merged.downstream().map_or(Notice::Unknown, Notice::Event)),
    };
    Step::Notice(channel, notice)
}

fn of_input(item: InputItem<'_>) -> Next<'_> {
    match item {
        InputItem::Records(records) => (Step::Records(records), &mut []),
        InputItem::Event(event) => (of_event(event), &mut []),
    }
}

fn of_stage<'a>((item, outputs): (StageItem<'a>, &'a mut [Output])) -> Next<'a> {
    let step = match item {
        StageItem::Records(records) => Step::Records(records),
        StageItem::Event(event) => of_event(event),
        StageItem::Timer => Step::Notice(None, Notice::Timer),
        _ => Step::Notice(None, Notice::Unknown),
    };
    (step, outputs)
}

enum Layer {
    Gate(Box<Gate>),
    /// An input opens at its first use, because until then a stage may take it. `None` only during a change.
    Planned(Option<Box<InputBuilder>>),
    Input(Box<Input>),
    Stage(Box<Stage>),
}

/// A gate, which can become an input, which can become a stage.
pub struct Source(Layer);

/// Evaluates `$call` with the gate, the input or the stage, and with the conversion of its items.
macro_rules! with_each {
    ($source:expr, |$it:ident, $convert:pat_param| $call:expr) => {
        match $source.opened()? {
            Layer::Gate($it) => {
                let $convert = of_gate;
                $call
            }
            Layer::Input($it) => {
                let $convert = of_input;
                $call
            }
            Layer::Stage($it) => {
                let $convert = of_stage;
                $call
            }
            Layer::Planned(_) => unreachable!("it has been opened"),
        }
    };
}

impl From<Gate> for Source {
    fn from(gate: Gate) -> Self {
        Self(Layer::Gate(gate.into()))
    }
}

impl Source {
    /// Turns a gate into an input. After an error it is still that gate.
    pub fn become_input(&mut self, settings: &[Setting<'_>], restore: Option<&[u8]>) -> Result<()> {
        let state = restore.map(InputState::from_bytes).transpose()?;
        self.gate()?;
        let Layer::Gate(gate) = std::mem::replace(&mut self.0, Layer::Planned(None)) else {
            unreachable!("it is a gate")
        };
        let mut input = Some(state.into_iter().fold(Input::builder(*gate), InputBuilder::restore));
        let outcome = settings.iter().try_for_each(|setting| settings::input(&mut input, setting));
        let mut input = input.expect("a setting leaves it in its place");
        let outcome = outcome.and_then(|()| input.check());
        self.0 = match outcome {
            Ok(()) => Layer::Planned(Some(input.into())),
            Err(_) => Layer::Gate(input.into_gate().into()),
        };
        outcome
    }

    /// Fails unless it is an input that has not been used, as a stage needs one.
    pub fn check_unused(&self) -> Result<()> {
        match self.0 {
            Layer::Planned(Some(_)) => Ok(()),
            _ => Err(invalid("a stage needs an input that has not been used yet")),
        }
    }

    /// Turns an unused input into the stage that `open` makes of it. After an error it is still that input.
    pub fn become_stage(
        &mut self,
        open: impl FnOnce(InputBuilder) -> Result<Stage, RefusedInput>,
    ) -> Result<()> {
        self.open(|input| open(input).map(|stage| Layer::Stage(stage.into())))
    }

    /// Opens an unused input now.
    #[cold]
    pub fn open_input(&mut self) -> Result<()> {
        self.open(|input| input.try_open().map(|input| Layer::Input(input.into())))
    }

    fn open(&mut self, open: impl FnOnce(InputBuilder) -> Result<Layer, RefusedInput>) -> Result<()> {
        self.check_unused()?;
        let Layer::Planned(Some(input)) = std::mem::replace(&mut self.0, Layer::Planned(None)) else {
            unreachable!("it is unused")
        };
        self.0 = open(*input).map_err(|refused| -> Error {
            let error = refused.error().clone();
            self.0 = Layer::Planned(Some(refused.into_builder().into()));
            error
        })?;
        Ok(())
    }

    #[inline]
    fn opened(&mut self) -> Result<&mut Layer> {
        if let Layer::Planned(_) = self.0 {
            self.open_input()?;
        }
        Ok(&mut self.0)
    }

    /// The gate, if it is one.
    pub fn gate(&mut self) -> Result<&mut Gate> {
        let Layer::Gate(gate) = &mut self.0 else { return Err(invalid("it is not a plain gate")) };
        Ok(gate)
    }

    /// The input, or that of the stage.
    pub fn input(&mut self) -> Result<&Input> {
        match self.opened()? {
            Layer::Input(input) => Ok(input),
            Layer::Stage(stage) => Ok(stage.input()),
            _ => Err(invalid("it is not an input")),
        }
    }

    /// The stage, if it is one.
    pub fn stage(&mut self) -> Result<&mut Stage> {
        let Layer::Stage(stage) = &mut self.0 else { return Err(invalid("it is not a stage")) };
        Ok(stage)
    }

    /// Output `index` of a stage's `outputs`.
    #[inline]
    pub fn output(outputs: &mut [Output], index: usize) -> Result<&mut Output> {
        outputs
            .get_mut(index)
            .ok_or_else(|| invalid("the stage has finished its outputs, as its input has ended"))
    }

    /// Reads, and waits for at most `time`. `None` is without a limit.
    #[inline]
    pub fn next_within(&mut self, time: Option<Duration>) -> Polled<Next<'_>> {
        with_each!(self, |it, convert| {
            let next = match time {
                None => Poll::Ready(it.next()),
                Some(time) if time.is_zero() => it.try_next(),
                Some(time) => it.next_timeout(time),
            };
            next.map_ok(|item| item.map(convert))
        })
    }

    /// Reads for a task.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Polled<Next<'_>> {
        with_each!(self, |it, convert| it.poll_next(cx).map_ok(|item| item.map(convert)))
    }

    /// As [`Gate::readiness_fd`].
    pub fn readiness_fd(&mut self) -> Result<OwnedFd> {
        with_each!(self, |it, _| it.readiness_fd())
    }

    /// As [`Gate::pause`] or [`Gate::resume`].
    pub fn set_paused(&mut self, channel: usize, paused: bool) -> Result<()> {
        with_each!(self, |it, _| if paused { it.pause(channel) } else { it.resume(channel) })
    }

    /// As [`Gate::cancel`].
    pub fn cancel(&mut self, channel: usize) -> Result<()> {
        with_each!(self, |it, _| it.cancel(channel))
    }

    /// As [`Gate::acknowledge`].
    pub fn acknowledge(&mut self) -> Result<()> {
        match self.opened()? {
            Layer::Gate(gate) => gate.acknowledge(),
            Layer::Input(input) => input.acknowledge(),
            _ => Err(invalid("a stage cannot defer its acknowledgements")),
        }
    }

    /// As [`Input::accept_gap`].
    pub fn accept_gap(&mut self, channel: usize) -> Result<()> {
        match self.opened()? {
            Layer::Input(input) => input.accept_gap(channel),
            Layer::Stage(stage) => stage.accept_gap(channel),
            _ => Err(invalid("it is not an input")),
        }
    }

    /// As [`Input::hold_records`].
    pub fn hold_records(&mut self, held: bool) -> Result<()> {
        let Layer::Input(input) = self.opened()? else {
            return Err(invalid("only an input holds records on request; a stage does so by itself"));
        };
        input.hold_records(held);
        Ok(())
    }
}
