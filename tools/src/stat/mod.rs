//! `tidegate stat`: snapshots of running nodes, for people, scripts and Prometheus.

mod exporter;
mod prometheus;
mod target;
mod text;

use anyhow::Result;
use tidegate::Node;

use crate::node;
use target::{Seen, Target};

#[derive(Clone, clap::Args)]
pub struct StatArgs {
    /// Where the node listens, or its process [default: this user's nodes on this host]
    #[arg(value_name = "ADDRESS|PID")]
    target: Option<Target>,
    /// Print JSON, a line for each node
    #[arg(long, conflicts_with_all = ["prometheus", "serve"])]
    json: bool,
    /// Print Prometheus text
    #[arg(long)]
    prometheus: bool,
    /// Serve /metrics for Prometheus here, until a signal. Other hosts need --insecure, and other users that or --allow-user
    #[arg(long, value_name = "HOST:PORT")]
    serve: Option<String>,
}

impl StatArgs {
    fn nodes(&self, observer: &Node) -> Result<Vec<Seen>> {
        self.target.as_ref().map_or_else(|| target::all(observer), |target| target.find(observer))
    }

    fn prometheus_text(&self, observer: &Node) -> Result<String> {
        let nodes = self.nodes(observer)?;
        prometheus::render(&nodes, self.target.is_none() || nodes.len() > 1)
    }
}

pub fn run(args: &StatArgs, settings: &node::Settings) -> Result<()> {
    let observer = settings.observer()?;
    if let Some(listen) = &args.serve {
        let args = args.clone();
        return exporter::serve(listen, settings, move || args.prometheus_text(&observer));
    }
    if args.prometheus {
        return crate::stdio::print(&args.prometheus_text(&observer)?);
    }
    let nodes = args.nodes(&observer)?;
    crate::stdio::print(&if args.json {
        nodes
            .iter()
            .map(|seen| Ok(serde_json::to_string(&seen.metrics)? + "\n"))
            .collect::<Result<String>>()?
    } else if args.target.is_none() {
        text::list(&nodes)
    } else {
        Vec::from_iter(nodes.iter().map(text::snapshot)).join("\n")
    })
}
