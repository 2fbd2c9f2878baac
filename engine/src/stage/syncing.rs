//! Makes a barrier durable in a stage's stored outputs. A restart appends after it, so the checkpoint is not
//! complete before that, whether or not anybody reads those outputs.

use std::sync::mpsc::{Receiver, TryRecvError};
use std::task::{Poll, Waker};

use tidegate_transport::Result;

use super::output::Output;

pub(super) struct OutputSync {
    pub id: u64,
    /// The stored outputs that have not answered, by their numbers. Each is asked once its queue, and so the
    /// barrier, has been sent.
    pending: Vec<(usize, Option<Receiver<Result<()>>>)>,
}

impl OutputSync {
    /// `None` if no output is stored.
    pub fn new(id: u64, outputs: &[Output]) -> Option<Self> {
        let stored = (0..outputs.len()).filter(|&index| outputs[index].store().is_some());
        Some(Self { id, pending: stored.map(|index| (index, None)).collect() })
            .filter(|it| !it.pending.is_empty())
    }

    /// The error is the number of an output that has failed to take the barrier, or to sync it.
    pub fn poll(&mut self, outputs: &[Output], waker: &Waker) -> Poll<Result<(), usize>> {
        let mut failed = None;
        self.pending.retain_mut(|(index, answer)| {
            let output = &outputs[*index];
            if answer.is_none() && !output.is_backed_up() {
                if output.sent_barrier != Some(self.id) {
                    failed = Some(*index);
                    return false;
                }
                *answer = output.store().map(|store| store.begin_sync(waker.clone()));
            }
            match answer.as_ref().map(Receiver::try_recv) {
                None | Some(Err(TryRecvError::Empty)) => return true,
                Some(Ok(Ok(()))) => {}
                Some(_) => failed = Some(*index),
            }
            false
        });
        match failed {
            None if !self.pending.is_empty() => Poll::Pending,
            _ => Poll::Ready(failed.map_or(Ok(()), Err)),
        }
    }
}
