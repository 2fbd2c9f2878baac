//! Which of an I/O thread's writes go through the [`SendRing`].

#![deny(unsafe_code)]

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::send_ring::{MOST_SENDS, SendRing};
use crate::io::io_loop::IoLoop;
use crate::proto::control::ConnectionId;

pub(super) struct Sender {
    /// Made when it is first of use. If it cannot be had, each connection makes its own system call.
    ring: Option<Option<SendRing>>,
    zero_copy: bool,
    /// The connections without a stream that have a batch to write.
    ready: Vec<ConnectionId>,
}

impl Sender {
    pub(super) fn new(io_loop: &IoLoop) -> Self {
        let make = || SendRing::new(Some(io_loop.doorbell().fd()));
        let ring = io_loop.node.config.zero_copy_send.then(make).and_then(|ring| {
            ring.inspect_err(|error| log!(WARN, "sends are copied, as zero-copy send failed: {error}")).ok()
        });
        Self { zero_copy: ring.is_some(), ring: ring.map(Some), ready: Vec::new() }
    }

    /// Writes one batch on each connection. True if any has more that it could write at once.
    pub(super) fn send(&mut self, io_loop: &mut IoLoop) -> io::Result<bool> {
        if let (true, Some(Some(ring))) = (self.zero_copy, &mut self.ring) {
            ring.take_notices()?.for_each(|(id, write)| io_loop.on_notice(id, write));
        }
        let ready = io_loop.connections.iter().filter(|(_, it)| it.stream.is_none() && it.can_send());
        self.ready.clear();
        self.ready.extend(ready.map(|(id, _)| *id));
        // For one connection a plain `sendmsg` is the cheaper call.
        let ring = (self.ready.len() > usize::from(!self.zero_copy))
            .then(|| self.ring.get_or_insert_with(|| SendRing::new(None).ok()).as_mut());
        let Some(ring) = ring.flatten() else { return Ok(io_loop.send(|_| true)) };
        self.ready.retain(|&id| {
            let filled = io_loop.connections.get_mut(&id).map_or(Ok(()), |it| it.fill_batch());
            filled.map_err(|error| io_loop.fail(id, error)).is_ok()
        });
        for ids in self.ready.chunks(MOST_SENDS) {
            for sent in ring.send(ids.iter().map(|id| (*id, &io_loop.connections[id])))? {
                if let (Ok(len), Some(_)) = (&sent.outcome, sent.lent) {
                    io_loop.node.counters.zero_copy_bytes.fetch_add(*len as u64, Relaxed);
                }
                let connection = io_loop.connections.get_mut(&sent.connection);
                connection.expect("nothing has removed it").on_sent(sent.outcome, sent.lent);
            }
        }
        // A notice that came with those completions has raised the doorbell's eventfd, so a turn follows.
        Ok(io_loop.send(|connection| connection.stream.is_some()))
    }
}
