//! The data plane of `datafusion-distributed` over Tidegate.
//!
//! Plans still reach workers over gRPC. The record batches between stages travel through shared
//! memory on one host, and over Tidegate's TCP between hosts. `docs/datafusion.md` shows how to
//! adopt it.
//!
//! One request for a task's outputs passes through these files in order:
//!
//! | File | Side | Job |
//! | --- | --- | --- |
//! | `resolver.rs` | consumer | Asks for the outputs, and routes the worker's notices to them. |
//! | `grpc.rs` | consumer | Keeps a gRPC channel to each worker. |
//! | `protocol.rs`, `failure.rs` | both | The gRPC call, its messages, and errors as data. |
//! | `service.rs` | producer | Executes the task, and stops what nobody reads. |
//! | `output.rs` | producer | Writes one output to a partition of its own. |
//! | `pools.rs`, `backlog.rs` | producer | Size its pool, and queue beyond its credit. |
//! | `address.rs` | consumer | Finds the worker's node. |
//! | `input.rs` | consumer | Reads one output through a gate of its own. |

#![forbid(unsafe_code)]

mod address;
mod backlog;
mod failure;
mod grpc;
mod input;
mod output;
mod pools;
mod protocol;
mod resolver;
mod service;

pub use resolver::TidegateResolver;
pub use service::TidegateService;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/datafusion.md")]
struct Manual;
