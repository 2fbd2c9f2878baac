//! One connection's state: its channels, its frames in both directions, and its liveness.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::frame::{Header, Kind};
use super::liveness::Liveness;
use super::message::Message;
use super::pacer::MOST_BYTES;
use super::repeats::RetainedBodies;
use super::send_queue::{SendQueue, Slices};
use super::{Fault, Inbound, Outbound, RecvBuffer};
use crate::channel::{ChannelId, Receipt};
use crate::error::corrupt_ring;
use crate::{Error, ErrorExt, Result, View, limits};

/// What the state machine of channels asks of a TCP connection. An `entry` is the one of the I/O
/// thread's ready set that stands for the channel.
#[allow(missing_docs)]
pub enum ConnectionCommand {
    /// Get ready for a channel's frames, before it is asked for.
    Receive { channel: ChannelId, entry: usize, inbound: Box<Inbound> },
    /// Drop its frames from now on, and tell its producer. The `receipt` is held until that is written.
    Close { channel: ChannelId, finished: bool, receipt: Option<Receipt> },
    /// Send `opened`, and then the channel. It is one command, so that the first credit finds the channel.
    Serve { channel: ChannelId, entry: usize, outbound: Box<Outbound>, opened: Message },
    /// Send no more of it.
    StopServing(ChannelId),
    /// Send a control message.
    Send(Message),
}

/// The protocol on one TCP connection.
pub struct Connection {
    peer: Arc<str>,
    inbound: HashMap<ChannelId, Inbound>,
    outbound: HashMap<ChannelId, Outbound>,
    /// Channels that were asked for again, each with its `Opened`. They wait until no bytes of their
    /// earlier rings are lent.
    successors: HashMap<ChannelId, (Box<Outbound>, Message)>,
    /// Served channels that may have something to send, in turn.
    to_visit: VecDeque<ChannelId>,
    /// Those that had nothing when their turn last came. They get one turn ahead of `to_visit`.
    to_visit_first: VecDeque<ChannelId>,
    /// The channels in `to_visit` wait for [`Connection::resume`].
    is_held_back: bool,
    /// Received channels that got a frame in the current read.
    touched: Vec<ChannelId>,
    retained: RetainedBodies,
    send_queue: SendQueue,
    batch_bytes: usize,
    liveness: Liveness,
    closing: bool,
    may_pack: bool,
    /// The payload bytes that were copied, until somebody takes the count.
    pub copied_bytes: u64,
}

impl Connection {
    /// The state after a handshake with `peer`.
    pub fn new(peer: Arc<str>, liveness_timeout: Duration, peer_liveness_timeout: Duration) -> Self {
        Self {
            peer,
            inbound: HashMap::default(),
            outbound: HashMap::default(),
            successors: HashMap::default(),
            to_visit: VecDeque::new(),
            to_visit_first: VecDeque::new(),
            is_held_back: false,
            touched: Vec::new(),
            retained: RetainedBodies::default(),
            send_queue: SendQueue::default(),
            batch_bytes: MOST_BYTES / 2,
            liveness: Liveness::new(liveness_timeout, peer_liveness_timeout),
            closing: false,
            may_pack: false,
            copied_bytes: 0,
        }
    }

    /// The peer's name in errors.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// How long after the last [`Connection::tick`] the next is due.
    pub fn tick_interval(&self) -> Duration {
        self.liveness.tick_interval()
    }

    /// Sends a heartbeat or refunds of idle credit, and fails a peer that is about to overstay the liveness timeout.
    pub fn tick(&mut self, now: Instant) -> Result<()> {
        if !self.liveness.tick(now) {
            let cause = format!("silent for its liveness timeout of {:?}", self.liveness.timeout);
            return Err(Error::peer_lost(&self.peer, cause));
        }
        if !self.closing {
            for (channel, outbound) in &mut self.outbound {
                outbound.refund().into_iter().for_each(|refund| self.send_queue.push(refund, *channel, &[]));
            }
        }
        if self.send_queue.is_empty() && !self.closing {
            self.send_queue.push(Kind::Heartbeat, 0, &[]);
        }
        Ok(())
    }

