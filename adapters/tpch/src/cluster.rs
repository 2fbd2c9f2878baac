//! Three worker processes, and the sessions that coordinate them.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionContext;
use datafusion_distributed::{DistributedExt, SessionStateBuilderExt, WorkerResolver};
use url::Url;

use crate::data::{Data, session_config};
pub use crate::layout::{PARTITIONS, WORKERS};
use crate::secret::Secret;
use crate::transport::{Endpoint, Transport};

/// Running workers. Dropping it kills them.
pub struct Cluster {
    workers: Vec<Process>,
    urls: Vec<Url>,
    endpoint: Endpoint,
    secret: Secret,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Urls(Vec<Url>);

impl WorkerResolver for Urls {
    fn get_urls(&self) -> datafusion::error::Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}

impl Cluster {
    /// Starts `program`, the `tidegate-tpch` command, as each worker. With `resident`, each holds
    /// its share of that data's `lineitem` in memory.
    pub fn start(program: &Path, transport: Transport, resident: Option<&Data>) -> Result<Self> {
        let secret = Secret::new();
        let spawn = |worker| {
            let mut command = Command::new(program);
            command.args(["worker", "--transport", &transport.to_string()]).envs([secret.variable()]);
            command.args(resident.iter().flat_map(|data| data.lineitem_files(worker)));
            let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
            child.map(Process).context("cannot start a worker")
        };
        let mut workers = (0..WORKERS).map(spawn).collect::<Result<Vec<_>>>()?;
        let urls = workers.iter_mut().map(|Process(child)| {
            let mut line = String::new();
            BufReader::new(child.stdout.as_mut().expect("it is piped")).read_line(&mut line)?;
            Url::parse(line.trim()).context("a worker ended before it served")
        });
        Ok(Self {
            urls: urls.collect::<Result<_>>()?,
            workers,
            endpoint: Endpoint::start(transport)?,
            secret,
        })
    }

    /// A session that spreads its queries on `data` over the workers.
    pub async fn context(&self, data: &Data) -> Result<SessionContext> {
        // The stock 16 MiB suits scale factor 1. Scaling it gives small data the same stages.
        let scan_bytes = (data.scale().min(1.0) * (16 << 20) as f64) as usize;
        let session = self.session()?.with_distributed_planner();
        let session = session.with_distributed_file_scan_config_bytes_per_partition(scan_bytes)?;
        let context = SessionContext::from(session.build());
        data.register(&context).await?;
        Ok(context)
    }

    /// A session that can reach the workers, and has no planner yet.
    pub(crate) fn session(&self) -> Result<SessionStateBuilder> {
        let session = SessionStateBuilder::new()
            .with_config(session_config())
            .with_default_features()
            .with_distributed_worker_resolver(Urls(self.urls.clone()))
            .with_distributed_passthrough_headers(self.secret.headers()?)?;
        Ok(self.endpoint.configure(session)?)
    }

    pub(crate) fn urls(&self) -> &[Url] {
        &self.urls
    }

    /// The coordinator's end of the transport.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The workers' process ids.
    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.workers.iter().map(|Process(child)| child.id())
    }

    /// Sends `SIGKILL` to one worker.
    pub fn kill(&mut self, worker: usize) -> Result<()> {
        Ok(self.workers[worker].0.kill()?)
    }
}
