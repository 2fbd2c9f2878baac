//! The supervisor: starts the processes, kills the consumer, and restarts all of them.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use tidegate::ErrorKind;

use super::worker::{self, Result, Worker};
use super::{consumer, producer};

pub const PRODUCERS: u64 = 3;

pub struct Outcome {
    /// The consumer's output: a line of window, key and count for each pair that occurred.
    pub counts: String,
    /// The checkpoint that each restart began from.
    pub restarts: Vec<u64>,
}

/// Runs the job to its end. `launch` gives a command that starts a process which calls [`work`].
pub fn run(launch: &dyn Fn() -> Command, kills: usize) -> Result<Outcome> {
    let folder = tempfile::tempdir()?;
    let mut restarts = Vec::new();
    for _ in 0..kills {
        let (mut consumer, _producers) = start(launch, folder.path())?;
        for _ in 0..fastrand::u32(1..8) {
            consumer.next_report();
        }
        std::thread::sleep(Duration::from_micros(fastrand::u64(..3000)));
        consumer.kill();
        restarts.push(consumer::last_checkpoint(folder.path())?);
    }
    let (mut consumer, _producers) = start(launch, folder.path())?;
    while consumer.next_report().ok_or("the consumer failed")? != "done" {}
    let counts = std::fs::read_to_string(folder.path().join(consumer::COUNTS_FILE))?;
    Ok(Outcome { counts, restarts })
}

fn start(launch: &dyn Fn() -> Command, folder: &Path) -> Result<(Worker, Vec<Worker>)> {
    let checkpoint = consumer::last_checkpoint(folder)?.to_string();
    let mut consumer = Worker::spawn(launch(), &["consumer", &folder.to_string_lossy()])?;
    let mut producers = Vec::new();
    for index in 0..PRODUCERS {
        let mut producer = Worker::spawn(launch(), &["producer", &index.to_string(), &checkpoint])?;
        consumer.order(&producer.next_report().ok_or("a producer failed")?)?;
        producers.push(producer);
    }
    Ok((consumer, producers))
}

/// The whole life of a worker process.
pub fn work(role: &[String]) -> Result<()> {
    let orders = worker::orders();
    match role {
        [name, index, checkpoint] if name == "producer" => {
            // Losing the consumer is no news: the supervisor has killed it.
            producer::run(index.parse()?, checkpoint.parse()?)
                .or_else(|error| if error.kind() == ErrorKind::PeerLost { Ok(()) } else { Err(error.into()) })
        }
        [name, folder] if name == "consumer" => {
            consumer::run(Path::new(folder), orders.iter().take(PRODUCERS as usize))
        }
        _ => Err(format!("unknown role {role:?}").into()),
    }
}
