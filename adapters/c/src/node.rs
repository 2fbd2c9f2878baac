//! The node.

use std::ffi::{CString, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use tidegate::{Certificates, Driver, NodeBuilder};

use crate::borrowed::{Options, Text};
use crate::code::{Code, Outcome, create, guard, invalid, required};
use crate::options::{self, Setting};

/// One process's endpoint: its memory budget, its partitions and its connections.
/// Any number of threads may use it at once.
pub struct Node {
    pub(crate) node: tidegate::Node,
    addresses: Vec<CString>,
}

fn configure(builder: NodeBuilder, option: &Setting<'_>) -> Outcome<NodeBuilder> {
    const DRIVERS: [(&str, Driver); 3] =
        [("auto", Driver::Auto), ("uring", Driver::Uring), ("poll", Driver::Poll)];
    Ok(match option.name {
        "listen" => builder.listen(option.text()?),
        "name" => builder.name(option.text()?),
        "secret" => builder.secret(option.value),
        "encrypt" => builder.encrypt(option.parse()?),
        "insecure" => builder.insecure(option.parse()?),
        "allow_user" => builder.allow_user(option.parse()?),
        "memory_budget_bytes" => builder.memory_budget_bytes(option.parse()?),
        "max_window_bytes" => builder.max_window_bytes(option.parse()?),
        "max_record_bytes" => builder.max_record_bytes(option.parse()?),
        "spill_threshold_bytes" => builder.spill_threshold_bytes(option.parse()?),
        "spill_dir" => builder.spill_dir(option.path()),
        "huge_pages" => builder.huge_pages(option.parse()?),
        "observable" => builder.observable(option.parse()?),
        "driver" => builder.driver(option.choice(&DRIVERS)?),
        "caller_driven" => builder.caller_driven(option.parse()?),
        "io_threads" => builder.io_threads(option.parse()?),
        "connections" => builder.connections(option.parse()?),
        "zero_copy_send" => builder.zero_copy_send(option.parse()?),
        "congestion_control" => builder.congestion_control(option.text()?),
        "liveness_timeout" => builder.liveness_timeout(option.seconds()?),
        "handshake_timeout" => builder.handshake_timeout(option.seconds()?),
        _ => return Err(option.unknown()),
    })
}

fn start(options: &Options) -> Outcome<Node> {
    const PEM_OPTIONS: [&str; 3] = ["chain_file", "key_file", "authorities_file"];
    let mut pem = [None, None, None];
    let builder = options::fold(options, tidegate::Node::builder(), |builder, option| {
        let Some(index) = PEM_OPTIONS.iter().position(|name| *name == option.name) else {
            return configure(builder, &option);
        };
        let cannot_read =
            |error| Code::TidegateOs.because(format_args!("cannot read {:?}: {error}", option.path()), None);
        pem[index] = Some(std::fs::read(option.path()).map_err(cannot_read)?);
        Ok(builder)
    })?;
    let node = match pem {
        [None, None, None] => builder,
        [Some(chain), Some(key), Some(authorities)] => {
            builder.certificates(Certificates::from_pem(&chain, &key, &authorities)?)
        }
        _ => return Err(invalid(format_args!("TLS with certificates needs all of {PEM_OPTIONS:?}"))),
    }
    .start()?;
    let addresses = node.addresses().iter().map(|address| CString::new(address.to_string()).map_err(invalid));
    Ok(Node { addresses: addresses.collect::<Outcome<_>>()?, node })
}

/// Starts a node. Its options are named after the methods of Rust's NodeBuilder:
///   listen (repeatable), name, memory_budget_bytes, max_window_bytes, max_record_bytes,
///   secret, encrypt, insecure, allow_user (repeatable),
///   spill_threshold_bytes, spill_dir, huge_pages, observable, driver (auto, uring or poll),
///   caller_driven, io_threads, connections, zero_copy_send, congestion_control,
///   liveness_timeout, handshake_timeout,
/// and for mutual TLS the paths of three PEM files: chain_file, key_file and authorities_file.
/// A secret means TLS on TCP, unless encrypt is false.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_node_start(
    options: Options,
    node: Option<&mut MaybeUninit<Option<Box<Node>>>>,
) -> Code {
    create(node, || start(&options))
}

/// Where the node's listener `index` listens, with the real port in place of port 0.
/// NULL if there is no such listener. The string lasts until the node is freed.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_node_address(node: Option<&Node>, index: usize) -> *const c_char {
    node.and_then(|node| node.addresses.get(index)).map_or(std::ptr::null(), |address| address.as_ptr())
}

/// Serves the partitions that are stored in `folder`, until the node shuts down. One that is still being
/// written or has no header is left out, and its consumers are told why. It fails if none can be served.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_node_serve(node: Option<&Node>, folder: Text) -> Code {
    guard(|| {
        let folder = OsStr::from_bytes(required(folder.bytes(), "folder")?);
        Ok(required(node, "node")?.node.serve(folder).map(drop)?)
    })
}

/// Fails whatever is still open on the node, which ends the waits of other threads.
/// It blocks while the last messages leave: a second at most.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_node_shutdown(node: Option<&Node>) -> Code {
    guard(|| required(node, "node").map(|node| node.node.shutdown()))
}

/// Shuts the node down, and frees it. What was opened on it must still be freed.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_node_free(node: Option<Box<Node>>) {
    guard(|| {
        node.inspect(|node| node.node.shutdown());
        Ok(())
    });
}
