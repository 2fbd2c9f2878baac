//! A stage's process: it opens its channels, and runs the stage's loop.

use serde::{Deserialize, Serialize};
use tidegate::{CheckpointMode, Input, InputBuilder, KeyGroups, Node};

use super::store::{Store, StoredCheckpoint};
use super::{sink, source, window};
use crate::worker::{self, Result};

pub const PARTITION: &str = "out";
pub const RESULTS_FILE: &str = "results.txt";
/// Of each source, for the job's life. It is the most window workers that there can be.
pub const SUBPARTITIONS: usize = 6;
/// Small, so that the sink holds the workers back although there is little data.
const POOL_BYTES: usize = 64 << 10;

/// What a process is started for.
#[derive(Serialize, Deserialize)]
pub struct Role {
    pub stage: String,
    pub index: usize,
    /// The number of processes in its stage.
    pub count: usize,
    pub upstream: Vec<String>,
    pub from: StoredCheckpoint,
    /// Older barriers belong to an abandoned attempt.
    pub first_barrier_id: u64,
}

fn open_input(node: &Node, role: &Role) -> Result<InputBuilder> {
    let subpartitions = match role.stage.as_str() {
        "window" => KeyGroups::with_groups(role.count, SUBPARTITIONS)?.owned_by(role.index),
        _ => role.index..role.index + 1,
    };
    let mut gate = node.gate();
    for address in &role.upstream {
        gate = subpartitions.clone().fold(gate, |gate, number| gate.channel(address, PARTITION, number));
    }
    let input = Input::builder(gate.open()?).mode(CheckpointMode::Unaligned).consumers(role.count);
    Ok(if role.stage == "window" { input.partial_restart(role.first_barrier_id) } else { input })
}

/// The whole life of a stage's process.
pub fn work(role: &[String]) -> Result<()> {
    let _exits_with_its_parent = worker::orders();
    let role: Role = serde_json::from_str(&role.concat())?;
    let node = Node::builder().listen("127.0.0.1:0").start()?;
    worker::report(&node.addresses()[0]);

    let (input, output) = (open_input(&node, &role)?, node.partition(PARTITION));
    let Role { stage, index, from, .. } = role;
    let (log, store) = (from.folder.join(format!("log-{index}")), Store::new(from.clone(), &stage, index));
    match stage.as_str() {
        "source" => source::run(index, input, output.subpartitions(SUBPARTITIONS).store(log), store)?,
        "window" => window::run(input, output.pool_bytes(POOL_BYTES).max_reserve_bytes(1024), store)?,
        _ => sink::run(input, &from.folder.join(RESULTS_FILE), store)?,
    }
    worker::report("done");
    Ok(())
}
