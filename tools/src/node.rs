//! The options that every subcommand gives to its node.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tidegate::{Address, Certificates, Compression, Driver, Node, NodeBuilder};
use tidegate_transport::limits::{PEM_BYTES, read_up_to};

use crate::failure::usage;
use crate::units;

const MAX_SECRET_BYTES: u64 = 64 * 1024;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
pub enum DriverChoice {
    Auto,
    Uring,
    Poll,
}

#[derive(Clone, Copy, Default, clap::ValueEnum, Serialize, Deserialize)]
pub enum CompressionChoice {
    #[default]
    None,
    Lz4,
}

impl From<CompressionChoice> for Compression {
    fn from(choice: CompressionChoice) -> Self {
        match choice {
            CompressionChoice::None => Self::None,
            CompressionChoice::Lz4 => Self::Lz4,
        }
    }
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Node options")]
pub struct Args {
    /// The node's name in top and stat [default: the command line]
    #[arg(long, global = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// A file that holds the shared secret, which also turns TLS on. Up to 64 KiB, and white space at either end
    /// does not count
    #[arg(long, global = true, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Insist on TLS, which a secret means anyway
    #[arg(long, global = true)]
    encrypt: bool,
    /// With a secret: authenticate, and leave the records in the clear
    #[arg(long, global = true)]
    no_encrypt: bool,
    /// Use mutual TLS, with this PEM certificate chain
    #[arg(long, global = true, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, global = true, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The authorities that peers' certificates must come from, in PEM
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// The name to check in the listener's certificate [default: the host that is dialed]
    #[arg(long, global = true, value_name = "NAME")]
    tls_name: Option<String>,
    /// Without a secret or certificates: listen beyond loopback, and admit every user of this host
    #[arg(long, global = true)]
    insecure: bool,
    /// Admit this user of this host too; can be repeated
    #[arg(long, global = true, value_name = "UID")]
    allow_user: Vec<u32>,
    /// The TCP driver [default: auto]
    #[arg(long, global = true)]
    driver: Option<DriverChoice>,
    /// Spread the channels of one peer over this many TCP connections
    #[arg(long, global = true, value_name = "N", default_value_t = 1, value_parser = units::count_up_to(64))]
    connections: usize,
    /// TCP congestion control, such as cubic
    #[arg(long, global = true, value_name = "NAME")]
    congestion_control: Option<String>,
    /// The most memory for buffers [default: 256MiB]
    #[arg(long, global = true, value_name = "SIZE", value_parser = units::parse_size)]
    memory_budget: Option<usize>,
    /// The largest record
    #[arg(long, global = true, value_name = "SIZE", value_parser = units::parse_size, default_value = "1GiB")]
    max_record: usize,
}

/// [`Args`] with the files read.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    name: String,
    pub congestion_control: Option<String>,
    secret: Option<Vec<u8>>,
    no_encrypt: bool,
    pem: Option<Pem>,
    tls_name: Option<String>,
    connections: usize,
    pub insecure: bool,
    pub allowed_users: Vec<u32>,
    pub driver: Option<DriverChoice>,
    budget_bytes: Option<usize>,
    pub max_record_bytes: usize,
}

/// The chain, the key and the authorities.
#[derive(Clone, Serialize, Deserialize)]
enum Pem {
    /// The library follows them when they are renewed.
    Files([OsString; 3]),
    /// One came through a pipe, which can be read only once. Several nodes may need it, as those of `perf` do.
    Bytes([Vec<u8>; 3]),
}

