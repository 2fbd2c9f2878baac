//! The limit of TLS: the bare socket's work through a rustls stream, with the same cryptography as Tidegate.

use std::io::{BufReader, IoSlice, Read, Result as IoResult, Write};
use std::net::TcpStream;
use std::sync::Arc;

use anyhow::Result;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use serde_json::Value;

use crate::Options;
use crate::work::Record;

const NAME: &str = "localhost";

/// A socket whose reads are buffered.
struct ReadAhead(BufReader<TcpStream>);

impl Read for ReadAhead {
    fn read(&mut self, bytes: &mut [u8]) -> IoResult<usize> {
        self.0.read(bytes)
    }
}

impl Write for ReadAhead {
    fn write(&mut self, bytes: &[u8]) -> IoResult<usize> {
        self.0.get_mut().write(bytes)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> IoResult<usize> {
        self.0.get_mut().write_vectored(slices)
    }

    fn flush(&mut self) -> IoResult<()> {
        Ok(())
    }
}

pub fn run<R: Record>(options: &Options) -> Result<Value> {
    let identity = rcgen::generate_simple_self_signed([NAME.into()])?;
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone())?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let client = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let server = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], identity.signing_key.into())?;
    let buffered = |socket| ReadAhead(BufReader::with_capacity(options.read_ahead_bytes, socket));
    let near = |socket| Ok(StreamOwned::new(ServerConnection::new(server.into())?, buffered(socket)));
    let far = |socket| {
        let mut session = ClientConnection::new(client.into(), NAME.try_into()?)?;
        // A whole batch then goes in one write.
        session.set_buffer_limit(None);
        Ok(StreamOwned::new(session, buffered(socket)))
    };
    super::socket::run::<R, _, _>(options, near, far)
}
