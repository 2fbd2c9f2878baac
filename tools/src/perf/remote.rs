//! The client's side of a test against `perf serve`. [`super::server`] describes the lobby.

use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail};
use tidegate::{Address, ErrorKind, Gate, GateHandle, Message, Node};

use super::protocol::{Introduction, Reply, Request};
use super::server::LOBBY;
use crate::table::printable;

const ENDED: &str = "the server ended the test";

/// A server that is free for a test.
pub struct Server {
    pub address: Address,
    lobby: String,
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
        Ok(Self { address, lobby: lobby.name })
    }

    /// Enters the lobby, and returns once the server has the node that `introduction` asks for.
    fn enter(&self, node: &Node, introduction: Introduction) -> Result<Gate> {
        let open = |lobby: &str| {
            let mut gate = node.gate().channel(&self.address, lobby, 0).open()?;
            let Reply::Hello = next_reply(&mut gate)? else { bail!(ENDED) };
            Ok(gate)
        };
        let mut gate = open(&self.lobby)?;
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
