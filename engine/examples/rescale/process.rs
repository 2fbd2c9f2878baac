//! A stage's process: it opens its channels, and runs the stage's loop.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate::{CheckpointMode, Input, InputBuilder, Node, Position};

use super::rescaling::KEY_GROUPS;
use super::store::{Store, StoredCheckpoint};
use super::{sink, source, window};
use crate::worker::{self, Result};

pub const PARTITION: &str = "out";
pub const RESULTS_FILE: &str = "results.txt";
/// Small, so that the sink holds the sources back although there is little data.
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
    /// It keeps its output on disk, so that the next stage can restart without it.
    pub stores_output: bool,
    /// Set if the stage before it has run on. Older barriers belong to the abandoned attempt.
    pub first_barrier_id: Option<u64>,
}

fn open_input(node: &Node, role: &Role) -> Result<InputBuilder> {
    let start = role.first_barrier_id.map_or(Position::START, |_| Position::after_barrier(role.from.id));
    let mut gate = node.gate();
    for address in &role.upstream {
        gate = gate.channel(address, PARTITION, role.index).starting_at(start);
    }
    let input = Input::builder(gate.open()?).mode(CheckpointMode::Unaligned).consumers(role.count);
    Ok(role.first_barrier_id.into_iter().fold(input, InputBuilder::partial_restart))
}

/// The whole life of a stage's process.
pub fn work(role: &[String]) -> Result<()> {
    let _exits_with_its_parent = worker::orders();
    let role: Role = serde_json::from_str(&role.concat())?;
    let node = Node::builder().listen("127.0.0.1:0").start()?;
    worker::report(&node.addresses()[0]);

    let input = open_input(&node, &role)?;
    let Role { stage, index, from, stores_output, .. } = role;
    let mut output = node.partition(PARTITION).pool_bytes(POOL_BYTES).max_reserve_bytes(1024);
    if stores_output {
        output = output.store(from.folder.join(format!("{stage}-{index}-output")));
    }
    let store = Store::new(from.clone(), &stage, index);
    match stage.as_str() {
        "source" => {
            source::run(
                index,
                input,
                output.subpartitions(from.workers).key_groups(KEY_GROUPS).open()?,
                store,
            )?;
        }
        "window" => window::run(input, output.open()?, store)?,
        _ => sink::run(input, &from.folder.join(RESULTS_FILE), store)?,
    }
    // A stored partition's end is durable before it is read, so its consumers may still be reading.
    node.shutdown_timeout(Duration::from_secs(60))?;
    worker::report("done");
    Ok(())
}
