//! When an I/O thread polls for the next bytes instead of sleeping.
//!
//! Whoever delivers bytes to a sleeping thread must interrupt its core, and that costs more than the
//! rest of a round trip on a fast network. Polling costs CPU time, so it needs a sign that bytes are near.

use std::time::{Duration, Instant};

/// A read this large is part of a stream, whose next bytes are probably on their way.
const STREAM_READ_BYTES: usize = 32 << 10;
const STREAM_POLL: Duration = Duration::from_micros(50);
/// Requests and answers this close together are a conversation. It covers a round trip with sleeps.
const CONVERSATION_POLL: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(super) struct BusyPoll {
    until: Option<Instant>,
    /// It was a conversation that set `until`.
    for_conversation: bool,
    last_small_read: Option<Instant>,
    /// A writer has flushed since that read.
    has_answered: bool,
}

impl BusyPoll {
    /// A writer has flushed a channel that this thread serves.
    pub(super) fn on_flushed(&mut self) {
        self.has_answered = true;
    }

    /// `len` bytes have come on a connection that receives a channel.
    pub(super) fn on_read(&mut self, len: usize, now: Instant) {
        let is_stream = len >= STREAM_READ_BYTES;
        let before = std::mem::replace(&mut self.last_small_read, (!is_stream).then_some(now));
        let has_answered = std::mem::take(&mut self.has_answered);
        if is_stream {
            (self.until, self.for_conversation) = (Some(now + STREAM_POLL), false);
        } else if has_answered && before.is_some_and(|before| now - before < CONVERSATION_POLL) {
            (self.until, self.for_conversation) = (Some(now + CONVERSATION_POLL), true);
        }
    }

    /// Whether the thread should give way to others and look again, and not sleep yet.
    pub(super) fn is_on(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.until = self.until.filter(|until| now() < *until);
        self.until.is_some()
    }

    /// Whether it polls, and for the next part of a conversation.
    pub(super) fn is_in_conversation(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.for_conversation && self.is_on(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it polls 10 µs and 1 ms after the last of some reads.
    fn polls_after(len: usize, gap_micros: u64, answers: bool) -> [bool; 2] {
        let (mut poll, mut now) = (BusyPoll::default(), Instant::now());
        for _ in 0..3 {
            if answers {
                poll.on_flushed();
            }
            now += Duration::from_micros(gap_micros);
            poll.on_read(len, now);
        }
        [10, 1000].map(|micros| {
            let then = now + Duration::from_micros(micros);
            let (is_in_conversation, is_on) = (poll.is_in_conversation(|| then), poll.is_on(|| then));
            assert_eq!(is_in_conversation, is_on && len < STREAM_READ_BYTES);
            is_on
        })
    }

    #[test]
    fn only_a_stream_or_a_quick_conversation_keeps_the_thread_awake_and_not_for_long() {
        assert_eq!(polls_after(STREAM_READ_BYTES, 1000, false), [true, false]);
        assert_eq!(polls_after(100, 90, true), [true, false]);
        assert_eq!(polls_after(100, 90, false), [false, false]);
        assert_eq!(polls_after(100, 1000, true), [false, false]);
    }
}
