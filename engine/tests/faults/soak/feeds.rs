//! Two feeds that last through the soak, and the followers that come and go. One feed is shared. The other is stored
//! by a worker that gets killed, whose successor appends.

use std::path::Path;
use std::time::Duration;

use tidegate::{ErrorKind, Event, Item, Node, Position, Result, Store, WhenBehind};

use crate::support::stream::Stream;

pub const SHARED: &str = "shared-feed";
pub const STORED: &str = "stored-feed";

/// How a follower may end if the writer was killed. It went on with the successor, or had read what the files lack.
pub const CROSSED: &str = "crossed";
pub const TAKEN_BACK: &str = "taken back";

/// A record starts with its number, so a follower can check it wherever it has joined.
fn record(number: u64) -> Vec<u8> {
    let mut stream = Stream::new(0, 1000);
    stream.count = number;
    [&number.to_le_bytes(), stream.peek()].concat()
}

/// Writes until the process ends.
pub fn run(node: &Node, name: &str, folder: &Path) {
    let feed = match name {
        SHARED => node.partition(name).shared(true).pool_bytes(128 << 10),
        _ => node.partition(name).store(Store::new(folder).append(true).keep_bytes(8 << 20)),
    };
    let (mut feed, syncs) = (feed.open().unwrap(), name == STORED && fastrand::bool());
    for number in feed.append_point(0).map_or(0, |point| point.records).. {
        feed.write(0, &record(number)).unwrap();
        // Followers that have read only what is synced go on after a kill. The others are turned away.
        if number % 20 == 0 && syncs {
            feed.flush();
            node.stored(name).unwrap().sync().unwrap();
        }
        if number % 20 == 0 {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// Joins a feed, checks a hundred of its records, and leaves. Says how that ended.
pub fn follow(node: &Node, address: &str, name: &str) -> String {
    match check_records(node, address, name) {
        Ok(false) => "finished".into(),
        Ok(true) => CROSSED.into(),
        Err(error) if error.kind() == ErrorKind::NoSuchPosition => TAKEN_BACK.into(),
        Err(error) => error.to_string(),
    }
}

/// True if it has read records both before and after a reconnect.
fn check_records(node: &Node, address: &str, name: &str) -> Result<bool> {
    let may_skip = name == SHARED && fastrand::bool();
    let gate = node.gate().channel(address, name, 0).starting_at(Position::LATEST).reconnect(true);
    let mut gate = gate.when_behind(if may_skip { WhenBehind::Skip } else { WhenBehind::Wait }).open()?;
    let (mut next, mut count, mut stalls) = (None, 0, fastrand::u8(..8) == 0);
    let mut has_crossed = false;
    while count < 100 {
        match gate.next()? {
            Some(Item::Records(records)) => {
                if std::mem::take(&mut stalls) {
                    std::thread::sleep(Duration::from_millis(300));
                }
                for bytes in records {
                    let number = next.unwrap_or(u64::from_le_bytes(*bytes.first_chunk().unwrap()));
                    assert!(bytes == record(number), "record {number} of {name} is wrong");
                    (next, count) = (Some(number + 1), count + 1);
                }
            }
            Some(Item::Event { event: Event::Gap(missed), .. }) if may_skip => {
                next = next.map(|it| it + missed)
            }
            Some(Item::Reconnecting { .. }) => {}
            Some(Item::Reconnected { .. }) => has_crossed |= count > 0,
            other => panic!("unexpected {other:?}"),
        }
    }
    Ok(has_crossed)
}
