//! Keeps one gRPC channel for each worker.

use std::sync::Arc;
use std::time::Duration;

use datafusion::error::Result;
use datafusion_distributed::grpc::BoxCloneSyncChannel;
use moka::sync::Cache;
use tonic::transport::{Channel, Endpoint, Error};
use url::Url;

use crate::failure::external;

/// A channel that is unused for this long is dropped, as its worker may have left the cluster.
const IDLE_TIME: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct GrpcChannels {
    open: Arc<dyn Fn(Endpoint) -> Result<Channel, Error> + Send + Sync>,
    opened: Cache<Url, Channel>,
}

impl GrpcChannels {
    pub(crate) fn new(open: impl Fn(Endpoint) -> Result<Channel, Error> + Send + Sync + 'static) -> Self {
        Self { open: Arc::new(open), opened: Cache::builder().time_to_idle(IDLE_TIME).build() }
    }

    /// A channel connects again by itself after a failure, so it never has to be replaced.
    pub(crate) fn get(&self, url: &Url) -> Result<BoxCloneSyncChannel> {
        let channel =
            self.opened.try_get_with_by_ref(url, || (self.open)(Endpoint::from_shared(url.to_string())?));
        channel.map(BoxCloneSyncChannel::new).map_err(|error| {
            external(error).context(format!("opening a gRPC channel to the worker at {url}"))
        })
    }
}
