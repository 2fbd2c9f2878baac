//! `stat --serve`: an HTTP server with one page.
//!
//! The page has no credentials, whatever the nodes behind it have. So it admits whom a node without any would.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tidegate::Address;
use tidegate_transport::loopback_stranger;
use tokio::net::{TcpListener, lookup_host};
use tokio::sync::Semaphore;

use crate::{failure, node, progress};

const MAX_CONNECTIONS: usize = 64;
/// A connection carries one request, and is closed after this long whatever its state.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
/// After a failed `accept`, as when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

type Scrape = Arc<dyn Fn() -> Result<String> + Send + Sync>;

/// Answers each request for `/metrics` with what `scrape` gives, until the process is ended.
pub fn serve(
    listen: &str,
    settings: &node::Settings,
    scrape: impl Fn() -> Result<String> + Send + Sync + 'static,
) -> Result<()> {
    let listen = listen.parse::<Address>().map_err(|error| failure::usage(error.to_string()))?.to_string();
    let (scrape, places): (Scrape, _) = (Arc::new(scrape), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener =
            bind(&listen, settings.insecure).await.with_context(|| format!("cannot listen on {listen}"))?;
        progress::message(format_args!("listening on {}", listener.local_addr()?));
        loop {
            let Ok((stream, client)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let Ok(place) = places.clone().try_acquire_owned() else { continue };
            let Ok(refusal) = stream.local_addr().and_then(|own| refusal(own, client, settings)) else {
                continue;
            };
            let scrape = scrape.clone();
            let service = service_fn(move |request| respond(request, refusal.clone(), scrape.clone()));
            let connection =
                http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move {
                // A client that breaks off harms nobody else.
                let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
                drop(place);
            });
        }
    })
}

async fn bind(listen: &str, insecure: bool) -> Result<TcpListener> {
    let addresses = Vec::from_iter(lookup_host(listen).await?);
    ensure!(
        insecure || addresses.iter().all(|address| address.ip().to_canonical().is_loopback()),
        "the page asks for no secret or certificate, so beyond loopback it needs --insecure"
    );
    Ok(TcpListener::bind(&addresses[..]).await?)
}

/// What `client` is told in place of the page, if it may not see that.
fn refusal(
    own: SocketAddr,
    client: SocketAddr,
    settings: &node::Settings,
) -> std::io::Result<Option<String>> {
    if settings.insecure {
        return Ok(None);
    }
    let advice = "Start `tidegate stat` with --allow-user UID, or with --insecure.";
    Ok(loopback_stranger(own, client, &settings.allowed_users)?
        .map(|why| format!("This client is refused: {why}. {advice}\n")))
}

async fn respond<B>(
    request: Request<B>,
    refusal: Option<String>,
    scrape: Scrape,
) -> Result<Response<String>, Infallible> {
    let (status, body) = match (refusal, request.method(), request.uri().path()) {
        (Some(refusal), ..) => (StatusCode::FORBIDDEN, refusal),
        (None, &Method::GET | &Method::HEAD, "/metrics") => {
            match tokio::task::spawn_blocking(move || scrape())
                .await
                .unwrap_or_else(|error| Err(error.into()))
            {
                Ok(text) => (StatusCode::OK, text),
                Err(error) => (StatusCode::SERVICE_UNAVAILABLE, failure::describe(&error) + "\n"),
            }
        }
        _ => (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    Ok(response)
}
