//! Keeps the other users of the host away from the workers, which run any plan that they are sent.

use anyhow::{Context, Result};
use tonic::codegen::http::{HeaderMap, HeaderValue};
use tonic::service::Interceptor;
use tonic::{Request, Status};
use uuid::Uuid;

const VARIABLE: &str = "TIDEGATE_TPCH_SECRET";
const HEADER: &str = "tidegate-tpch-secret";

/// What every gRPC call to a cluster's workers must carry. The calls never leave loopback, so they need no TLS,
/// which would slow Flight down in the benchmark.
#[derive(Clone)]
pub(crate) struct Secret(Uuid);

impl Secret {
    pub(crate) fn new() -> Self {
        Self(Uuid::new_v4())
    }

    /// The variable to start a worker with. Unlike its arguments, other users cannot read that.
    pub(crate) fn variable(&self) -> (&'static str, String) {
        (VARIABLE, self.0.to_string())
    }

    pub(crate) fn of_this_worker() -> Result<Self> {
        Ok(Self(std::env::var(VARIABLE).with_context(|| format!("a worker needs {VARIABLE}"))?.parse()?))
    }

    /// The passthrough headers for the coordinator's session and for each worker's.
    pub(crate) fn headers(&self) -> Result<HeaderMap> {
        Ok(HeaderMap::from_iter([(HEADER.parse()?, HeaderValue::try_from(self.0.to_string())?)]))
    }
}

impl Interceptor for Secret {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let given =
            request.metadata().get(HEADER).and_then(|text| Uuid::try_parse_ascii(text.as_bytes()).ok());
        // Comparing integers takes the same time wherever they differ.
        match given.is_some_and(|given| given.as_u128() == self.0.as_u128()) {
            true => Ok(request),
            false => Err(Status::unauthenticated("the call lacks the cluster's secret")),
        }
    }
}
