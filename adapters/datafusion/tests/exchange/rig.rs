//! One worker and its coordinator, each with its own node, and a task whose outputs a test scripts.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use datafusion::arrow::array::{Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{GreedyMemoryPool, MemoryPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion_distributed::{
    DistributedExec, DistributedExt, NetworkCoalesceExec, SessionStateBuilderExt, Worker,
    WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse, WorkerPlanRewriteHandler, WorkerQueryContext,
    WorkerResolver,
};
use futures::stream::BoxStream;
use tidegate::{Address, Node, NodeBuilder};
use tidegate_datafusion::{TidegateResolver, TidegateService};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{ClientTlsConfig, Server, ServerTlsConfig};
use url::Url;

pub const BATCH_ROWS: i64 = 8192;
pub const BATCH_BYTES: usize = BATCH_ROWS as usize * 8;

pub type Batches = BoxStream<'static, Result<RecordBatch>>;
pub type Plan = Arc<dyn ExecutionPlan>;

pub fn schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("key", DataType::Int64, false)]))
}

/// The `number`th batch of ascending keys.
pub fn batch(number: i64) -> RecordBatch {
    let keys = Int64Array::from_iter_values(number * BATCH_ROWS..(number + 1) * BATCH_ROWS);
    RecordBatch::try_new(schema(), vec![Arc::new(keys)]).unwrap()
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub tcp_only: bool,
    pub memory_bytes: usize,
    pub budget_bytes: usize,
    pub serves_tidegate: bool,
}

/// Runs `test` over shared memory and then over TCP, under a deadline.
pub async fn on_each_transport(test: impl AsyncFn(Setup)) {
    for tcp_only in [false, true] {
        let setup = Setup { tcp_only, memory_bytes: 1 << 30, budget_bytes: 256 << 20, serves_tidegate: true };
        let finished = tokio::time::timeout(Duration::from_secs(120), test(setup)).await;
        finished.unwrap_or_else(|_| panic!("no end with {setup:?}"));
    }
}

/// TLS on the worker's gRPC port, and on the coordinator's channel to it.
#[derive(Default)]
pub struct GrpcTls {
    pub server: Option<ServerTlsConfig>,
    pub client: Option<ClientTlsConfig>,
}

pub struct Rig {
    pub url: Url,
    /// The worker's DataFusion memory pool.
    pub memory: Arc<dyn MemoryPool>,
    /// The worker's and the coordinator's.
    pub nodes: [Node; 2],
    /// The task's outputs as the coordinator sees them.
    pub outputs: Plan,
    context: Arc<TaskContext>,
    _server: SpawnedTask<()>,
}

impl Rig {
    pub fn start(setup: Setup, outputs: Vec<Batches>) -> Self {
        Self::with_nodes(setup, [Node::builder(), Node::builder()], GrpcTls::default(), outputs)
    }

    pub fn with_nodes(
        setup: Setup,
        [worker, coordinator]: [NodeBuilder; 2],
        tls: GrpcTls,
        outputs: Vec<Batches>,
    ) -> Self {
        let nodes = [worker.listen("127.0.0.1:0"), coordinator];
        let nodes = nodes.map(|node| node.memory_budget_bytes(setup.budget_bytes).start().unwrap());
        let memory: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(setup.memory_bytes));
        let runtime = RuntimeEnvBuilder::new().with_memory_pool(Arc::clone(&memory));
        let leaf = Arc::new(EmptyExec::new(schema()).with_partitions(outputs.len()));
        let script = Script::new(outputs);
        let worker = Worker::from_session_builder(move |query: WorkerQueryContext| {
            let session = query.builder.with_distributed_worker_plan_rewrite_handler(script.clone());
            std::future::ready(Ok(session.build()))
        });
        let worker = worker.with_runtime_env(runtime.build_arc().unwrap());

        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let scheme = if tls.client.is_some() { "https" } else { "http" };
        let url: Url = format!("{scheme}://{}", incoming.local_addr().unwrap()).parse().unwrap();
        // The worker announces a wildcard, as one that listens on every interface does.
        let mut wildcard: Address =
            nodes[0].addresses()[0].to_string().replace("127.0.0.1", "0.0.0.0").parse().unwrap();
        if setup.tcp_only {
            wildcard = wildcard.tcp_only();
        }
        let service = TidegateService::new(&nodes[0], &worker).unwrap().advertise(&wildcard);
        let server = (tls.server.into_iter())
            .fold(Server::builder(), |server, tls| server.tls_config(tls).unwrap())
            .add_service(worker.into_worker_server())
            .add_optional_service(setup.serves_tidegate.then_some(service))
            .serve_with_incoming(incoming.with_nodelay(Some(true)));
        let mut resolver = TidegateResolver::new(&nodes[1]).tcp_only(setup.tcp_only);
        if let Some(tls) = tls.client {
            resolver =
                resolver.grpc_channels(move |endpoint| Ok(endpoint.tls_config(tls.clone())?.connect_lazy()));
        }
        let session = SessionStateBuilder::new()
            .with_distributed_worker_resolver(OneWorker(url.clone()))
            .with_distributed_channel_resolver(resolver)
            .with_distributed_planner();
        Self {
            url,
            memory,
            nodes,
            outputs: Arc::new(NetworkCoalesceExec::try_new(leaf, 1, 1).unwrap()),
            context: session.build().task_ctx(),
            _server: SpawnedTask::spawn(async { server.await.unwrap() }),
        }
    }

    /// Runs `plan`, which is built on [`Self::outputs`]. As in any query, the executed plan
    /// outlives its stream.
    pub fn execute(&self, plan: Plan) -> (SendableRecordBatchStream, DistributedExec) {
        let plan = DistributedExec::new(plan);
        (plan.execute(0, Arc::clone(&self.context)).unwrap(), plan)
    }
}

struct OneWorker(Url);

impl WorkerResolver for OneWorker {
    fn get_urls(&self) -> Result<Vec<Url>, DataFusionError> {
        Ok(vec![self.0.clone()])
    }
}

/// Takes the place of the plan's leaf on the worker.
#[derive(Clone)]
struct Script(Plan);

impl Script {
    fn new(outputs: Vec<Batches>) -> Self {
        let outputs = outputs.into_iter();
        let outputs = outputs.map(|output| Arc::new(Scripted(schema(), Mutex::new(Some(output)))) as _);
        let table = StreamingTableExec::try_new(schema(), outputs.collect(), None, [], false, None);
        Self(Arc::new(table.unwrap()))
    }
}

impl WorkerPlanRewriteHandler for Script {
    fn rewrite_worker_plan(&self, event: WorkerPlanRewriteEvent) -> Result<WorkerPlanRewriteEventResponse> {
        let plan = event.plan.transform_up(|plan| match plan.is::<EmptyExec>() {
            true => Ok(Transformed::yes(Arc::clone(&self.0))),
            false => Ok(Transformed::no(plan)),
        })?;
        Ok(WorkerPlanRewriteEventResponse::new(plan.data))
    }
}

struct Scripted(SchemaRef, Mutex<Option<Batches>>);

impl fmt::Debug for Scripted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scripted")
    }
}

impl PartitionStream for Scripted {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = self.1.lock().unwrap().take().expect("an output runs once");
        Box::pin(RecordBatchStreamAdapter::new(schema(), batches))
    }
}
