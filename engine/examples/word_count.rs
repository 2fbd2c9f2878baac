//! Counts the words of a text file with a keyed shuffle between three processes.
//!
//! ```text
//! cargo run --release --example word_count -- LICENSE-APACHE
//! ```
//!
//! Each worker splits a third of the lines into words, and sends each word to the worker that
//! owns its key. So each gate has three channels: one from its own process, one through shared
//! memory and one over TCP. Only their addresses differ.

use std::collections::HashMap;
use std::error::Error;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Instant;
use std::{env, thread};

use tidegate::{Address, Gate, Item, Node, Partition};
use unicode_segmentation::UnicodeSegmentation;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const WORKERS: usize = 3;
const WORDS_SHOWN: usize = 10;

fn main() -> ExitCode {
    let outcome = match &env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [flag] if flag == "--worker" => work(),
        [path] => coordinate(path.as_ref()),
        _ => {
            eprintln!("usage: word_count FILE");
            return ExitCode::from(2);
        }
    };
    if let Err(error) = outcome {
        eprintln!("word_count: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// A worker. Standard input brings the addresses of all workers, and then the lines.
fn work() -> Result<()> {
    let node = Node::builder().listen("127.0.0.1:0").start()?;
    let words = node.partition("words").subpartitions(WORKERS).open()?;
    let own = node.addresses()[0].to_string();
    println!("{own}");
    let addresses: Vec<_> = io::stdin().lines().take(WORKERS).flatten().collect();
    let me = addresses.iter().position(|address| *address == own);
    let me = me.ok_or("the coordinator has gone")?;

    let mut gate = node.gate();
    for (from, address) in addresses.iter().enumerate() {
        let address: Address = address.parse()?;
        let address = match (from + WORKERS - me) % WORKERS {
            0 => Address::this_node(),
            1 => address, // The node is on this host, so this becomes shared memory.
            _ => address.tcp_only(),
        };
        gate = gate.channel(address, "words", me);
    }
    let gate = gate.open()?;

    let splitter = thread::spawn(|| split(words));
    count(gate, me)?;
    splitter.join().expect("the splitter does not panic")
}

fn split(mut words: Partition) -> Result<()> {
    for line in io::stdin().lines() {
        for word in line?.to_lowercase().unicode_words() {
            words.write_keyed(word, word)?;
        }
    }
    Ok(words.finish().wait()?)
}

/// Prints a line for each channel, and then this worker's commonest words.
fn count(mut gate: Gate, me: usize) -> Result<()> {
    let start = Instant::now();
    let mut counts: HashMap<Vec<u8>, u64> = HashMap::new();
    let mut traffic = [(0, 0.0); WORKERS];
    while let Some(item) = gate.next()? {
        let Item::Records(records) = item else {
            continue;
        };
        let (words, per_second) = &mut traffic[records.channel()];
        for word in &records {
            *words += 1;
            match counts.get_mut(word) {
                Some(count) => *count += 1,
                None => _ = counts.insert(word.to_vec(), 1),
            }
        }
        *per_second = *words as f64 / start.elapsed().as_secs_f64();
    }
    for channel in gate.handle().metrics().channels {
        let (from, (words, per_second)) = (channel.index, traffic[channel.index]);
        let transport = channel.transport.map_or("-".into(), |t| t.to_string());
        println!("{from} -> {me}   {transport:<9} {words:>10} {per_second:>12.0}");
    }
    for (word, count) in commonest(counts.into_iter().collect()) {
        println!("{count} {}", str::from_utf8(&word)?);
    }
    Ok(())
}

fn commonest<W: Ord>(mut counts: Vec<(W, u64)>) -> Vec<(W, u64)> {
    counts.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    counts.truncate(WORDS_SHOWN);
    counts
}

/// Starts the workers, deals the lines out and merges the results.
fn coordinate(path: &Path) -> Result<()> {
    let file = File::open(path).map_err(|error| format!("cannot open {path:?}: {error}"))?;
    let (mut workers, mut inputs, mut outputs) = (Vec::<Child>::new(), Vec::new(), Vec::new());
    let mut addresses = String::new();
    for _ in 0..WORKERS {
        let mut worker = Command::new(env::current_exe()?)
            .arg("--worker")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        inputs.push(BufWriter::new(worker.stdin.take().expect("it is piped")));
        let mut output = BufReader::new(worker.stdout.take().expect("it is piped"));
        if output.read_line(&mut addresses)? == 0 {
            return Err("a worker did not start".into());
        }
        outputs.push(output.lines());
        workers.push(worker);
    }
    for input in &mut inputs {
        input.write_all(addresses.as_bytes())?;
        input.flush()?;
    }
    // Whatever happens here, the workers see the end of their input and finish.
    let dealt = deal(file, inputs).map_err(|error| format!("{path:?}, {error}"));

    let (mut channels, mut counts) = (Vec::new(), Vec::new());
    for (mut output, mut worker) in outputs.into_iter().zip(workers) {
        channels.extend(output.by_ref().take(WORKERS).flatten());
        for line in output {
            let line = line?;
            let (count, word) = line.split_once(' ').ok_or("a worker's line has no word")?;
            counts.push((word.to_owned(), count.parse()?));
        }
        if !worker.wait()?.success() {
            return Err("a worker failed".into());
        }
    }
    dealt?;

    let mut out = io::stdout().lock();
    for (word, count) in commonest(counts) {
        writeln!(out, "{count:>9}  {word}")?;
    }
    channels.sort();
    writeln!(out, "\nchannel  transport      words      words/s")?;
    Ok(writeln!(out, "{}", channels.join("\n"))?)
}

fn deal(file: File, mut inputs: Vec<impl Write>) -> Result<()> {
    for (index, line) in BufReader::new(file).lines().enumerate() {
        let line = line.map_err(|error| format!("line {}: {error}", index + 1))?;
        writeln!(inputs[index % WORKERS], "{line}")?;
    }
    Ok(inputs.iter_mut().try_for_each(Write::flush)?)
}
