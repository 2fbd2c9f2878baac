//! The layers above the gate, through the public API.

mod alignment;
mod codec;
#[path = "../common/mod.rs"]
mod common;
mod control;
mod deadlocks;
mod debloat;
mod exactly_once;
mod logs;
mod membership;
mod orders;
mod overdraft;
mod overtaking;
mod partial_restart;
mod pipeline;
mod redistribute;
mod rescale;
mod rescaling;
mod restart_position;
mod rig;
mod stage;
mod state;
mod traces;
mod unaligned;

#[path = "../../examples/exactly_once/consumer.rs"]
mod consumer;
#[path = "../../examples/exactly_once/job.rs"]
mod job;
#[path = "../../examples/replay_trace/player.rs"]
mod player;
#[path = "../../examples/exactly_once/producer.rs"]
mod producer;
#[path = "../../examples/replay_trace/trace.rs"]
mod trace;
#[path = "../../examples/exactly_once/worker.rs"]
mod worker;
