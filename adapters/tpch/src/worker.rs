//! A worker process.

use std::path::PathBuf;

use anyhow::Result;
use datafusion_distributed::{DistributedExt, Worker, WorkerQueryContext};
use tidegate_datafusion::TidegateService;
use tonic::service::InterceptorLayer;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use crate::secret::Secret;
use crate::shuffle::Resident;
use crate::transport::{Endpoint, Transport};

/// Loads the `resident` files, prints the worker's URL, and serves until standard input closes.
/// So a worker never outlives its coordinator, however that ends.
pub async fn serve(transport: Transport, resident: &[PathBuf]) -> Result<()> {
    let secret = Secret::of_this_worker()?;
    let resident = Resident::load(resident)?;
    let endpoint = Endpoint::start(transport)?;
    let (sessions, headers) = (endpoint.clone(), secret.headers()?);
    let worker = Worker::from_session_builder(move |query: WorkerQueryContext| {
        let mut session = query.builder;
        if let Some(resident) = resident.clone() {
            session = session.with_distributed_worker_plan_rewrite_handler(resident);
        }
        let session = sessions.configure(session);
        let session =
            session.and_then(|session| session.with_distributed_passthrough_headers(headers.clone()));
        std::future::ready(session.map(|session| session.build()))
    });
    let service = endpoint.node().map(|node| TidegateService::new(node, &worker));

    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
    println!("http://{}", incoming.local_addr()?);
    let server = Server::builder()
        .layer(InterceptorLayer::new(secret))
        .add_service(worker.into_worker_server())
        .add_optional_service(service.transpose()?)
        .serve_with_incoming(incoming);
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(0);
    });
    Ok(server.await?)
}
