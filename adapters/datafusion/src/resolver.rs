//! The consumer's end of the call: asks a worker for outputs, and routes its notices to them.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::exec_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, ExecuteTaskRequest, GetWorkerInfoRequest, GetWorkerInfoResponse,
    SetPlanRequest, WorkerChannel, WorkerToCoordinatorMsg,
};
use futures::stream::{self, BoxStream, StreamExt};
use http::uri::PathAndQuery;
use http::{Extensions, HeaderMap};
use tidegate::Node;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::metadata::MetadataMap;
use tonic::transport::Endpoint;
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;
use url::Url;

use crate::failure::external;
use crate::grpc::GrpcChannels;
use crate::input::{Input, Source};
use crate::protocol::{CALL_PATH, Command, Execute, Notice, Order, State};

/// Makes a session read other stages' batches over Tidegate.
///
/// Give it to the coordinator's session and to each worker's, with
/// `with_distributed_channel_resolver`. Clones share their connections.
#[derive(Clone)]
pub struct TidegateResolver {
    node: Node,
    grpc: GrpcChannels,
    tcp_only: bool,
}

impl TidegateResolver {
    /// Reads through `node`, which need not listen.
    pub fn new(node: &Node) -> Self {
        Self {
            node: node.clone(),
            grpc: GrpcChannels::new(|endpoint| Ok(endpoint.connect_lazy())),
            tcp_only: false,
        }
    }

    /// Has `open` make the gRPC channel to each worker, from an endpoint that has the worker's URL.
    ///
    /// A worker's gRPC port runs any plan and returns its rows, and the node's credentials do not cover it. So it
    /// must ask for a client certificate, which this call supplies:
    /// `.grpc_channels(move |endpoint| Ok(endpoint.tls_config(tls.clone())?.connect_lazy()))`.
    #[must_use]
    pub fn grpc_channels(
        mut self,
        open: impl Fn(Endpoint) -> Result<tonic::transport::Channel, tonic::transport::Error>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.grpc = GrpcChannels::new(open);
        self
    }

    /// Reads over TCP even from a worker on this host.
    #[must_use]
    pub fn tcp_only(mut self, tcp_only: bool) -> Self {
        self.tcp_only = tcp_only;
        self
    }
}

#[async_trait]
impl ChannelResolver for TidegateResolver {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let grpc = self.grpc.get(url)?;
        Ok(Box::new(Channel {
            control: create_worker_client(grpc.clone()),
            grpc,
            source: Arc::new(Source { node: self.node.clone(), url: url.clone(), tcp_only: self.tcp_only }),
        }))
    }
}

struct Channel {
    /// The stock client, which still makes every call but `execute_task`.
    control: Box<dyn WorkerChannel>,
    grpc: BoxCloneSyncChannel,
    source: Arc<Source>,
}

#[async_trait]
impl WorkerChannel for Channel {
    async fn coordinator_channel(
        &mut self,
        headers: HeaderMap,
        plan: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        // A worker drops a finished plan only when it next tidies its cache, and the plan may
        // hold inputs that it never read. The lease ends them with the query instead.
        let (lease, orders) = mpsc::unbounded_channel();
        let first = Order::Lease(plan.task_key.into());
        let call = call(self.grpc.clone(), headers.clone(), first, orders);
        // An unreachable worker fails the control call below as well, which reports it.
        tokio::spawn(route_notices(call, Vec::new()));
        let query_over = stream::once(async move { drop(lease) }).filter_map(async |()| None);
        let messages = messages.chain(query_over).boxed();
        let called = self.control.coordinator_channel(headers, plan, messages, metrics, context).await;
        called.map_err(|error| error.context(format!("sending a plan to the worker at {}", self.source.url)))
    }

    async fn execute_task(
        &mut self,
        headers: HeaderMap,
        request: ExecuteTaskRequest,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
        let outputs = (request.target_partition_start..request.target_partition_end).len();
        let first = Order::Execute(Execute::new(request, context)?);
        let (order_sender, orders) = mpsc::unbounded_channel();
        let (start_sender, mut start) = mpsc::channel(1);
        let (routes, inputs) = (0..outputs as u64)
            .map(|output| {
                let (route, states) = mpsc::unbounded_channel();
                let source = Arc::clone(&self.source);
                let input = Input::new(source, output, states, order_sender.clone(), &metrics);
                (route, input.into_stream(start_sender.clone()))
            })
            .unzip();
        let call = call(self.grpc.clone(), headers, first, orders);
        tokio::spawn(async move {
            // The task starts when an input is first polled. If all are dropped unread, the call
            // is still made, so that the worker stops queueing rows for them.
            start.recv().await;
            route_notices(call, routes).await;
        });
        Ok(inputs)
    }

    async fn get_worker_info(&mut self, request: GetWorkerInfoRequest) -> Result<GetWorkerInfoResponse> {
        self.control.get_worker_info(request).await
    }
}

/// Opens the call. It lasts until every sender of `orders` is gone.
async fn call(
    grpc: BoxCloneSyncChannel,
    headers: HeaderMap,
    first: Order,
    orders: UnboundedReceiver<Order>,
) -> Result<Streaming<Notice>, Status> {
    let commands = stream::iter([first]).chain(UnboundedReceiverStream::new(orders)).map(command);
    let metadata = MetadataMap::from_headers(headers);
    let request = Request::from_parts(metadata, Extensions::default(), commands);
    let mut client = tonic::client::Grpc::new(grpc);
    let ready = client.ready().await;
    ready.map_err(|error| Status::from_error(error.into()))?;
    let path = PathAndQuery::from_static(CALL_PATH);
    let response = client.streaming(request, path, ProstCodec::default());
    Ok(response.await?.into_inner())
}

fn command(order: Order) -> Command {
    Command { order: Some(order) }
}

/// Passes each notice to its input, and the call's own failure to all of them.
async fn route_notices(
    call: impl Future<Output = Result<Streaming<Notice>, Status>>,
    routes: Vec<UnboundedSender<Result<State>>>,
) {
    let routed = async {
        let mut notices = call.await?;
        while let Some(Notice { output, state }) = notices.message().await? {
            let (Some(route), Some(state)) = (routes.get(output as usize), state) else {
                return Err(Status::internal(format!("a bad notice for output {output}")));
            };
            // An input that is gone has sent its release already.
            let _ = route.send(Ok(state));
        }
        Ok(())
    };
    if let Err(status) = routed.await {
        let error = Arc::new(match status.code() {
            Code::Unimplemented => exec_datafusion_err!(
                "the worker does not serve Tidegate: add a TidegateService to its gRPC server"
            ),
            _ => external(status),
        });
        for route in routes {
            let _ = route.send(Err(DataFusionError::Shared(Arc::clone(&error))));
        }
    }
}
