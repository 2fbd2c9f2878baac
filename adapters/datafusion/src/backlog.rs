//! Queues an output's batches beyond its credit while a sibling starves.
//!
//! A task's outputs may share an operator that feeds none of them while one is full. A consumer
//! that needs the empty one first, as a sort-preserving merge does, would then wait for ever.
//! So when one output has nothing to write while another is full, the full one's queue grows. After
//! such a stall, it may grow to twice what it needed without another wait.
//!
//! Shuffles and broadcasts never queue here, as DataFusion's own operators already queue for a stalled output.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::utils::memory::get_record_batch_memory_size;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use futures::{StreamExt, TryStreamExt};
use tokio::sync::watch;

/// An output that has had nothing to write for this long is starved. A shorter wait usually
/// means only that its plan is computing.
const STARVED_AFTER: Duration = Duration::from_millis(50);

/// How many of one request's outputs are starved.
#[derive(Clone, Default)]
pub(crate) struct Siblings(watch::Sender<usize>);

/// Counts an output as starved while it lives.
struct Starved<'a>(&'a Siblings);

impl Siblings {
    fn starve(&self) -> Starved<'_> {
        self.0.send_modify(|starved| *starved += 1);
        Starved(self)
    }

    fn is_any_starved(&self) -> bool {
        *self.0.borrow() > 0
    }

    async fn any_starved(&self) {
        // This cannot fail: `self` is a sender.
        let _ = self.0.subscribe().wait_for(|&starved| starved > 0).await;
    }
}

impl Drop for Starved<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|starved| *starved -= 1);
    }
}

/// One output's batches: those already taken from the plan, then the plan's.
pub(crate) struct Backlog {
    /// `None` once it has ended.
    plan: Option<SendableRecordBatchStream>,
    /// `None` where outputs cannot starve each other.
    siblings: Option<Siblings>,
    queue: VecDeque<(RecordBatch, usize)>,
    /// How long the queue may grow before anyone starves. It is twice what the last stall needed,
    /// so that stalls grow rare and their waits do not add up.
    allowance_batches: usize,
    reservation: MemoryReservation,
}

impl Backlog {
    pub(crate) fn new(
        plan: SendableRecordBatchStream,
        siblings: Option<Siblings>,
        pool: &Arc<dyn MemoryPool>,
    ) -> Self {
        Self {
            plan: Some(plan),
            siblings,
            queue: VecDeque::new(),
            allowance_batches: 0,
            reservation: MemoryConsumer::new("TidegateBacklog").register(pool),
        }
    }

    /// The next batch to write.
    pub(crate) async fn next(&mut self) -> Result<Option<RecordBatch>> {
        if let Some((batch, size_bytes)) = self.queue.pop_front() {
            self.reservation.shrink(size_bytes);
            return Ok(Some(batch));
        }
        let Some(plan) = &mut self.plan else {
            return Ok(None);
        };
        let Some(siblings) = &self.siblings else {
            return plan.try_next().await;
        };
        if let Ok(next) = tokio::time::timeout(STARVED_AFTER, plan.try_next()).await {
            return next;
        }
        let _starved = siblings.starve();
        plan.try_next().await
    }

    /// Takes batches from the plan whenever a sibling needs it to. Run it while a write waits for
    /// credit: it is cancel-safe, and ends only with an error.
    pub(crate) async fn fill(&mut self) -> Result<std::convert::Infallible> {
        while let (Some(plan), Some(siblings)) = (&mut self.plan, &self.siblings) {
            if self.queue.len() >= self.allowance_batches {
                siblings.any_starved().await;
            }
            let Some(batch) = plan.next().await.transpose()? else {
                self.plan = None;
                break;
            };
            let size_bytes = get_record_batch_memory_size(&batch);
            let starved = siblings.is_any_starved();
            match self.reservation.try_grow(size_bytes) {
                Ok(()) if starved => self.allowance_batches = 2 * (self.queue.len() + 1),
                Ok(()) => {}
                Err(refusal) if starved => return Err(refusal),
                Err(_) => {
                    // No sibling is starved, so keep this batch and go back to waiting for credit.
                    self.reservation.grow(size_bytes);
                    self.allowance_batches = 0;
                }
            }
            self.queue.push_back((batch, size_bytes));
            tokio::task::coop::consume_budget().await;
        }
        std::future::pending().await
    }
}