impl Args {
    pub fn load(self) -> Result<Settings> {
        // clap does not see a conflict between options on both sides of the subcommand.
        ensure!(
            !(self.no_encrypt && (self.encrypt || self.tls_cert.is_some())),
            usage("--no-encrypt goes with neither --encrypt nor --tls-cert")
        );
        let read =
            |path: PathBuf| read_secret(&path).with_context(|| format!("cannot use --secret-file {path:?}"));
        let pem = match (&self.tls_cert, &self.tls_key, &self.tls_ca) {
            (None, None, None) => None,
            (Some(chain), Some(key), Some(ca)) if [chain, key, ca].iter().all(|path| path.is_file()) => {
                Some(Pem::Files([chain, key, ca].map(OsString::from)))
            }
            (Some(chain), Some(key), Some(ca)) => {
                let read = |flag, path| {
                    let bytes = File::open(path).and_then(|file| read_up_to(file, PEM_BYTES));
                    bytes.with_context(|| format!("cannot use {flag} {path:?}"))
                };
                Some(Pem::Bytes([read("--tls-cert", chain)?, read("--tls-key", key)?, read("--tls-ca", ca)?]))
            }
            _ => bail!(usage("--tls-cert, --tls-key and --tls-ca go together")),
        };
        ensure!(pem.is_some() || self.tls_name.is_none(), usage("--tls-name needs --tls-cert"));
        let has_credential = pem.is_some() || self.secret_file.is_some();
        ensure!(has_credential || !self.encrypt, usage("--encrypt needs --secret-file"));
        Ok(Settings {
            name: self.name.unwrap_or_else(crate::process::own_command_line),
            congestion_control: self.congestion_control,
            no_encrypt: self.no_encrypt,
            pem,
            tls_name: self.tls_name,
            connections: self.connections,
            secret: self.secret_file.map(read).transpose()?,
            insecure: self.insecure,
            allowed_users: self.allow_user,
            driver: self.driver,
            budget_bytes: self.memory_budget,
            max_record_bytes: self.max_record,
        })
    }
}

/// Leaves out what editors add: a byte-order mark, and white space at either end.
fn read_secret(path: &Path) -> Result<Vec<u8>> {
    let bytes = read_up_to(File::open(path)?, MAX_SECRET_BYTES)?;
    let secret = units::without_bom(&bytes).trim_ascii();
    ensure!(!secret.is_empty(), "it is empty; fill it with `head -c 32 /dev/urandom | base64`");
    Ok(secret.to_vec())
}

impl Settings {
    pub fn builder(&self) -> Result<NodeBuilder> {
        let mut builder = Node::builder().insecure(self.insecure).max_record_bytes(self.max_record_bytes);
        builder = builder.name(&self.name).connections(self.connections);
        builder = self.allowed_users.iter().copied().fold(builder, NodeBuilder::allow_user);
        if self.no_encrypt {
            builder = builder.encrypt(false);
        }
        if let Some(name) = &self.congestion_control {
            builder = builder.congestion_control(name);
        }
        builder = self.tls_name.iter().fold(builder, NodeBuilder::tls_name);
        if let Some(pem) = &self.pem {
            builder = builder.certificates(match pem {
                Pem::Files([chain, key, authorities]) => Certificates::from_files(chain, key, authorities)?,
                Pem::Bytes([chain, key, authorities]) => Certificates::from_pem(chain, key, authorities)?,
            });
        }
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
        Ok(builder)
    }

    /// Whether a node may listen where other hosts reach it.
    pub fn may_leave_loopback(&self) -> bool {
        self.secret.is_some() || self.pem.is_some() || self.insecure
    }

    /// A node that only looks at others.
    pub fn observer(&self) -> Result<Node> {
        Ok(self.builder()?.observable(false).start()?)
    }
}

/// Tells the user where `node` listens, with the ports that it really got.
pub fn announce(node: &Node) {
    for address in node.addresses() {
        crate::progress::message(format_args!("listening on {address}"));
    }
}

/// Announces only to a person, or to a script that left the port to the kernel.
pub fn announce_if_needed(node: &Node, asked: &Address) {
    if crate::progress::on_terminal() || asked.to_string().ends_with(":0") {
        announce(node);
    }
}

/// A name that no other process is using.
pub fn unique_name(purpose: &str) -> String {
    use std::hash::{BuildHasher, RandomState};
    format!("{purpose}-{:08x}", RandomState::new().hash_one(()) as u32)
}
