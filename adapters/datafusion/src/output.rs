//! Writes one output of a task to a partition of its own.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use futures::FutureExt;
use tidegate::Finish;
use tidegate_arrow::BatchWriter;
use tokio::sync::mpsc::UnboundedSender;
use uuid::Uuid;

use crate::backlog::Backlog;
use crate::failure::external;
use crate::pools::{PoolShare, Pools};
use crate::protocol::{Location, Notice, State};

/// Tells the consumer about one output.
pub(crate) struct Notifier {
    output: u64,
    notices: UnboundedSender<Notice>,
}

impl Notifier {
    pub(crate) fn new(output: usize, notices: UnboundedSender<Notice>) -> Self {
        let output = output as u64;
        Self { output, notices }
    }

    pub(crate) fn send(&self, state: State) {
        // The send fails only if the gRPC call has ended, which also stops this output.
        let _ = self.notices.send(Notice { output: self.output, state: Some(state) });
    }
}

pub(crate) struct Output {
    /// Stage, task and partition, for whoever reads the node's metrics.
    pub label: String,
    pub address: Arc<str>,
    pub pools: Arc<Pools>,
    pub notifier: Notifier,
}

impl Output {
    /// Runs until the consumer has read everything, or until it is aborted.
    pub(crate) async fn run(self, backlog: Backlog) {
        let mut channel = None;
        let written = AssertUnwindSafe(self.write_all(backlog, &mut channel));
        let written = written.catch_unwind().await.unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            Err(exec_datafusion_err!("a task panicked: {}", text.unwrap_or("no message")))
        });
        let error = match written {
            Ok(()) => match channel.take() {
                None => return self.notifier.send(State::Empty(())),
                Some((writer, _share)) => match Delivery(Some(writer.finish())).wait().await {
                    Ok(()) => return,
                    Err(error) => external(error),
                },
            },
            Err(error) => error,
        };
        tracing::debug!(output = self.label, %error, "an output failed");
        self.notifier.send(State::Failed((&error).into()));
        // Keep the channel open until the consumer releases the output. Closing it now could
        // deliver a generic channel error before the notice, which has the real one.
        std::future::pending().await
    }

    /// The partition opens with the first row: the batch tells how large a pool it needs.
    async fn write_all(
        &self,
        mut backlog: Backlog,
        channel: &mut Option<(BatchWriter, PoolShare)>,
    ) -> Result<()> {
        while let Some(batch) = backlog.next().await? {
            if batch.num_rows() == 0 {
                continue;
            }
            let size_bytes = encoded_bytes(&batch);
            let (writer, share) = match channel {
                Some(channel) => channel,
                None => channel.insert(self.open(size_bytes)?),
            };
            for piece in split(&batch, size_bytes.div_ceil(share.record_bytes())) {
                tokio::select! {
                    biased;
                    written = writer.write_async(0, &piece) => written.map_err(external)?,
                    Err(error) = backlog.fill() => return Err(error),
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    fn open(&self, batch_bytes: usize) -> Result<(BatchWriter, PoolShare)> {
        // A plan that is executed again has the same task keys, but needs new partition names.
        let name = format!("datafusion-{}-{}", self.label, Uuid::new_v4().simple());
        let (partition, share) = self.pools.open(&name, batch_bytes).map_err(external)?;
        self.notifier.send(State::Ready(Location { address: self.address.to_string(), partition: name }));
        Ok((BatchWriter::new(partition), share))
    }
}

/// The wait for a finished output to be read. Dropping it early aborts the partition, which the node
/// would otherwise keep for a consumer that will never come.
struct Delivery(Option<Finish>);

impl Delivery {
    async fn wait(mut self) -> Result<(), tidegate::Error> {
        let delivered = self.0.as_mut().expect("only this call takes it").await;
        self.0 = None;
        delivered
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if let Some(finish) = self.0.take() {
            finish.abort("its consumer released it");
        }
    }
}

/// Roughly the size of the record that `batch` would make.
fn encoded_bytes(batch: &RecordBatch) -> usize {
    let column_bytes = batch.columns().iter().map(|column| {
        let view_bytes = column.len() * size_of::<u128>();
        match column.data_type() {
            DataType::Utf8View => view_bytes + column.as_string_view().total_buffer_bytes_used(),
            DataType::BinaryView => view_bytes + column.as_binary_view().total_buffer_bytes_used(),
            _ => {
                (column.to_data().get_slice_memory_size()).unwrap_or_else(|_| column.get_buffer_memory_size())
            }
        }
    });
    column_bytes.sum()
}

/// Cuts a batch into about `pieces` runs of rows, so that each is read in place from a small pool.
///
/// A batch stays whole if each piece could carry all of a column's values: with an ordered dictionary, or with a
/// nested type, which may have such a dictionary or a list view in it.
fn split(batch: &RecordBatch, pieces: usize) -> impl Iterator<Item = RecordBatch> {
    let stays_whole =
        |field: &FieldRef| field.data_type().is_nested() || field.dict_is_ordered() == Some(true);
    let rows = batch.num_rows();
    let piece_rows = match batch.schema_ref().fields().iter().any(stays_whole) {
        true => rows,
        false => rows.div_ceil(pieces.max(1)),
    };
    (0..rows).step_by(piece_rows).map(move |start| batch.slice(start, piece_rows.min(rows - start)))
}
