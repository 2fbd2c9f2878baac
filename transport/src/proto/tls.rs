//! Frames inside a TLS session, and what a session's failures mean to the user.

use std::io::{self, IoSlice, Read, Write};
use std::time::{Duration, UNIX_EPOCH};

use rustls::pki_types::UnixTime;
use rustls::{AlertDescription, CertificateError};

use super::Stream;
use super::handshake::AGREE_ON_TLS;
use crate::{Error, ErrorExt, ErrorKind, Result};

/// The most that waits in a session for the socket. rustls allocates each record, and frees those of a write together.
/// From 128 KiB on, glibc may return that memory to the kernel each time, and the next write then faults it in again.
const WRAPPED_BYTES: usize = 96 << 10;

/// A TLS session whose handshake is over.
pub(crate) struct TlsStream {
    session: rustls::Connection,
    peer: String,
}

impl TlsStream {
    pub(crate) fn new(mut session: rustls::Connection, peer: String) -> Self {
        session.set_buffer_limit(Some(WRAPPED_BYTES));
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
        Tls::NoCertificatesPresented => "it showed no certificate; give it one".into(),
        Tls::InvalidCertificate(fault) => format!("its certificate {}", explain_certificate(fault)),
        Tls::AlertReceived(Alert::CertificateExpired) => {
            "it says that this node's certificate has expired or is not valid yet, or that of its authority; renew \
             it, or set the clocks".into()
        }
        Tls::AlertReceived(Alert::UnknownCA | Alert::DecryptError) => {
            "this node's certificate is not signed by an authority that it trusts; list that authority there, and \
             any intermediate ones in this node's chain".into()
        }
        Tls::AlertReceived(Alert::UnsupportedCertificate) => {
            format!("it says that this node's certificate {}", explain_certificate(&Fault::InvalidPurpose))
        }
        Tls::AlertReceived(Alert::BadCertificate | Alert::CertificateUnknown | Alert::DecodeError) => {
            "it has refused this node's certificate; its log says why".into()
        }
        Tls::DecryptError | Tls::AlertReceived(Alert::BadRecordMac) => return Some(broken(error, peer)),
        _ => error.to_string(),
    };
    Some(Error::new(ErrorKind::Denied, format!("no TLS session with {peer}: {why}")))
}

/// What is wrong with a certificate and what to do, as the rest of a sentence about it.
pub(crate) fn explain_certificate(fault: &CertificateError) -> String {
    use {CertificateError as Fault, webpki::Error as Detail};
    let date = |time: &UnixTime| humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(time.as_secs()));
    let detail = if let Fault::Other(other) = fault { other.0.downcast_ref::<Detail>() } else { None };
    let words = match (fault, detail) {
        (Fault::ExpiredContext { not_after, .. }, _) => {
            return format!("has expired, or that of its authority has, at {}; renew it", date(not_after));
        }
        (Fault::NotValidYetContext { not_before, .. }, _) => {
            let start = date(not_before);
            return format!(
                "is not valid yet, or that of its authority is not, until {start}; check the clocks"
            );
        }
        (Fault::NotValidForName | Fault::NotValidForNameContext { .. }, _) => {
            return format!(
                "has the wrong name ({fault}); add the name to its subjectAltName, or set tls_name (--tls-name) \
                 to one that it has"
            );
        }
        (Fault::InvalidPurpose | Fault::InvalidPurposeContext { .. }, _) => {
            "is not for both server and client use; make it with extendedKeyUsage=serverAuth,clientAuth"
        }
        (Fault::UnknownIssuer | Fault::BadSignature, _) => {
            "is not signed by an authority that this node trusts; list that authority here, and any intermediate \
             ones in its chain; a listed certificate that may not sign others vouches for itself alone"
        }
        (_, Some(Detail::CaUsedAsEndEntity)) => {
            "is an authority's (CA:TRUE); make it with basicConstraints=CA:FALSE"
        }
        (_, Some(Detail::UnsupportedCertVersion)) => {
            "is not of X.509 version 3; make it with a subjectAltName"
        }
        (_, Some(Detail::PathLenConstraintViolated | Detail::MaximumPathDepthExceeded)) => {
            "has more intermediate authorities than are allowed; have it signed nearer to the root"
        }
        (_, Some(Detail::NameConstraintViolation)) => {
            "has a name that its authority may not sign for; leave that out"
        }
        (_, Some(Detail::UnsupportedCriticalExtension)) => {
            "has an unknown critical extension; make it without that"
        }
        (Fault::UnsupportedSignatureAlgorithmContext { .. }, _)
        | (Fault::UnsupportedSignatureAlgorithmForPublicKeyContext { .. }, _)
        | (_, Some(Detail::UnsupportedSignatureAlgorithmContext(_)))
        | (_, Some(Detail::UnsupportedSignatureAlgorithmForPublicKeyContext(_))) => {
            "is signed in a way that is too weak or unknown; have it signed with SHA-256 or better"
        }
        _ => {
            return format!(
                "is malformed ({fault}); see what `openssl x509 -text` says of it, and make it again"
            );
        }
    };
    words.into()
}
