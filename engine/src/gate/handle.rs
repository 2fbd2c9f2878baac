//! What other threads can do with a gate while one reads it.

use std::fmt;
use std::sync::Arc;

use tidegate_transport::{ChannelHandle, ErrorExt, Result, ToAddress};

use crate::GateMetrics;
use crate::event::check_payload;
use crate::probe::GateProbe;

/// A gate, for any thread. Once the gate is gone, its calls do nothing.
///
/// ```
/// # use tidegate::{Address, Event, Item, Node};
/// # let node = Node::builder().start()?;
/// # let _finish = node.partition("late").open()?.finish();
/// let mut gate = node.gate().unknown_channel("late", 0).open()?;
/// let handle = gate.handle();
/// let scheduler = std::thread::spawn(move || handle.locate(0, Address::this_node()));
/// assert!(matches!(gate.next()?, Some(Item::Event { event: Event::End, .. })));
/// # scheduler.join().unwrap()?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct GateHandle(pub(super) Arc<GateProbe>);

impl GateHandle {
    fn reader(&self, channel: usize) -> Result<&ChannelHandle> {
        Ok(&self.0.channel(channel)?.reader)
    }

    /// Says where an [unknown channel](crate::GateBuilder::unknown_channel)'s producer is. Its
    /// request timeout starts now.
    pub fn locate(&self, channel: usize, address: impl ToAddress) -> Result<()> {
        self.reader(channel)?.locate(&address.to_address()?).map_err(|error| error.on_channel(channel))
    }

    /// Sends up to 16 KiB back to one channel's producer, without waiting and without credit.
    ///
    /// Events arrive in order. They are held until the channel is open, and dropped if it has
    /// ended. With 64 of them not handled yet, the error is [`Full`](crate::ErrorKind::Full).
    pub fn send_task_event(&self, channel: usize, payload: impl AsRef<[u8]>) -> Result<()> {
        send(&[(channel, self.reader(channel)?)], payload.as_ref())
    }

    /// [`send_task_event`](Self::send_task_event) on every channel, or on none.
    pub fn broadcast_task_event(&self, payload: impl AsRef<[u8]>) -> Result<()> {
        send(
            &Vec::from_iter(self.0.channels.iter().map(|probe| &*probe.reader).enumerate()),
            payload.as_ref(),
        )
    }

    /// A snapshot.
    pub fn metrics(&self) -> GateMetrics {
        self.0.snapshot()
    }
}

fn send(readers: &[(usize, &ChannelHandle)], payload: &[u8]) -> Result<()> {
    check_payload(payload)?;
    let mut reserved = Vec::new();
    let outcome =
        readers.iter().filter(|(_, reader)| !reader.is_closed()).try_for_each(|&(channel, reader)| {
            reader
                .reserve_task_event()
                .map(|()| reserved.push(reader))
                .map_err(|error| error.on_channel(channel))
        });
    reserved.into_iter().for_each(|reader| reader.send_task_event(outcome.is_ok().then_some(payload)));
    outcome
}

impl fmt::Debug for GateHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GateHandle").field("name", &self.0.name).finish_non_exhaustive()
    }
}
