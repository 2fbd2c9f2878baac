//! `tidegate serve`, and the options with which `send` and `recv` store a partition.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use tidegate::{Address, Node, Partition, Store};

use crate::{failure, node, progress, signals, units};

#[derive(clap::Args)]
#[group(skip)]
pub struct StoreArgs {
    /// Keep the records in this folder, for `tidegate serve`
    #[arg(long, value_name = "DIR")]
    pub store: Option<PathBuf>,
    /// Fail when the stored partition would grow past this
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, requires = "store")]
    quota: Option<usize>,
    /// Free the oldest files while this much remains
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, requires = "store")]
    keep: Option<usize>,
    /// Free the files that are older than this
    #[arg(long, value_name = "DURATION", value_parser = units::parse_duration, requires = "store")]
    keep_for: Option<Duration>,
    /// Go on with what the folder holds under the partition's name, or start it. No second header is stored
    #[arg(long, requires = "store", conflicts_with = "replace")]
    append: bool,
    /// Remove what the folder holds under the partition's name
    #[arg(long, requires = "store")]
    replace: bool,
}

impl StoreArgs {
    pub fn store(&self) -> Option<Store> {
        let store = Store::new(self.store.as_ref()?).replace(self.replace).append(self.append);
        let store = self.keep_for.into_iter().fold(store, Store::keep_for);
        let store = self.quota.into_iter().fold(store, |store, bytes| store.max_bytes(bytes as u64));
        Some(self.keep.into_iter().fold(store, |store, bytes| store.keep_bytes(bytes as u64)))
    }
}

/// How many records the partition held before this run. A header is then among them.
pub fn earlier_records(partition: &Partition) -> u64 {
    (0..partition.subpartitions())
        .filter_map(|index| partition.append_point(index))
        .map(|point| point.records)
        .sum()
}

/// Tells the user where a partition that is appended to goes on.
pub fn announce_append(partition: &Partition) {
    if let count @ 1.. = earlier_records(partition) {
        progress::message(format_args!("tidegate: appending after {count} records"));
    }
}

#[derive(clap::Args)]
pub struct ServeArgs {
    /// A folder that `send --store`, `recv --store` or a program has written
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Where receivers find it
    #[arg(long, value_name = "ADDRESS")]
    listen: Address,
}

pub fn serve(args: &ServeArgs, settings: &node::Settings) -> Result<()> {
    signals::hold_ending()?;
    let node = settings.builder()?.listen(&args.listen).start()?;
    let outcomes = node.serve_each(&args.folder)?;
    let serves_any = outcomes.iter().any(Result::is_ok);
    for outcome in outcomes {
        match outcome {
            Ok(partition) if partition.metrics().complete => {}
            Ok(partition) => progress::message(format_args!(
                "tidegate: partition {:?} was not finished, so its receivers get its records and then an error",
                partition.name()
            )),
            Err(error) => progress::message(format_args!("tidegate: {}", failure::describe(&error.into()))),
        }
    }
    ensure!(serves_any, "no partition in {:?} can be served", args.folder);
    node::announce_if_needed(&node, &args.listen);
    serve_until_signal(&node)
}

/// Leaves the node to its receivers, until the process is told to end.
pub fn serve_until_signal(node: &Node) -> Result<()> {
    signals::await_ending()?;
    node.shutdown();
    Ok(())
}
