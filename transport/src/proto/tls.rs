//! Frames inside a TLS session, and what a session's failures mean to the user.

use std::io::{self, IoSlice, Read, Write};

use rustls::{AlertDescription, CertificateError};

use super::Stream;
use super::handshake::AGREE_ON_TLS;
use crate::{Error, ErrorExt, ErrorKind, Result};

/// A TLS session whose handshake is over.
pub(crate) struct TlsStream {
    session: rustls::Connection,
    peer: String,
}

impl TlsStream {
    pub(crate) fn new(mut session: rustls::Connection, peer: String) -> Self {
        // The connection's batch bounds what waits here.
        session.set_buffer_limit(None);
        Self { session, peer }
    }

    fn lost(&self, error: &io::Error) -> Error {
        explain_io(error, &self.peer).unwrap_or_else(|| Error::peer_lost(&self.peer, error))
    }
}

impl Stream for TlsStream {
    fn wrap(&mut self, frames: &[IoSlice<'_>]) -> Result<usize> {
        self.session.writer().write_vectored(frames).map_err(|error| self.lost(&error))
    }

    fn close(&mut self) {
        self.session.send_close_notify();
    }

    fn has_unsent(&self) -> bool {
        self.session.wants_write()
    }

    fn write_to(&mut self, socket: &mut dyn Write) -> io::Result<usize> {
        self.session.write_tls(socket)
    }

    fn unwrap(&mut self, received: &mut &[u8], frames: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < frames.len() {
            match self.session.reader().read(&mut frames[filled..]) {
                Ok(0) if filled == 0 => {
                    return Err(Error::peer_lost(&self.peer, "it closed the TLS session"));
                }
                Ok(0) => break,
                Ok(len) => filled += len,
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(self.lost(&error)),
                Err(_) if received.is_empty() => break,
                Err(_) => {
                    self.session.read_tls(received).map_err(|error| self.lost(&error))?;
                    self.session.process_new_packets().map_err(|error| broken(&error, &self.peer))?;
                }
            }
        }
        Ok(filled)
    }
}

/// The failure of a session that was up. The peer is known by then, so the path is the likely cause.
fn broken(error: &rustls::Error, peer: &str) -> Error {
    let message = format!("the TLS data to or from {peer} was changed on its way: {error}");
    Error::new(ErrorKind::Protocol, message)
}

/// What went wrong in a handshake with `peer`, if `error` comes from TLS and not from the socket.
pub(crate) fn explain_io(error: &io::Error, peer: &str) -> Option<Error> {
    use {AlertDescription as Alert, CertificateError as Fault, rustls::Error as Tls};
    let error = error.get_ref()?.downcast_ref::<Tls>()?;
    let why = match error {
        Tls::InvalidMessage(rustls::InvalidMessage::InvalidContentType) => {
            format!(
                "it does not use TLS, and this node does; {AGREE_ON_TLS}; if it runs an older version, upgrade it"
            )
        }
        Tls::NoApplicationProtocol | Tls::AlertReceived(Alert::NoApplicationProtocol) => {
            "one side uses certificates and the other does not; give both nodes certificates".into()
        }
        Tls::NoCertificatesPresented => "it showed no certificate".into(),
        Tls::InvalidCertificate(Fault::Expired | Fault::ExpiredContext { .. }) => {
            format!("its certificate has expired, or that of its authority has ({error})")
        }
        Tls::InvalidCertificate(Fault::NotValidYet | Fault::NotValidYetContext { .. }) => {
            format!("its certificate is not valid yet, or that of its authority is not ({error})")
        }
        Tls::InvalidCertificate(Fault::InvalidPurpose) => "its certificate is not for both server and client use".into(),
        Tls::InvalidCertificate(Fault::NotValidForName | Fault::NotValidForNameContext { .. }) => {
            format!("its certificate has the wrong name ({error})")
        }
        Tls::InvalidCertificate(Fault::UnknownIssuer | Fault::BadSignature) => {
            "its certificate is not signed by an authority that this node trusts; a listed certificate that may not \
             sign others vouches for itself alone".into()
        }
        Tls::AlertReceived(Alert::CertificateExpired) => {
            "it says that this node's certificate has expired or is not valid yet, or that of its authority".into()
        }
        Tls::AlertReceived(Alert::UnknownCA | Alert::DecryptError) => {
            "this node's certificate is not signed by an authority that it trusts".into()
        }
        Tls::AlertReceived(Alert::UnsupportedCertificate) => {
            "it says that this node's certificate is not for both server and client use".into()
        }
        Tls::DecryptError | Tls::AlertReceived(Alert::BadRecordMac) => return Some(broken(error, peer)),
        _ => error.to_string(),
    };
    Some(Error::new(ErrorKind::Denied, format!("no TLS session with {peer}: {why}")))
}
