//! The node.

use std::ffi::{CString, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use tidegate::{Certificates, PartitionBuilder};
use tidegate_binding::{NodeQueues, TaskEvents, settings, to_json};

use crate::borrowed::{Options, Text};
use crate::code::{Code, Outcome, create, guard, invalid, required, timeout};
use crate::text::give_text;

/// One process's endpoint: its memory budget, its partitions and its connections.
/// Any number of threads may use it at once.
pub struct Node {
    pub(crate) node: tidegate::Node,
    pub(crate) queues: NodeQueues,
    addresses: Vec<CString>,
}

impl Node {
    fn shutdown(&self) {
        self.node.shutdown();
        self.queues.close();
    }

    /// A partition with `options`, and its task events if they ask for them.
    pub(crate) fn partition(
        &self,
        name: &Text,
        options: &Options,
    ) -> Outcome<(PartitionBuilder, Option<TaskEvents>)> {
        let (builder, events) =
            settings::partition(self.node.partition(name.get("name")?), &options.settings()?)?;
        self.queues.add(events.as_ref());
        Ok((builder, events))
    }
}

fn start(options: &Options) -> Outcome<Node> {
    const PEM_OPTIONS: [&str; 3] = ["chain_file", "key_file", "authorities_file"];
    let mut pem = [None, None, None];
    let mut others = Vec::new();
    for option in options.settings()? {
        match PEM_OPTIONS.iter().position(|name| *name == option.name) {
            Some(index) => pem[index] = Some(option.path()),
            None => others.push(option),
        }
    }
    let builder = settings::node(&others)?;
    let node = match pem {
        [None, None, None] => builder,
        [Some(chain), Some(key), Some(authorities)] => {
            builder.certificates(Certificates::from_files(chain, key, authorities)?)
        }
        _ => return Err(invalid(format_args!("TLS with certificates needs all of {PEM_OPTIONS:?}"))),
    }
    .start()?;
    let addresses = node.addresses().iter().map(|address| CString::new(address.to_string()).map_err(invalid));
    Ok(Node { addresses: addresses.collect::<Outcome<_>>()?, node, queues: NodeQueues::default() })
}

/// Starts a node. Its options are named after the methods of Rust's NodeBuilder:
///   listen (repeatable), name, memory_budget_bytes, max_window_bytes, max_record_bytes,
///   secret, encrypt, tls_name, insecure, allow_user (repeatable), serve_dialed_peers,
///   spill_threshold_bytes, spill_dir, huge_pages, observable, driver (auto, uring or poll),
///   caller_driven, io_threads, pin_io_threads (a list), connections, zero_copy_send, congestion_control,
///   liveness_timeout, handshake_timeout,
/// and for mutual TLS the paths of three PEM files: chain_file, key_file and authorities_file.
/// New connections use those files as they are renewed. A secret means TLS on TCP, unless encrypt is false.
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

/// Dials the node at `address`, which can then read this one's partitions without a listener here. It needs
/// the option serve_dialed_peers, and gives the address that the peer must use in its gates.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_node_connect(
    node: Option<&Node>,
    address: Text,
    own_address: Option<&mut MaybeUninit<*mut c_char>>,
) -> Code {
    give_text(own_address, || Ok(required(node, "node")?.node.connect(address.get("address")?)?.to_string()))
}

/// A snapshot of the node, its partitions and its gates, as JSON.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_node_metrics(
    node: Option<&Node>,
    json: Option<&mut MaybeUninit<*mut c_char>>,
) -> Code {
    give_text(json, || Ok(to_json(&required(node, "node")?.node.metrics())))
}

/// Waits until every partition has been consumed or has failed, and then shuts down either way.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_node_shutdown_timeout(node: Option<&Node>, timeout_ns: i64) -> Code {
    let time = timeout(timeout_ns).unwrap_or(std::time::Duration::MAX);
    guard(|| {
        let node = required(node, "node")?;
        let outcome = node.node.shutdown_timeout(time);
        node.queues.close();
        Ok(outcome?)
    })
}

/// Fails whatever is still open on the node, which ends the waits of other threads.
/// It blocks while the last messages leave: a second at most.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_node_shutdown(node: Option<&Node>) -> Code {
    guard(|| required(node, "node").map(Node::shutdown))
}

/// Shuts the node down, and frees it. What was opened on it must still be freed.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_node_free(node: Option<Box<Node>>) {
    guard(|| {
        node.inspect(|node| node.shutdown());
        Ok(())
    });
}