    /// Whether any channel is received here, and so slabs are worth using.
    pub fn is_receiving(&self) -> bool {
        !self.inbound.is_empty()
    }

    /// Sets the size at which a batch of frames is closed.
    pub fn set_batch_bytes(&mut self, bytes: usize) {
        self.batch_bytes = bytes;
    }

    /// Makes the channels that are busy wait, so that a quiet one finds little in front of it. It does
    /// nothing if there is no such pair.
    pub fn hold_back(&mut self) {
        self.is_held_back |= self.outbound.len() > 1 && !self.to_visit.is_empty();
    }

    /// Whether it waits for [`Connection::resume`].
    pub fn is_held_back(&self) -> bool {
        self.is_held_back
    }

    /// Ends a [`Connection::hold_back`].
    pub fn resume(&mut self) {
        self.is_held_back = false;
    }

    /// Whether it has ever served a channel that asks for compression.
    pub fn may_pack(&self) -> bool {
        self.may_pack
    }

    /// Lets those channels pack their frames, or stops them.
    pub fn set_packing(&mut self, packing: bool) {
        self.send_queue.skips_packing = !packing;
    }

    /// Carries out `command`.
    pub fn apply(&mut self, command: ConnectionCommand) {
        match command {
            ConnectionCommand::Receive { channel, inbound, .. } => self.add_inbound(channel, *inbound),
            ConnectionCommand::Close { channel, finished, receipt } => {
                self.inbound.remove(&channel);
                self.send_message(&Message::Close { channel, finished });
                receipt.into_iter().for_each(|receipt| self.send_queue.push_receipt(receipt));
            }
            ConnectionCommand::Serve { channel, outbound, opened, .. }
                if self.outbound.contains_key(&channel) =>
            {
                self.successors.insert(channel, (outbound, opened));
            }
            ConnectionCommand::Serve { channel, outbound, opened, .. } => {
                self.send_message(&opened);
                self.add_outbound(channel, *outbound);
            }
            ConnectionCommand::StopServing(channel) => self.remove_outbound(channel),
            ConnectionCommand::Send(message) => {
                // A store announces only its newest barrier, which must not pass those that the ring has.
                if let Message::Announce { channel, .. } = message
                    && let Some(outbound) =
                        self.outbound.get_mut(&channel).filter(|it| !it.stopped && !self.closing)
                {
                    // The channel's next visit finds the same fault.
                    let _ = outbound.look_ahead(channel, &mut self.send_queue);
                }
                self.send_message(&message)
            }
        }
    }

    /// Queues a control message.
    pub fn send_message(&mut self, message: &Message) {
        if !self.closing {
            self.send_queue.push(Kind::Message, 0, &message.encode());
        }
    }

    /// Gets ready for a channel's frames, before it is asked for.
    pub fn add_inbound(&mut self, channel: ChannelId, inbound: Inbound) {
        self.inbound.insert(channel, inbound);
    }

    /// Starts to serve a channel.
    pub fn add_outbound(&mut self, channel: ChannelId, outbound: Outbound) {
        self.may_pack |= outbound.packer.is_some();
        self.outbound.entry(channel).or_insert(outbound).report_position(channel, &mut self.send_queue);
        self.settle_retention();
        self.on_flushed(channel);
    }

    /// Stops serving a channel, and lets go of its ring once none of its bytes is lent.
    pub fn remove_outbound(&mut self, channel: ChannelId) {
        self.successors.remove(&channel);
        if let Some(outbound) = self.outbound.get_mut(&channel) {
            outbound.stopped = true;
            outbound.report_position(channel, &mut self.send_queue);
            if outbound.lent_bodies == 0 {
                self.outbound.remove(&channel);
            }
            self.settle_retention();
        }
    }

    /// Tells the peer if it should retain more or less.
    fn settle_retention(&mut self) {
        if let Some(kind) = self.send_queue.sent.settle().filter(|_| !self.closing) {
            self.send_queue.push(kind, 0, &[]);
        }
    }

    /// A served channel's writer has flushed.
    pub fn on_flushed(&mut self, channel: ChannelId) {
        if let Some(outbound) = self.outbound.get_mut(&channel)
            && !std::mem::replace(&mut outbound.queued, true)
        {
            self.to_visit_first.push_back(channel);
        }
    }

