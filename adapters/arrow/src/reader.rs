//! The consumer's side.

use std::collections::HashMap;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use futures_core::Stream;
use tidegate::{Event, Gate, GateStream, Message};

use crate::Error;
use crate::decode::Decoder;

/// What a [`BatchReader`] yields.
#[derive(Debug)]
pub enum Received {
    /// A batch. It may be kept for any time and dropped on any thread.
    Batch {
        /// The channel's index in its gate.
        channel: usize,
        /// Its arrays point into the pool, unless the channel's allowance for kept records is
        /// used up.
        batch: RecordBatch,
    },
    /// An event, in order with its channel's batches.
    Event {
        /// The channel's index in its gate.
        channel: usize,
        /// The event.
        event: Event,
    },
}

/// Reads the batches that [`BatchWriter`](crate::BatchWriter)s sent to a gate.
///
/// As an iterator it blocks. An error belongs to one channel, and the others go on.
pub struct BatchReader {
    messages: GateStream,
    decoders: HashMap<usize, Decoder>,
}

impl BatchReader {
    /// Takes a gate whose channels all carry batches.
    pub fn new(gate: Gate) -> Self {
        Self { messages: gate.into_stream(), decoders: HashMap::new() }
    }

    /// The gate, to pause or cancel its channels.
    pub fn gate_mut(&mut self) -> &mut Gate {
        self.messages.gate_mut()
    }

    /// The next batch or event, or `None` when every channel has ended. Cancel-safe.
    pub async fn next_async(&mut self) -> Option<Result<Received, Error>> {
        std::future::poll_fn(|cx| self.poll_next(cx)).await
    }

    /// [`next_async`](Self::next_async), for a hand-written future or stream.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Received, Error>>> {
        while let Some(message) = ready!(Pin::new(&mut self.messages).poll_next(cx)) {
            if let Some(received) = self.decode(message?)? {
                return Poll::Ready(Some(Ok(received)));
            }
        }
        Poll::Ready(None)
    }

    /// `None` for a kind of message that this version does not know.
    fn decode(&mut self, message: Message) -> Result<Option<Received>, Error> {
        match message {
            Message::Record { channel, bytes, .. } => {
                let decoder = self.decoders.entry(channel).or_default();
                match decoder.decode(&Buffer::from(bytes)) {
                    Ok(batch) => Ok(Some(Received::Batch { channel, batch })),
                    Err(cause) => {
                        self.decoders.remove(&channel);
                        self.gate_mut().cancel(channel)?;
                        Err(Error::Decode { channel, cause })
                    }
                }
            }
            Message::Event { channel, event } => {
                if matches!(event, Event::End) {
                    self.decoders.remove(&channel);
                }
                Ok(Some(Received::Event { channel, event }))
            }
            _ => Ok(None),
        }
    }
}

impl Iterator for BatchReader {
    type Item = Result<Received, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let message = self.gate_mut().next_message().transpose()?;
            let received = message.map_err(Error::from).and_then(|message| self.decode(message));
            if let Some(received) = received.transpose() {
                return Some(received);
            }
        }
    }
}
