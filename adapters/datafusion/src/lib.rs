//! The data plane of `datafusion-distributed` over Tidegate.
//!
//! Plans still reach workers over gRPC. The record batches between stages travel through shared
//! memory on one host, and over Tidegate's TCP between hosts. `docs/datafusion.md` shows how to
//! adopt it.
//!
//! A consumer asks for a range of a task's outputs with one gRPC call, which carries no rows. When an output has
//! its first row, the worker opens a partition for it and sends back its name. So each output is a channel with its
//! own credit, and an empty one costs no memory. Outputs that a plan never reads stop when the query ends. A task
//! whose consumer is on its own worker takes no part: `datafusion-distributed` hands its batches over directly.
//!
//! A pool is a little over three times its first batch, from 64 KiB to 4 MiB. A batch over a third of its pool is
//! cut by rows, unless it has nested columns or an ordered dictionary.
//!
//! A worker's error keeps its text and its `Context` layers. Variants that hold a text, most `ArrowError`s and
//! `IoError` keep their variant too. The others arrive as `External`.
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
