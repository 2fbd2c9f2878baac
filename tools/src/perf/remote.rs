//! The client's side of a test against `perf serve`. [`super::server`] describes the lobby.

use std::net::{ToSocketAddrs, UdpSocket};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail};
use tidegate::{Address, ErrorKind, Gate, GateHandle, Message, Node};

use super::protocol::{Introduction, Reply, Request};
use super::server::LOBBY;
use crate::node;
use crate::table::printable;

const ENDED: &str = "the server ended the test; run the same version at both ends";

/// A server that is free for a test.
pub struct Server {
    pub address: Address,
    lobby: String,
    /// It is of version 0.1.0: it keeps its own settings, and must connect back to read.
    pub is_old: bool,
}

impl Server {
    pub fn find(node: &Node, address: Address) -> Result<Self> {
        let metrics = node.inspect(&address).context("cannot reach `tidegate perf serve`")?;
        let lobby = (metrics.partitions.into_iter())
            .filter(|partition| partition.name.starts_with(LOBBY) && !partition.finished)
            .find(|lobby| lobby.subpartitions.iter().all(|only| only.transport.is_none()))
            .with_context(|| {
                format!("{address} is busy with another test, or is not `tidegate perf serve`")
            })?;
        Ok(Self { address, lobby: lobby.name, is_old: metrics.program.is_empty() })
    }

    /// Enters the lobby, and returns once the server has the node that `introduction` asks for.
    fn enter(&self, node: &Node, introduction: Introduction) -> Result<Gate> {
        let open = |lobby: &str| {
            let mut gate = node.gate().channel(&self.address, lobby, 0).open()?;
            let Reply::Hello = next_reply(&mut gate)? else { bail!(ENDED) };
            Ok(gate)
        };
        let mut gate = open(&self.lobby)?;
        if self.is_old {
            return Ok(gate);
        }
        gate.handle().send_task_event(0, serde_json::to_vec(&Request::Configure(introduction.into()))?)?;
        match next_reply(&mut gate)? {
            Reply::Configured(None) => Ok(gate),
            Reply::Configured(Some(lobby)) => {
                gate.handle().send_task_event(0, serde_json::to_vec(&Request::Close)?)?;
                // The old node's end ends this channel, so that the next one goes to the new node.
                while next_reply(&mut gate).is_ok() {}
                open(&lobby)
            }
            Reply::Failed(cause) => bail!(printable(&cause)),
            _ => bail!(ENDED),
        }
    }
}

fn next_reply(gate: &mut Gate) -> Result<Reply> {
    loop {
        match gate.next_message() {
            Ok(Some(Message::Record { bytes, .. })) => {
                return serde_json::from_slice(&bytes).context("cannot read the server's reply");
            }
            Ok(Some(_)) => {}
            Ok(None) => bail!(ENDED),
            Err(error) if error.kind() == ErrorKind::AlreadyConsumed => {
                bail!("the server is busy with another test")
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// A client's connection to a server, for one test.
pub struct Visit {
    handle: GateHandle,
    listener: Option<JoinHandle<()>>,
}

impl Visit {
    pub fn begin(
        node: &Node,
        server: &Server,
        introduction: Introduction,
        inbox: impl Fn(Reply) + Send + 'static,
    ) -> Result<Self> {
        let mut gate = server.enter(node, introduction)?;
        let handle = gate.handle();
        inbox(Reply::Hello);
        let listener = thread::spawn(move || {
            loop {
                match next_reply(&mut gate) {
                    Ok(reply) => inbox(reply),
                    Err(error) => return inbox(Reply::Failed(crate::failure::describe(&error))),
                }
            }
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
