//! The worker's end of the call: executes a task, and stops the outputs that nobody reads.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Context, Poll};

use datafusion::common::config_err;
use datafusion::common::runtime::JoinSet;
use datafusion::error::Result;
use datafusion_distributed::{ExecuteTaskRequest, ProducerHead, TaskKey, Worker};
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, StreamExt};
use tidegate::{Address, Node};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::server::{Grpc, NamedService, StreamingService};
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::backlog::{Backlog, Siblings};
use crate::output::{Notifier, Output};
use crate::pools::Pools;
use crate::protocol::{CALL_PATH, Command, Notice, Order, SERVICE_NAME, State};

/// Serves a worker's task outputs over Tidegate.
///
/// It is a gRPC service: add it to the server that has `Worker::into_worker_server`.
#[derive(Clone)]
pub struct TidegateService {
    worker: Worker,
    pools: Arc<Pools>,
    address: Arc<str>,
    /// For each task with an open call, a token that is cancelled when its query is over.
    tasks: Arc<Mutex<HashMap<TaskKey, Weak<CancellationToken>>>>,
}

impl TidegateService {
    /// Writes the outputs of `worker` to partitions of `node`, and sends consumers to the first address that
    /// `node` listens on. Fails if there is none. A wildcard address stands for the host in the worker's URL.
    pub fn new(node: &Node, worker: &Worker) -> Result<Self> {
        let Some(address) = node.addresses().first() else {
            return config_err!("a worker's Tidegate node must listen on an address");
        };
        Ok(Self {
            worker: worker.clone(),
            pools: Arc::new(Pools::new(node)),
            address: address.to_string().into(),
            tasks: Arc::default(),
        })
    }

    /// Sends consumers to `address` instead, as is needed behind address translation.
    #[must_use]
    pub fn advertise(mut self, address: &Address) -> Self {
        self.address = address.to_string().into();
        self
    }

    fn query_over(&self, task: TaskKey) -> Arc<CancellationToken> {
        let mut tasks = self.tasks.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(token) = tasks.get(&task).and_then(Weak::upgrade) {
            return token;
        }
        if tasks.len() == tasks.capacity() {
            tasks.retain(|_, token| token.strong_count() > 0);
        }
        let token = Arc::default();
        tasks.insert(task, Arc::downgrade(&token));
        token
    }

    /// Runs one call to its end. Dropping the future stops everything that it started.
    async fn serve(
        self,
        mut commands: Streaming<Command>,
        notices: UnboundedSender<Notice>,
    ) -> Result<(), Status> {
        match commands.message().await?.and_then(|command| command.order) {
            Some(Order::Lease(task)) => {
                let query_over = self.query_over(task.into());
                let _guard = query_over.drop_guard_ref();
                commands.message().await.map(drop)
            }
            Some(Order::Execute(execute)) => {
                let request = execute.into_request()?;
                let query_over = self.query_over(request.task_key);
                let executed = self.execute(request, commands, notices);
                let executed = query_over.run_until_cancelled(executed).await;
                executed.unwrap_or_else(|| Err(Status::cancelled("the query is over")))
            }
            _ => Err(Status::invalid_argument("a call must first name its task")),
        }
    }

    async fn execute(
        &self,
        request: ExecuteTaskRequest,
        mut commands: Streaming<Command>,
        notices: UnboundedSender<Notice>,
    ) -> Result<(), Status> {
        let task = request.task_key;
        let partitions = request.target_partition_start..request.target_partition_end;
        // A repartition or a broadcast keeps a queue for each output, and fills it while any
        // other is empty. With one of those on top, outputs cannot starve each other.
        let siblings = matches!(request.producer_head, ProducerHead::None).then(Siblings::default);
        let notifiers = (0..partitions.len()).map(|output| Notifier::new(output, notices.clone()));
        let (streams, context) = match self.worker.execute_task(request).await {
            Ok(executed) => executed,
            Err(error) => {
                notifiers.for_each(|notifier| notifier.send(State::Failed((&error).into())));
                return Ok(());
            }
        };

        let mut running = JoinSet::new();
        let mut outputs = Vec::with_capacity(streams.len());
        for ((partition, stream), notifier) in partitions.zip(streams).zip(notifiers) {
            let output = Output {
                label: format!("{}.{}.{partition}", task.stage_id, task.task_number),
                address: Arc::clone(&self.address),
                pools: Arc::clone(&self.pools),
                notifier,
            };
            let backlog = Backlog::new(stream, siblings.clone(), context.memory_pool());
            outputs.push(running.spawn(output.run(backlog)));
        }
        while let Some(command) = commands.message().await? {
            match command.order {
                Some(Order::Release(output)) if output < outputs.len() as u64 => {
                    outputs[output as usize].abort();
                }
                _ => return Err(Status::invalid_argument("expected an output's release")),
            }
        }
        Ok(())
    }
}

/// The service's one method.
struct Open(TidegateService);

impl StreamingService<Command> for Open {
    type Response = Notice;
    type ResponseStream = BoxStream<'static, Result<Notice, Status>>;
    type Future = std::future::Ready<Result<Response<Self::ResponseStream>, Status>>;

    fn call(&mut self, request: Request<Streaming<Command>>) -> Self::Future {
        let (sender, notices) = mpsc::unbounded_channel();
        let notices = UnboundedReceiverStream::new(notices).map(Ok);
        let served = self.0.clone().serve(request.into_inner(), sender);
        let failure = stream::once(served).filter_map(async |served| served.err().map(Err));
        std::future::ready(Ok(Response::new(stream::select(notices, failure).boxed())))
    }
}

impl tonic::codegen::Service<http::Request<Body>> for TidegateService {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let open = Open(self.clone());
        Box::pin(async move {
            Ok(match request.uri().path() {
                CALL_PATH => {
                    let mut grpc = Grpc::new(ProstCodec::default());
                    grpc.streaming(open, request).await
                }
                _ => Status::unimplemented("no such method").into_http(),
            })
        })
    }
}

impl NamedService for TidegateService {
    const NAME: &'static str = SERVICE_NAME;
}
