//! `tidegate send`: lines to records.

mod key;
mod lines;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use tidegate::{Address, ErrorKind, KeyGroups, Partition};

use crate::progress::{self, Progress};
use crate::{Exit, node, units};
use key::KeyField;
use lines::Lines;

pub const DEFAULT_PARTITION: &str = "lines";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    RoundRobin,
    Broadcast,
    Key,
}

#[derive(clap::Args)]
pub struct Args {
    /// Where receivers find this sender
    #[arg(long, value_name = "ADDRESS")]
    listen: Address,
    /// The partition's name
    #[arg(long, value_name = "NAME", default_value = DEFAULT_PARTITION)]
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
                let written = self.partition.broadcast(line);
                return written.or_else(|error| self.go_on_without(error));
            }
        };
        if self.left[subpartition] {
            return Ok(());
        }
        let written = self.partition.write(subpartition, line);
        written.or_else(|error| self.go_on_without(error))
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

fn open_input(args: &Args) -> Result<File> {
    let Some(path) = args.file.as_ref().filter(|path| path.as_os_str() != "-") else {
        let stdin = io::stdin().as_fd().try_clone_to_owned();
        return Ok(stdin.context("cannot read standard input")?.into());
    };
    let file = File::open(path).with_context(|| format!("cannot open {path:?}"))?;
    ensure!(!file.metadata()?.is_dir(), "{path:?} is a directory");
    Ok(file)
}

pub fn run(args: &Args, settings: &node::Settings) -> Result<()> {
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
    let node = settings.builder().listen(&args.listen).start()?;
    let partition = node.partition(&args.partition);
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
            // The next read may wait for ever.
            Ok(true) => output.partition.flush(),
            Ok(false) => break,
            Err(error) => {
                if !error.is::<Exit>() {
                    crate::complain(&error);
                }
                // Receivers still get the lines before it. How they end changes nothing here.
                let _ = output.partition.fail(format!("{error:#}")).wait();
                bail!(Exit::Reported);
            }
        }
    }
    let finished = output.partition.finish().wait();
    ensure!(!output.left.contains(&true), Exit::Reported);
    Ok(finished?)
}