    /// A received channel's gate has consumed something, or changed its window.
    pub fn on_consumed(&mut self, channel: ChannelId, now: Instant) {
        if let Some(credit) = self.inbound.get_mut(&channel).and_then(|inbound| inbound.grant(now))
            && !self.closing
        {
            self.send_queue.push(credit, channel, &[]);
        }
    }

    /// Queues a last frame with `reason`. No new data goes out after it.
    pub fn close(&mut self, reason: &str) {
        if !std::mem::replace(&mut self.closing, true) {
            self.send_queue.push(Kind::Goodbye, 0, limits::cut_reason(reason).as_bytes());
        }
    }

    /// Whether there may be something to transmit after a [`Connection::fill_batch`].
    pub fn wants_to_send(&self) -> bool {
        let is_due = !self.to_visit_first.is_empty() || !(self.to_visit.is_empty() || self.is_held_back);
        !self.send_queue.is_empty() || (is_due && !self.closing)
    }

    /// About how much waits to be sent. Channels that are busy count as a full batch.
    pub fn due_bytes(&mut self) -> Result<usize> {
        let mut bytes = if self.to_visit.is_empty() { 0 } else { self.batch_bytes };
        for &channel in self.to_visit_first.iter().filter(|_| !self.closing) {
            if let Some(outbound) = self.outbound.get_mut(&channel).filter(|outbound| !outbound.stopped) {
                outbound.look_ahead(channel, &mut self.send_queue).map_err(corrupt_ring)?;
                bytes += outbound.backlog() as usize;
            }
        }
        Ok(bytes + self.send_queue.unsent_bytes())
    }

    /// Queues frames of the served channels, in turn, until the batch is full. Returns the bytes of
    /// data that it added, counted unpacked.
    pub fn fill_batch(&mut self) -> Result<u64> {
        let before = self.send_queue.payload_bytes;
        // A channel that is alone has nobody to make way for.
        let turn_bytes = if self.outbound.len() > 1 { self.batch_bytes } else { limits::FRAME_BYTES };
        while !self.send_queue.is_full(self.batch_bytes) && !self.closing {
            // Packing takes time, in which nothing is written or read.
            if self.send_queue.payload_bytes - before >= MOST_BYTES as u64 {
                break;
            }
            let next = self
                .to_visit_first
                .pop_front()
                .or_else(|| self.to_visit.pop_front_if(|_| !self.is_held_back));
            let Some(channel) = next else { break };
            let Some(outbound) = self.outbound.get_mut(&channel).filter(|outbound| !outbound.stopped) else {
                continue;
            };
            outbound.queued =
                outbound.visit(channel, &mut self.send_queue, turn_bytes).map_err(corrupt_ring)?;
            if outbound.queued {
                self.to_visit.push_back(channel);
            }
        }
        self.settle_retention();
        Ok(self.send_queue.payload_bytes - before)
    }

