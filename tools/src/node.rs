//! The options that every subcommand gives to its node.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tidegate::{Driver, Node, NodeBuilder};

use crate::units;

const MAX_SECRET_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, clap::ValueEnum, Serialize, Deserialize)]
pub enum DriverChoice {
    Auto,
    Uring,
    Poll,
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Node options")]
pub struct Args {
    /// A file that holds the shared secret
    #[arg(long, global = true, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Listen beyond loopback without a secret
    #[arg(long, global = true)]
    insecure: bool,
    /// The TCP driver [default: auto]
    #[arg(long, global = true)]
    driver: Option<DriverChoice>,
    /// The most memory for buffers [default: 256MiB]
    #[arg(long, global = true, value_name = "SIZE", value_parser = units::parse_size)]
    memory_budget: Option<usize>,
    /// The largest record
    #[arg(long, global = true, value_name = "SIZE", value_parser = units::parse_size, default_value = "1GiB")]
    max_record: usize,
}

/// [`Args`] with the secret read.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    secret: Option<Vec<u8>>,
    insecure: bool,
    pub driver: Option<DriverChoice>,
    budget_bytes: Option<usize>,
    pub max_record_bytes: usize,
}

impl Args {
    pub fn load(self) -> Result<Settings> {
        let read =
            |path: PathBuf| read_secret(&path).with_context(|| format!("cannot use --secret-file {path:?}"));
        Ok(Settings {
            secret: self.secret_file.map(read).transpose()?,
            insecure: self.insecure,
            driver: self.driver,
            budget_bytes: self.memory_budget,
            max_record_bytes: self.max_record,
        })
    }
}

/// Leaves out what editors add: a byte-order mark, and white space at either end.
fn read_secret(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_SECRET_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_SECRET_BYTES, "it is larger than {MAX_SECRET_BYTES} bytes");
    let secret = units::without_bom(&bytes).trim_ascii();
    ensure!(!secret.is_empty(), "it is empty; fill it with `head -c 32 /dev/urandom | base64`");
    Ok(secret.to_vec())
}

impl Settings {
    pub fn builder(&self) -> NodeBuilder {
        let mut builder = Node::builder().insecure(self.insecure).max_record_bytes(self.max_record_bytes);
        match self.driver {
            Some(DriverChoice::Uring) => builder = builder.driver(Driver::Uring),
            Some(DriverChoice::Poll) => builder = builder.driver(Driver::Poll),
            Some(DriverChoice::Auto) | None => {}
        }
        if let Some(secret) = &self.secret {
            builder = builder.secret(secret.clone());
        }
        if let Some(bytes) = self.budget_bytes {
            builder = builder.memory_budget_bytes(bytes);
        }
        builder
    }

    /// A node that only looks at others.
    pub fn observer(&self) -> Result<Node> {
        Ok(self.builder().observable(false).start()?)
    }
}

/// Tells the user where `node` listens, with the ports that it really got.
pub fn announce(node: &Node) {
    for address in node.addresses() {
        crate::progress::message(format_args!("listening on {address}"));
    }
}

/// A name that no other process is using.
pub fn unique_name(purpose: &str) -> String {
    use std::hash::{BuildHasher, RandomState};
    format!("{purpose}-{:08x}", RandomState::new().hash_one(()) as u32)
}
