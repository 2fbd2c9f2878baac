//! One channel of generated log lines, or of noise. The reader compares every record with its original.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use serde_json::{Value, json};
use tidegate::{Compression, Item, Node};
use tidegate_benches::nodes::{Nodes, RunOptions};

/// About 8 MB, so that no line repeats within the reach of the compressor.
const LINES: usize = 40_000;
const PATHS: [&str; 6] = [
    "/api/v2/orders/",
    "/api/v2/users/",
    "/products/",
    "/static/images/",
    "/search?page=2&q=",
    "/cart/items/",
];
const AGENTS: [&str; 4] = [
    "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0",
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/126.0.0.0 Safari/537.36",
    "Mozilla/5.0 (iPhone; CPU iPhone OS 17_5 like Mac OS X) AppleWebKit/605.1.15 (KHTML, like Gecko) Mobile/15E148",
    "curl/8.5.0",
];

/// A line in the combined log format, with a random client, paths, size and duration.
fn log_line(index: usize, rng: &mut Rng) -> String {
    let [path, referrer] =
        [(); 2].map(|()| format!("{}{}", PATHS[rng.usize(..PATHS.len())], rng.u32(..100_000)));
    let client = format!("10.{}.{}.{}", rng.u8(..4), rng.u8(..), rng.u8(..));
    let time = format!("14/Mar/2026:09:{:02}:{:02} +0000", index / 6000, index / 100 % 60);
    let method = if rng.u8(..5) == 0 { "POST" } else { "GET" };
    let status = [200, 200, 200, 200, 200, 302, 304, 404][rng.usize(..8)];
    let (size, seconds, agent) = (rng.u32(..50_000), rng.f32(), AGENTS[rng.usize(..AGENTS.len())]);
    format!(
        "{client} - - [{time}] \"{method} {path} HTTP/1.1\" {status} {size} \
         \"https://shop.example{referrer}\" \"{agent}\" {seconds:.3}"
    )
}

pub fn measure(options: &RunOptions, noise: bool, compression: Compression) -> Result<Value> {
    let mut rng = Rng::with_seed(1);
    let mut lines = Vec::from_iter((0..LINES).map(|index| log_line(index, &mut rng).into_bytes()));
    if noise {
        lines.iter_mut().for_each(|line| rng.fill(line));
    }
    let lines: &[Vec<u8>] = lines.leak();
    let nodes = Nodes::start(options, true, Node::builder)?;
    let mut partition = nodes.far(|node| Ok(node.partition("lines").compression(compression).open()?))?;
    let mut gate = nodes.gate("lines", 0..1)?;
    nodes.spawn_far(move || Ok(lines.iter().cycle().try_for_each(|line| partition.write(0, line))?));

    let mut expected = lines.iter().cycle();
    let mut read_for = |length: Duration| {
        let (start, received_before) = (Instant::now(), nodes.near.metrics().received_bytes);
        let (mut count, mut bytes) = (0_u64, 0);
        while start.elapsed() < length {
            let Some(Item::Records(records)) = gate.next()? else { bail!("the stream has ended") };
            for (record, line) in records.iter().zip(&mut expected) {
                ensure!(record == line, "a record was lost, repeated or damaged");
                (count, bytes) = (count + 1, bytes + record.len());
            }
        }
        let seconds = start.elapsed().as_secs_f64();
        Ok(json!({
            "seconds": seconds,
            "records": count,
            "records_per_second": count as f64 / seconds,
            "bytes_per_second": bytes as f64 / seconds,
            "received_bytes": nodes.near.metrics().received_bytes - received_before,
        }))
    };
    let report = read_for(options.warmup).and_then(|_| read_for(options.length));
    // Closing either would fail the writer's thread.
    std::mem::forget((gate, nodes));
    report
}
