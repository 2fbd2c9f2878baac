//! A feed with subscribers that come and go, each in a process of its own.
//!
//! The feed writes numbered ticks, whether or not anybody listens. A *late* subscriber joins after a while, and
//! holds the feed back rather than lose a tick. A *slow* one keeps stalling, and skips to the latest tick
//! when it has fallen too far behind. Each checks that it can account for every tick since it joined.
//!
//! ```text
//! cargo run --release --example feed
//! ```

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use tidegate::{Event, Item, Node, WhenBehind};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BURSTS: i64 = 1000;
const TICKS_PER_BURST: u64 = 1000;

fn main() -> Result<()> {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [name, address] if name == "late" => subscribe(name, address, WhenBehind::Wait, Duration::ZERO),
        [name, address] => subscribe(name, address, WhenBehind::Skip, Duration::from_millis(200)),
        _ => feed(),
    }
}

fn feed() -> Result<()> {
    let address = format!("shm://feed-{}", std::process::id());
    let node = Node::builder().listen(&address).start()?;
    // The pool is how far a subscriber may fall behind.
    let mut ticks = node.partition("ticks").shared(true).pool_bytes(1 << 20).open()?;
    let start = |name: &str| Command::new(std::env::current_exe()?).args([name, address.as_str()]).spawn();

    let (mut subscribers, mut number) = (vec![start("slow")?], 0_u64);
    for burst in 0..BURSTS {
        if burst == BURSTS / 4 {
            subscribers.push(start("late")?);
        }
        for _ in 0..TICKS_PER_BURST {
            ticks.write(0, &number.to_le_bytes())?;
            number += 1;
        }
        ticks.emit(&Event::Watermark(burst))?;
        sleep(Duration::from_millis(1));
    }
    // This waits for the subscribers that are there, and for no others.
    ticks.finish().wait()?;
    println!("feed: wrote {number} ticks");
    for mut subscriber in subscribers {
        if !subscriber.wait()?.success() {
            return Err("a subscriber has failed".into());
        }
    }
    Ok(())
}

fn subscribe(name: &str, address: &str, when_behind: WhenBehind, stall: Duration) -> Result<()> {
    let node = Node::builder().start()?;
    let mut gate = node.gate().channel(address, "ticks", 0).when_behind(when_behind).open()?;
    let (mut next, mut read, mut skipped) = (None, 0, 0);
    while let Some(item) = gate.next()? {
        match item {
            Item::Records(records) => {
                for record in records {
                    let number = u64::from_le_bytes(record.try_into()?);
                    match next.replace(number + 1) {
                        None => println!("{name}: joined at tick {number}"),
                        Some(expected) => assert_eq!(number, expected, "a tick was lost without a word"),
                    }
                    read += 1;
                    if read % 50_000 == 0 {
                        sleep(stall);
                    }
                }
            }
            Item::Event { event: Event::Gap(missed), .. } => {
                println!("{name}: missed {missed} ticks");
                (next, skipped) = (next.map(|next| next + missed), skipped + missed);
            }
            _ => {}
        }
    }
    println!("{name}: read {read} ticks and skipped {skipped}");
    Ok(())
}
