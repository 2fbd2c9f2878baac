//! Checking a peer's certificate against the node's list of authorities, as a dialer and as a listener.
//!
//! webpki builds and checks the chain, but it takes only a name and a key from each listed certificate. What
//! else that certificate says is checked here: when it is valid, and what it may sign.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, TrustAnchor, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme,
};
use webpki::{EndEntityCert, VerifiedPath};
use x509_cert::der::Decode;
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage};
use x509_cert::{Certificate, Version};

/// What one listed certificate vouches for, and when.
#[derive(Debug)]
struct Mandate {
    certificate: CertificateDer<'static>,
    not_before: UnixTime,
    not_after: UnixTime,
    is_authority: bool,
    max_intermediates: Option<u8>,
}

impl Mandate {
    fn of(certificate: CertificateDer<'static>) -> x509_cert::der::Result<Self> {
        let parsed = Certificate::from_der(&certificate)?;
        let fields = parsed.tbs_certificate();
        let constraints = fields.get_extension::<BasicConstraints>()?.map(|(_, constraints)| constraints);
        let signs_certificates = fields.get_extension::<KeyUsage>()?.map(|(_, usage)| usage.key_cert_sign());
        // As OpenSSL judges a root. One of version 1 has no extensions with which to say what it is.
        let is_authority = match (&constraints, signs_certificates) {
            (_, Some(false)) => false,
            (Some(constraints), _) => constraints.ca,
            (None, Some(true)) => true,
            (None, None) => fields.version() == Version::V1 && fields.subject() == fields.issuer(),
        };
        Ok(Self {
            not_before: UnixTime::since_unix_epoch(fields.validity().not_before.to_unix_duration()),
            not_after: UnixTime::since_unix_epoch(fields.validity().not_after.to_unix_duration()),
            is_authority,
            max_intermediates: constraints.and_then(|constraints| constraints.path_len_constraint),
            certificate,
        })
    }

    /// Whether it vouches at `time` for `path`, which ends at it.
    fn covers(&self, path: &VerifiedPath<'_>, time: UnixTime) -> Result<(), webpki::Error> {
        // A certificate with which an authority renews its own key does not count.
        let intermediates =
            path.intermediate_certificates().filter(|link| link.subject() != link.issuer()).count();
        if !self.is_authority && path.end_entity().der() != self.certificate {
            Err(webpki::Error::EndEntityUsedAsCa)
        } else if time < self.not_before {
            Err(webpki::Error::CertNotValidYet { time, not_before: self.not_before })
        } else if time > self.not_after {
            Err(webpki::Error::CertExpired { time, not_after: self.not_after })
        } else if self.max_intermediates.is_some_and(|most| intermediates > most.into()) {
            Err(webpki::Error::PathLenConstraintViolated)
        } else {
            Ok(())
        }
    }
}

/// The three lists have an item for each listed certificate, in the same order.
#[derive(Debug)]
pub(super) struct Authorities {
    anchors: Vec<TrustAnchor<'static>>,
    mandates: Vec<Mandate>,
    subjects: Vec<DistinguishedName>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Authorities {
    pub(super) fn new(
        listed: Vec<CertificateDer<'static>>,
        algorithms: WebPkiSupportedAlgorithms,
    ) -> Result<Self, String> {
        let mut all = Self { anchors: Vec::new(), mandates: Vec::new(), subjects: Vec::new(), algorithms };
        for (number, certificate) in (1..).zip(listed) {
            let malformed = |error: &dyn std::fmt::Display| {
                format!("certificate {number} is malformed ({error}); take it off the list")
            };
            let anchor = webpki::anchor_from_trusted_cert(&certificate).map_err(|error| malformed(&error))?;
            all.subjects.push(DistinguishedName::in_sequence(&anchor.subject));
            all.anchors.push(anchor.to_owned());
            all.mandates.push(Mandate::of(certificate).map_err(|error| malformed(&error))?);
        }
        Ok(all)
    }

    fn verify(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        usage: webpki::KeyUsage,
        now: UnixTime,
    ) -> Result<(), Error> {
        // After a refusal webpki tries the other anchors, so a renewed authority may stand beside its old self.
        let check_anchor = |path: &VerifiedPath<'_>| {
            let index = self.anchors.element_offset(path.anchor()).ok_or(webpki::Error::UnknownIssuer)?;
            self.mandates[index].covers(path, now)
        };
        let shown = EndEntityCert::try_from(shown).map_err(refusal)?;
        let (algorithms, anchors) = (self.algorithms.all, &self.anchors);
        let path =
            shown.verify_for_usage(algorithms, anchors, intermediates, now, usage, None, Some(&check_anchor));
        path.map(drop).map_err(refusal)
    }
}

/// rustls chooses the alert for the peer by this error.
fn refusal(error: webpki::Error) -> Error {
    use webpki::Error::*;
    Error::InvalidCertificate(match error {
        CertExpired { time, not_after } => CertificateError::ExpiredContext { time, not_after },
        CertNotValidYet { time, not_before } => CertificateError::NotValidYetContext { time, not_before },
        UnknownIssuer | EndEntityUsedAsCa => CertificateError::UnknownIssuer,
        InvalidSignatureForPublicKey => CertificateError::BadSignature,
        RequiredEkuNotFoundContext(_) => CertificateError::InvalidPurpose,
        other => CertificateError::Other(OtherError(Arc::new(other))),
    })
}

/// The methods that both verifier traits have, to check that the peer holds its certificate's key.
macro_rules! verify_handshake_signatures {
    () => {
        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            shown: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, shown, signature, &self.algorithms)
        }

        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }
    };
}

impl ServerCertVerifier for Authorities {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        dialed: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(shown, intermediates, webpki::KeyUsage::server_auth(), now)?;
        rustls::client::verify_server_name(&shown.try_into()?, dialed)
            .map(|()| ServerCertVerified::assertion())
    }

    verify_handshake_signatures!();
}

impl ClientCertVerifier for Authorities {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(shown, intermediates, webpki::KeyUsage::client_auth(), now)
            .map(|()| ClientCertVerified::assertion())
    }

    verify_handshake_signatures!();
}
