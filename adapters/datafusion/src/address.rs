//! Turns the address that a worker announces into one that a consumer can dial.

use std::net::SocketAddr;

use tidegate::Address;
use url::Url;

/// `announced`, with a wildcard host replaced by the host of the worker's gRPC URL.
pub(crate) fn dialable(announced: &str, worker: &Url) -> Result<Address, tidegate::Error> {
    let (scheme, rest) = announced.strip_prefix("tcp://").map_or(("", announced), |rest| ("tcp://", rest));
    match (rest.parse::<SocketAddr>(), worker.host()) {
        (Ok(socket), Some(host)) if socket.ip().to_canonical().is_unspecified() => {
            format!("{scheme}{host}:{}", socket.port()).parse()
        }
        _ => announced.parse(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_wildcard_becomes_the_workers_host() {
        for (announced, worker, expected) in [
            ("0.0.0.0:7400", "http://worker-3:8000", "worker-3:7400"),
            ("tcp://0.0.0.0:7400", "http://worker-3:8000", "tcp://worker-3:7400"),
            ("[::]:7400", "http://192.0.2.3:8000", "192.0.2.3:7400"),
            ("tcp://[::]:7400", "http://[2001:db8::3]:8000", "tcp://[2001:db8::3]:7400"),
            ("[::ffff:0.0.0.0]:7400", "http://worker-3:8000", "worker-3:7400"),
            ("tcp://192.0.2.9:7400", "http://worker-3:8000", "tcp://192.0.2.9:7400"),
            ("shm://worker", "http://worker-3:8000", "shm://worker"),
        ] {
            assert_eq!(dialable(announced, &worker.parse().unwrap()).unwrap().to_string(), expected);
        }
    }
}
