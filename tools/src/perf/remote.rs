//! `perf serve`, and the client's side of a test against it.
//!
//! The server offers one *lobby* at a time, a partition that carries its replies. A client finds
//! the lobby's name in the server's metrics, and sends its requests back as task events.

use std::net::{ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use tidegate::{Address, Event, Gate, GateHandle, Item, Node, Partition};

use super::protocol::{Reply, Request};
use super::worker::{self, Replies};
use crate::node;

const LOBBY: &str = "perf-lobby";

/// A server with nothing to say emits an event this often. That fails if the client has gone.
const PROBE: Duration = Duration::from_millis(500);

/// A client awaits each answer, so it never has this many requests under way.
const MAX_REQUESTS: usize = 16;

struct Lobby {
    partition: Partition,
    requests: Receiver<Request>,
    hang_up: mpsc::SyncSender<Request>,
}

impl Lobby {
    fn open(node: &Node) -> Result<Self> {
        let (hang_up, requests) = mpsc::sync_channel(MAX_REQUESTS);
        let sender = hang_up.clone();
        let partition = node
            .partition(node::unique_name(LOBBY))
            .on_task_event(move |_, payload: &[u8]| {
                let _ = sender.try_send(serde_json::from_slice(payload).unwrap_or(Request::Close));
            })
            .open()?;
        Ok(Self { partition, requests, hang_up })
    }
}

/// Serves one client after another, until the process is ended.
pub fn serve(node: &Node) -> Result<()> {
    let mut lobby = Lobby::open(node)?;
    node::announce(node);
    loop {
        let Lobby { mut partition, requests, hang_up } = lobby;
        let (sender, outbox) = mpsc::channel();
        let last = sender.clone();
        let replies: Replies = Arc::new(move |reply| _ = sender.send(Some(reply)));
        let served = thread::scope(|scope| {
            scope.spawn(move || {
                worker::attend(Some(node), requests.into_iter(), &replies);
                let _ = last.send(None);
            });
            forward(&outbox, &mut partition).inspect_err(|_| _ = hang_up.send(Request::Close))
        });
        // Open the next lobby first, so that this client finds one if it starts another test at once.
        lobby = Lobby::open(node)?;
        if let Err(error) = served {
            crate::complain(&error.context("a client left early"));
        }
        let _ = partition.finish().wait_timeout(PROBE);
    }
}

fn forward(outbox: &Receiver<Option<Reply>>, lobby: &mut Partition) -> Result<()> {
    loop {
        match outbox.recv_timeout(PROBE) {
            Ok(Some(reply)) => lobby.write(0, &serde_json::to_vec(&reply)?)?,
            Ok(None) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(_) if lobby.metrics().subpartitions[0].transport.is_none() => continue,
            Err(_) => lobby.emit(&Event::Active)?,
        }
        lobby.flush();
    }
}

/// A client's connection to a server, for one test.
pub struct Visit {
    handle: GateHandle,
    listener: Option<JoinHandle<()>>,
}

impl Visit {
    pub fn begin(node: &Node, address: &Address, inbox: impl Fn(Reply) + Send + 'static) -> Result<Self> {
        let server = node.inspect(address)?;
        let lobby = server
            .partitions
            .iter()
            .filter(|partition| partition.name.starts_with(LOBBY))
            .find(|lobby| lobby.subpartitions.iter().all(|s| s.transport.is_none()))
            .with_context(|| {
                format!("{address} is busy with another test, or is not `tidegate perf serve`")
            })?;
        let gate = node.gate().channel(address, &lobby.name, 0).open()?;
        let handle = gate.handle();
        let listener = thread::spawn(move || {
            let cause = match listen(gate, &inbox) {
                Ok(()) => "the server ended the test; run the same version at both ends".into(),
                Err(error) => crate::failure::describe(&error),
            };
            inbox(Reply::Failed(cause));
        });
        Ok(Self { handle, listener: Some(listener) })
    }

    pub fn send(&self, request: &[u8]) -> Result<()> {
        Ok(self.handle.send_task_event(0, request)?)
    }

    pub fn await_end(&mut self) {
        if let Some(listener) = self.listener.take() {
            let _ = listener.join();
        }
    }
}

fn listen(mut gate: Gate, inbox: &impl Fn(Reply)) -> Result<()> {
    while let Some(item) = gate.next()? {
        if let Item::Records(records) = item {
            for record in records {
                inbox(serde_json::from_slice(record).context("cannot read the server's reply")?);
            }
        }
    }
    Ok(())
}

/// An address of the same form as `server`, on the interface that leads there.
pub fn return_address(server: &Address) -> Result<String> {
    let server = server.to_string();
    if server.starts_with("shm://") {
        return Ok(format!("shm://{}", node::unique_name("perf")));
    }
    let host = server.trim_start_matches("tcp://");
    let scheme = &server[..server.len() - host.len()];
    // Connecting a UDP socket only chooses a route. Nothing is sent.
    let route = host.to_socket_addrs()?.find_map(|target| {
        let any = if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
        let socket = UdpSocket::bind(any).ok()?;
        socket.connect(target).and_then(|()| socket.local_addr()).ok()
    });
    let mut local = route.with_context(|| format!("no route leads to {server}"))?;
    local.set_port(0);
    Ok(format!("{scheme}{local}"))
}
