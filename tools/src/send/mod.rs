//! `tidegate send`: lines to records.

mod key;
mod lines;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::NonEmptyStringValueParser;
use tidegate::{Address, ErrorKind, KeyGroups, Partition, SubpartitionMetrics};

use crate::progress::{self, Progress};
use crate::{Exit, node, units};
use key::KeyField;
use lines::Lines;

pub const DEFAULT_PARTITION: &str = "lines";
/// How long a sender that fails waits for receivers that have not connected.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    RoundRobin,
    Broadcast,
    Key,
}

#[derive(clap::Args)]
pub struct SendArgs {
    /// Where receivers find this sender
    #[arg(long, value_name = "ADDRESS")]
    listen: Address,
    /// The partition's name
    #[arg(long, value_name = "NAME", default_value = DEFAULT_PARTITION, value_parser = NonEmptyStringValueParser::new())]
    partition: String,
    /// How many receivers share the lines
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = units::count_up_to(units::MAX_SUBPARTITIONS))]
    subpartitions: usize,
    /// Which receiver gets a line
    #[arg(long, default_value = "round-robin")]
    by: By,
    /// The key's field, counted from 1 [default: the whole line]
    #[arg(long, value_name = "K", value_parser = units::count_up_to(u32::MAX.into()))]
    key_field: Option<usize>,
    /// The character between fields [default: a tab]
    #[arg(long, value_name = "C", requires = "key_field")]
    delimiter: Option<char>,
    /// Compress on TCP, where it pays
    #[arg(long, value_name = "METHOD", default_value = "none")]
    compress: node::CompressionChoice,
    /// The input [default: standard input, as does -]
    file: Option<PathBuf>,
}

enum Route {
    RoundRobin { next: usize },
    Broadcast,
    Key(KeyField, KeyGroups),
}

/// The partition, and which of its receivers have left.
struct Output {
    partition: Partition,
    route: Route,
    left: Vec<bool>,
}

impl Output {
    fn send(&mut self, line: &[u8]) -> Result<()> {
        let subpartition = match &mut self.route {
            Route::RoundRobin { next } => {
                let current = *next;
                *next = if current + 1 == self.left.len() { 0 } else { current + 1 };
                current
            }
            Route::Key(field, groups) => groups.subpartition(&*field.of(line)?),
            Route::Broadcast => {
                // It skips the receivers that have left, and fails once all have.
                return Ok(self.partition.broadcast(line)?);
            }
        };
        if self.left[subpartition] {
            return Ok(());
        }
        let written = self.partition.write(subpartition, line);
        written.or_else(|error| self.go_on_without(error))
    }

    /// Fails the channels with `reason`, after the lines so far. Errors from the receivers are ignored.
    fn fail(self, reason: String) {
        // A receiver that started first may be between two attempts to connect.
        let start = Instant::now();
        let is_absent = |subpartition: &SubpartitionMetrics| subpartition.peer.is_none();
        while self.partition.metrics().subpartitions.iter().any(is_absent) && start.elapsed() < GRACE {
            std::thread::sleep(GRACE / 100);
        }
        let _ = self.partition.fail(reason).wait();
    }

    /// A receiver that leaves is reported at once, and the others still get their lines.
    #[cold]
    fn go_on_without(&mut self, error: tidegate::Error) -> Result<()> {
        let gone = matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::PeerLost);
        let Some(subpartition) = error.channel().filter(|_| gone) else {
            return Err(error.into());
        };
        if !std::mem::replace(&mut self.left[subpartition], true) {
            crate::complain(&error.into());
            ensure!(self.left.contains(&false), Exit::Reported);
        }
        Ok(())
    }
}

fn open_input(args: &SendArgs) -> Result<File> {
    let Some(path) = args.file.as_ref().filter(|path| path.as_os_str() != "-") else {
        let stdin = io::stdin().as_fd().try_clone_to_owned();
        return Ok(stdin.context("cannot read standard input")?.into());
    };
    let file = File::open(path).with_context(|| format!("cannot open {path:?}"))?;
    ensure!(!file.metadata()?.is_dir(), "{path:?} is a directory");
    Ok(file)
}

pub fn run(args: &SendArgs, settings: &node::Settings) -> Result<()> {
    let route = match args.by {
        By::Key => Route::Key(
            KeyField::new(args.key_field, args.delimiter.unwrap_or('\t')),
            KeyGroups::new(args.subpartitions)?,
        ),
        _ if args.key_field.is_some() => bail!(Exit::Usage("--key-field needs --by key")),
        By::RoundRobin => Route::RoundRobin { next: 0 },
        By::Broadcast => Route::Broadcast,
    };
    let input = open_input(args)?;
    let node = settings.builder()?.listen(&args.listen).start()?;
    let partition = node.partition(&args.partition).compression(args.compress.into());
    let mut output = Output {
        partition: partition.subpartitions(args.subpartitions).open()?,
        route,
        left: vec![false; args.subpartitions],
    };
    if progress::on_terminal() || args.listen.to_string().ends_with(":0") {
        node::announce(&node);
    }

    let size_bytes = input.metadata().ok().map(|metadata| metadata.len());
    let mut progress = Progress::start("sent", &input, size_bytes);
    let mut lines = Lines::new(input, settings.max_record_bytes);
    loop {
        let more = lines.read(|line| {
            progress.count(line);
            output.send(line)
        });
        match more {
            // Flush now, as the next read of the input may block for a long time.
            Ok(true) => output.partition.flush(),
            Ok(false) => break,
            Err(error) => {
                if !error.is::<Exit>() {
                    crate::complain(&error);
                }
                output.fail(crate::failure::describe(&error));
                bail!(Exit::Reported);
            }
        }
    }
    let finished = output.partition.finish().wait();
    ensure!(!output.left.contains(&true), Exit::Reported);
    Ok(finished?)
}
