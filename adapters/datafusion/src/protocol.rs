//! The one gRPC call that the adapter adds. It carries no rows.
//!
//! ```text
//! consumer                                 worker
//!    Execute(task, outputs)   ──────►
//!                             ◄──────      Ready(address, name) or Empty, for each output
//!                             ◄──────      Failed(error), for an output, at any time
//!    Release(output)          ──────►      stops that output and frees its memory
//!    end of the call          ──────►      stops them all
//!
//! coordinator                              worker
//!    Lease(task)              ──────►
//!    end of the call          ──────►      the query is over: stops the task's outputs
//! ```

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion_distributed::{ExecuteTaskRequest, MaybeEncoded, ProducerHead, TaskKey};
use prost::{Message, Oneof};
use tonic::Status;
use uuid::Uuid;

use crate::failure::Failure;

pub(crate) const SERVICE_NAME: &str = "tidegate.datafusion.v1.Exchange";
pub(crate) const CALL_PATH: &str = "/tidegate.datafusion.v1.Exchange/Open";

/// The most partitions that a request may name, or ask a task to be split into.
const MAX_OUTPUTS: u64 = 1 << 20;

#[derive(Message)]
pub(crate) struct Command {
    #[prost(oneof = "Order", tags = "1, 2, 3")]
    pub order: Option<Order>,
}

#[derive(Oneof)]
pub(crate) enum Order {
    #[prost(message, tag = "1")]
    Execute(Execute),
    /// An output, counted from the first one that was asked for.
    #[prost(uint64, tag = "2")]
    Release(u64),
    #[prost(message, tag = "3")]
    Lease(Task),
}

#[derive(Message)]
pub(crate) struct Task {
    #[prost(fixed64, tag = "1")]
    query_high: u64,
    #[prost(fixed64, tag = "2")]
    query_low: u64,
    #[prost(uint64, tag = "3")]
    stage: u64,
    #[prost(uint64, tag = "4")]
    number: u64,
}

#[derive(Message)]
pub(crate) struct Execute {
    #[prost(message, required, tag = "1")]
    task: Task,
    #[prost(uint64, tag = "2")]
    start: u64,
    #[prost(uint64, tag = "3")]
    end: u64,
    #[prost(oneof = "Head", tags = "4, 5")]
    head: Option<Head>,
}

#[derive(Oneof)]
enum Head {
    #[prost(uint64, tag = "4")]
    Broadcast(u64),
    #[prost(bytes, tag = "5")]
    Repartition(Vec<u8>),
}

#[derive(Message)]
pub(crate) struct Notice {
    /// Counted from the first output that was asked for.
    #[prost(uint64, tag = "1")]
    pub output: u64,
    #[prost(oneof = "State", tags = "2, 3, 4")]
    pub state: Option<State>,
}

#[derive(Oneof)]
pub(crate) enum State {
    #[prost(message, tag = "2")]
    Ready(Location),
    /// The output ended without a row, so it never had a partition.
    #[prost(message, tag = "3")]
    Empty(()),
    #[prost(message, tag = "4")]
    Failed(Failure),
}

/// Where a gate finds an output.
#[derive(Message)]
pub(crate) struct Location {
    #[prost(string, tag = "1")]
    pub address: String,
    #[prost(string, tag = "2")]
    pub partition: String,
}

impl From<TaskKey> for Task {
    fn from(key: TaskKey) -> Self {
        let (query_high, query_low) = key.query_id.as_u64_pair();
        Self { query_high, query_low, stage: key.stage_id as u64, number: key.task_number as u64 }
    }
}

impl From<Task> for TaskKey {
    fn from(task: Task) -> Self {
        Self {
            query_id: Uuid::from_u64_pair(task.query_high, task.query_low),
            stage_id: task.stage as usize,
            task_number: task.number as usize,
        }
    }
}

impl Execute {
    pub(crate) fn new(request: ExecuteTaskRequest, context: &Arc<TaskContext>) -> Result<Self> {
        Ok(Self {
            task: request.task_key.into(),
            start: request.target_partition_start as u64,
            end: request.target_partition_end as u64,
            head: match request.producer_head {
                ProducerHead::None => None,
                ProducerHead::BroadcastExec { output_partitions } => {
                    Some(Head::Broadcast(output_partitions as u64))
                }
                ProducerHead::RepartitionExec { partitioning } => {
                    Some(Head::Repartition(partitioning.encode(context)?))
                }
            },
        })
    }

    pub(crate) fn into_request(self) -> Result<ExecuteTaskRequest, Status> {
        let Self { start, end, .. } = self;
        if start > end || end > MAX_OUTPUTS {
            return Err(Status::invalid_argument(format!(
                "outputs {start}..{end} are not a range within 0..{MAX_OUTPUTS}"
            )));
        }
        Ok(ExecuteTaskRequest {
            task_key: self.task.into(),
            target_partition_start: start as usize,
            target_partition_end: end as usize,
            producer_head: match self.head {
                None => ProducerHead::None,
                Some(Head::Broadcast(outputs)) if outputs > MAX_OUTPUTS => {
                    return Err(Status::invalid_argument(format!(
                        "a broadcast to {outputs} outputs passes the limit of {MAX_OUTPUTS}"
                    )));
                }
                Some(Head::Broadcast(outputs)) => {
                    ProducerHead::BroadcastExec { output_partitions: outputs as usize }
                }
                Some(Head::Repartition(partitioning)) => {
                    ProducerHead::RepartitionExec { partitioning: MaybeEncoded::Encoded(partitioning) }
                }
            },
        })
    }
}
