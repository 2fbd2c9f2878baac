//! `tidegate serve`, and the options with which `send` and `recv` store a partition.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use tidegate::{Address, Node, Store};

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
    /// Remove what the folder holds under the partition's name
    #[arg(long, requires = "store")]
    replace: bool,
}

impl StoreArgs {
    pub fn store(&self) -> Option<Store> {
        let store = Store::new(self.store.as_ref()?).replace(self.replace);
        let store = self.quota.into_iter().fold(store, |store, bytes| store.max_bytes(bytes as u64));
        Some(self.keep.into_iter().fold(store, |store, bytes| store.keep_bytes(bytes as u64)))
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
