//! Reads one output of a remote task through a gate of its own.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::exec_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder};
use datafusion_distributed::{BytesCounterMetric, BytesMetricExt};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tidegate::{Node, Transport};
use tidegate_arrow::{BatchReader, Received};
use tokio::sync::mpsc::{Sender, UnboundedReceiver, UnboundedSender};
use url::Url;

use crate::address;
use crate::failure::external;
use crate::protocol::{Location, Order, State};

/// The worker that inputs read from, and how they reach it.
pub(crate) struct Source {
    pub node: Node,
    pub url: Url,
    pub tcp_only: bool,
}

impl Source {
    fn open(&self, location: &Location) -> Result<BatchReader, tidegate::Error> {
        let mut address = address::dialable(&location.address, &self.url)?;
        if self.tcp_only {
            address = address.tcp_only();
        }
        let gate = self.node.gate().name(&location.partition);
        let gate = gate.channel(address, &location.partition, 0).open()?;
        Ok(BatchReader::new(gate))
    }

    fn blame(&self, error: DataFusionError) -> DataFusionError {
        error.context(format!("reading from the worker at {}", self.url))
    }
}

pub(crate) struct Input {
    source: Arc<Source>,
    output: u64,
    states: UnboundedReceiver<Result<State>>,
    orders: UnboundedSender<Order>,
    reader: Option<BatchReader>,
    local_bytes: BytesCounterMetric,
    tcp_bytes: BytesCounterMetric,
    batches: Count,
}

impl Input {
    pub(crate) fn new(
        source: Arc<Source>,
        output: u64,
        states: UnboundedReceiver<Result<State>>,
        orders: UnboundedSender<Order>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Self {
        Self {
            source,
            output,
            states,
            orders,
            reader: None,
            local_bytes: MetricBuilder::new(metrics).bytes_counter("tidegate_local_bytes"),
            tcp_bytes: MetricBuilder::new(metrics).bytes_counter("tidegate_tcp_bytes"),
            batches: MetricBuilder::new(metrics).global_counter("msg_count"),
        }
    }

    /// The stream signals `start` when it is first polled. It releases the output when it ends,
    /// fails or is dropped.
    pub(crate) fn into_stream(self, start: Sender<()>) -> BoxStream<'static, Result<RecordBatch>> {
        let batches =
            stream::try_unfold(self, async |mut input| Ok(input.next().await?.map(|batch| (batch, input))));
        let started = async move {
            // The send fails only if another input of this task has signalled already.
            let _ = start.try_send(());
            Ok::<_, DataFusionError>(batches)
        };
        stream::once(started).try_flatten().boxed()
    }

    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        let source = &self.source;
        loop {
            let state = match &mut self.reader {
                None => self.states.recv().await,
                Some(reader) => tokio::select! {
                    biased;
                    state = self.states.recv() => state,
                    // A gate that always has data must not keep its thread from other tasks.
                    received = tokio::task::coop::cooperative(reader.next_async()) => {
                        match received {
                            Some(Ok(Received::Batch { batch, .. })) => {
                                self.batches.add(1);
                                return Ok(Some(batch));
                            }
                            Some(Ok(Received::Event { .. })) => continue,
                            Some(Err(error)) => return Err(source.blame(external(error))),
                            None => return Ok(None),
                        }
                    }
                },
            };
            let state = state.unwrap_or_else(|| Err(exec_datafusion_err!("the task was stopped")));
            match state.map_err(|error| source.blame(error))? {
                State::Ready(location) if self.reader.is_none() => {
                    let reader = source.open(&location);
                    self.reader = Some(reader.map_err(|error| source.blame(external(error)))?);
                }
                State::Empty(()) if self.reader.is_none() => return Ok(None),
                State::Failed(failure) => return Err(failure.into()),
                _ => return Err(source.blame(exec_datafusion_err!("an output began twice"))),
            }
        }
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        if let Some(reader) = &mut self.reader {
            for channel in reader.gate_mut().metrics().channels {
                let counter = match channel.transport {
                    Some(Transport::Tcp) => &self.tcp_bytes,
                    _ => &self.local_bytes,
                };
                counter.add_bytes(channel.bytes as usize);
            }
        }
        // The send fails only if the gRPC call has ended, which releases every output.
        let _ = self.orders.send(Order::Release(self.output));
    }
}
