//! A feed that crashes and restarts, with a late and a slow subscriber. Each is a process of its own.
//!
//! The feed stores numbered ticks, and waits for nobody. After its crash it appends to the same log. The *slow*
//! subscriber is there from the start, and reads the files whenever it has fallen behind. The *late* one starts after
//! the crash. Both check that they get every tick once, and in order.
//!
//! ```text
//! cargo run --release --example feed
//! ```

use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, thread};

use tidegate::{ErrorKind, Item, Node, Position, Store};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TICKS: u64 = 1_000_000;

/// Writes the ticks that the log lacks, and then serves the log until the process is ended.
fn feed(address: &str, folder: &Path, crash_at: Option<u64>) -> Result<()> {
    let node = Node::builder().listen(address).start()?;
    let store = Store::new(folder).append(true).keep_for(Duration::from_secs(3600));
    let mut ticks = node.partition("ticks").store(store).open()?;
    // A real feed would now ask its source for everything from this sequence number on.
    let first = ticks.append_point(0).map_or(0, |point| point.records);
    println!("feed: starts at tick {first}");
    for tick in first..TICKS {
        if crash_at == Some(tick) {
            println!("feed: crashes at tick {tick}");
            std::process::exit(1);
        }
        ticks.write(0, &tick.to_le_bytes())?;
        if tick % 1000 == 0 {
            thread::sleep(Duration::from_millis(1));
        }
    }
    ticks.finish().wait()?;
    loop {
        thread::park();
    }
}

/// Reads every tick, and stalls after each 100,000.
fn subscribe(name: &str, address: &str, stall: Duration) -> Result<()> {
    let node = Node::builder().start()?;
    let open = |start| node.gate().channel(address, "ticks", 0).starting_at(start).reconnect(true).open();
    // `Position::LATEST` would leave the history out.
    let (mut gate, mut next, mut has_lost_feed) = (open(Position::START)?, 0, false);
    loop {
        match gate.next() {
            Ok(Some(Item::Records(records))) => {
                for record in records {
                    assert_eq!(u64::from_le_bytes(record.try_into()?), next);
                    next += 1;
                    if next % 100_000 == 0 {
                        thread::sleep(stall);
                    }
                }
            }
            Ok(Some(Item::Reconnecting { .. })) => {
                println!("{name}: lost the feed at tick {next}");
                has_lost_feed = true;
            }
            Ok(Some(_)) => {}
            Ok(None) => break,
            // It has read ticks that the crash took out of the log. This feed writes the same ones again, so it
            // is safe to go on by their number. Otherwise, go back to a checkpoint.
            Err(error) if error.kind() == ErrorKind::NoSuchPosition && has_lost_feed => {
                println!("{name}: was ahead of the log, and waits for tick {next}");
                (gate, has_lost_feed) = (open(Position::after_records(next))?, false);
            }
            Err(error) => return Err(error.into()),
        }
    }
    assert_eq!(next, TICKS);
    println!("{name}: has all {next} ticks");
    Ok(())
}

/// A child process, which is ended when this is dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Plays the role that the environment names. Without one, it starts the others: `launch` runs this program again.
pub fn run(launch: impl Fn() -> Command) -> Result<()> {
    if let (Ok(role), Ok(address), Some(folder)) =
        (env::var("FEED_ROLE"), env::var("FEED_ADDRESS"), env::var_os("FEED_FOLDER"))
    {
        return match role.as_str() {
            "crashing feed" => feed(&address, folder.as_ref(), Some(TICKS / 2)),
            "feed" => feed(&address, folder.as_ref(), None),
            "slow" => subscribe("slow", &address, Duration::from_millis(200)),
            name => subscribe(name, &address, Duration::ZERO),
        };
    }
    let (address, folder) = (format!("shm://feed-{}", std::process::id()), tempfile::tempdir()?);
    let start = |role: &str| {
        let mut command = launch();
        command.env("FEED_ROLE", role).env("FEED_ADDRESS", &address).env("FEED_FOLDER", folder.path());
        command.spawn().map(Process)
    };
    let slow = start("slow")?;
    start("crashing feed")?.0.wait()?;
    let _feed = start("feed")?;
    for mut subscriber in [start("late")?, slow] {
        if !subscriber.0.wait()?.success() {
            return Err("a subscriber has failed".into());
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let program = env::current_exe()?;
    run(|| Command::new(&program))
}