    /// Adds the bytes that are queued and not written to `slices`, which must be empty.
    pub fn to_transmit<'a>(&'a self, slices: &mut Slices<'a>) {
        self.send_queue.gather(slices, |body| self.outbound[&body.channel].bytes(body));
    }

    /// The first `len` of those bytes are written. The records among them stay where they are.
    pub fn on_written(&mut self, len: usize) {
        self.send_queue.on_written(len);
    }

    /// The socket has taken all that was written, through any stream in between.
    pub fn on_socket_has_all(&mut self) {
        self.send_queue.drop_written_receipts();
    }

    /// Nothing reads the next `len` written bytes any more, so their buffers go back to their writers.
    pub fn on_reusable(&mut self, len: usize) {
        let mut due = Vec::new();
        self.send_queue.on_reusable(len, |body| {
            let outbound = self.outbound.get_mut(&body.channel).expect("a channel outlives its lent bodies");
            outbound.on_reusable(&body);
            if outbound.stopped && outbound.lent_bodies == 0 {
                self.outbound.remove(&body.channel);
                due.extend(self.successors.remove_entry(&body.channel));
            }
        });
        for (channel, (outbound, opened)) in due {
            self.send_message(&opened);
            self.add_outbound(channel, *outbound);
        }
    }

    /// Handles the frames that a read has completed in `recv_buffer`, and passes on control messages.
    /// True if something went to a gate.
    pub fn receive(
        &mut self,
        recv_buffer: &mut RecvBuffer,
        now: Instant,
        mut deliver: impl FnMut(Message, usize) -> Result<(), Fault>,
    ) -> Result<bool> {
        self.liveness.on_heard(now);
        let outcome = loop {
            let admit = |header: &Header| match self.inbound.get(&header.channel) {
                Some(inbound) => inbound.admit(header.kind, header.len as usize),
                None => Ok(()),
            };
            let (header, body, moved_bytes) = match recv_buffer.next_frame(admit) {
                Ok(Some(frame)) => frame,
                Ok(None) => break Ok(()),
                Err(fault) => break Err(Error::protocol(&self.peer, fault)),
            };
            let bytes = &recv_buffer.slab().filled()[body.clone()];
            let handled = match header.kind {
                Kind::Heartbeat => Ok(()),
                Kind::Goodbye => break Err(Error::peer_lost(&self.peer, String::from_utf8_lossy(bytes))),
                Kind::Message => Message::decode(bytes).and_then(|message| deliver(message, bytes.len())),
                Kind::Credit { limit, scarce, window } => {
                    let outbound = self.outbound.get_mut(&header.channel);
                    if outbound.is_some_and(|outbound| outbound.on_credit(limit, scarce, window)) {
                        self.on_flushed(header.channel);
                    }
                    Ok(())
                }
                _ => self.on_frame(&header, recv_buffer.slab().view(body), moved_bytes, now),
            };
            if let Err(fault) = handled {
                break Err(Error::protocol(&self.peer, fault));
            }
        };
        let has_chunks = !self.touched.is_empty();
        // One signal and one grant for each channel, however many frames it got.
        while let Some(channel) = self.touched.pop() {
            if let Some(inbound) = self.inbound.get_mut(&channel) {
                inbound.touched = false;
                inbound.gate.raise();
                self.on_consumed(channel, now);
            }
        }
        if outcome.is_ok() && self.send_queue.unsent_bytes() > limits::MESSAGE_BACKLOG_BYTES {
            return Err(Error::protocol(&self.peer, "it sends requests and reads no answers"));
        }
        outcome.map(|()| has_chunks)
    }

    /// Takes a frame of a received channel, or one that concerns what is retained.
    fn on_frame(
        &mut self,
        header: &Header,
        body: View,
        moved_bytes: usize,
        now: Instant,
    ) -> Result<(), Fault> {
        let (kind, body) = match header.kind {
            Kind::Retain { bytes } => {
                let lent_bytes =
                    self.retained.resize(bytes, self.inbound.values().next().map(Inbound::lender));
                if bytes > 0 && !self.closing {
                    self.send_queue.push(Kind::Retaining { bytes: lent_bytes }, 0, &[]);
                }
                return Ok(());
            }
            Kind::Retaining { bytes } => {
                return self.send_queue.sent.on_retaining(bytes).map(|()| self.settle_retention());
            }
            Kind::Forget { bodies } => return self.retained.forget(bodies),
            Kind::Shared { alignment, packed } => {
                self.copied_bytes += (self.retained.add(body, alignment, packed)? + moved_bytes) as u64;
                return Ok(());
            }
            Kind::Repeat { alignment, sequence, records, remaining, backlog } => (
                Kind::Data { alignment, sequence, records, remaining, backlog, packed: false },
                self.retained.repeat(body.as_ref(), alignment)?,
            ),
            kind => (kind, body),
        };
        // Frames can be on their way while their channel closes.
        let Some(inbound) = self.inbound.get_mut(&header.channel) else { return Ok(()) };
        inbound.admit(kind, body.as_ref().len())?;
        let moved_bytes = if kind == header.kind { moved_bytes } else { 0 };
        self.copied_bytes += inbound.accept(kind, body, moved_bytes, now)? as u64;
        if !std::mem::replace(&mut inbound.touched, true) {
            self.touched.push(header.channel);
        }
        Ok(())
    }
}
