//! The ways that batches can travel between stages.

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
use datafusion::execution::SessionStateBuilder;
use datafusion_distributed::{CompressionType, DistributedExt};
use tidegate::Node;
use tidegate_datafusion::TidegateResolver;

/// What carries the batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Transport {
    /// Tidegate, which picks shared memory on one host
    Shm,
    /// Tidegate, over TCP only
    Tcp,
    /// Arrow Flight without compression
    Flight,
    /// Arrow Flight with LZ4, the stock setting
    FlightLz4,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().expect("no variant is skipped");
        f.pad(value.get_name())
    }
}

/// One process's end of a transport.
#[derive(Clone)]
pub struct Endpoint {
    transport: Transport,
    tidegate: Option<(Node, TidegateResolver)>,
}

impl Endpoint {
    /// Starts a node on loopback, unless the transport is Flight.
    pub fn start(transport: Transport) -> Result<Self> {
        let tidegate = match transport {
            Transport::Flight | Transport::FlightLz4 => None,
            Transport::Shm | Transport::Tcp => {
                let node = Node::builder().listen("127.0.0.1:0").start()?;
                let resolver = TidegateResolver::new(&node).tcp_only(transport == Transport::Tcp);
                Some((node, resolver))
            }
        };
        Ok(Self { transport, tidegate })
    }

    /// The process's node, if it has one.
    pub fn node(&self) -> Option<&Node> {
        self.tidegate.as_ref().map(|(node, _)| node)
    }

    /// Makes a session use the transport.
    pub fn configure(&self, session: SessionStateBuilder) -> datafusion::error::Result<SessionStateBuilder> {
        match &self.tidegate {
            Some((_, resolver)) => Ok(session.with_distributed_channel_resolver(resolver.clone())),
            None => session.with_distributed_compression(
                (self.transport == Transport::FlightLz4).then_some(CompressionType::LZ4_FRAME),
            ),
        }
    }
}
