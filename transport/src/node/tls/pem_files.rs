//! Takes certificates and keys out of PEM, or says what to do about a file that will not serve.

use pem::{Pem, PemError};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_cert::der::Decode;
use x509_cert::ext::pkix::BasicConstraints;
use x509_cert::{Certificate, Version};

const BEGINNING: &[u8] = b"-----BEGIN ";

/// The parser's own messages may quote a line of the key, so none is passed on.
fn sections(bytes: &[u8]) -> Result<Vec<Pem>, String> {
    // The parser stops without an error at a section that has no end.
    let begun = bytes.windows(BEGINNING.len()).filter(|&part| part == BEGINNING).count();
    match pem::parse_many(bytes) {
        Ok(sections) if sections.len() == begun => Ok(sections),
        Err(PemError::InvalidHeader(_)) => Err("a PEM section has an empty line in it; remove that".into()),
        _ => Err("a PEM section is damaged or cut short; copy the whole file again".into()),
    }
}

fn lacks(wanted: &str, sections: &[Pem]) -> String {
    match sections.first() {
        Some(found) => format!("it holds no {wanted}, but a {:.40?}; give the right file", found.tag()),
        None => format!("it holds no {wanted} in PEM form; convert DER, PKCS #12 or UTF-16 to PEM in UTF-8"),
    }
}

/// Every certificate in `bytes`, of which there is at least one.
pub(super) fn certificates(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let (found, others): (Vec<_>, Vec<_>) =
        sections(bytes)?.into_iter().partition(|it| it.tag() == "CERTIFICATE");
    if others.iter().any(|section| section.tag() == "TRUSTED CERTIFICATE") {
        Err("a certificate has OpenSSL's trust settings; take them off with `openssl x509 -in FILE`".into())
    } else if found.is_empty() {
        Err(lacks("certificate", &others))
    } else {
        Ok(found.into_iter().map(|section| section.into_contents().into()).collect())
    }
}

/// Like [`certificates`], but refuses a first one that every peer would refuse.
pub(super) fn chain(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let chain = certificates(bytes)?;
    // rustls has the last word on one that this stricter parser cannot read.
    let Ok(own) = Certificate::from_der(&chain[0]) else { return Ok(chain) };
    let own = own.tbs_certificate();
    if own.version() != Version::V3 {
        Err("it is not of X.509 version 3; have it made again with a subjectAltName extension".into())
    } else if matches!(own.get_extension::<BasicConstraints>(), Ok(Some((_, constraints))) if constraints.ca)
    {
        Err("it is an authority's (CA:TRUE), which cannot also be a node's; put this node's own certificate \
             first, or make it again with `-addext basicConstraints=CA:FALSE`"
            .into())
    } else {
        Ok(chain)
    }
}

/// The first private key in `bytes` that has no passphrase.
pub(super) fn key(bytes: &[u8]) -> Result<PrivateKeyDer<'static>, String> {
    let is_encrypted =
        |it: &Pem| it.tag() == "ENCRYPTED PRIVATE KEY" || it.headers().get("DEK-Info").is_some();
    let (encrypted, clear): (Vec<_>, Vec<_>) = sections(bytes)?.into_iter().partition(is_encrypted);
    let key = clear.iter().find_map(|section| match section.tag() {
        "PRIVATE KEY" => Some(PrivateKeyDer::Pkcs8(section.contents().to_vec().into())),
        "RSA PRIVATE KEY" => Some(PrivateKeyDer::Pkcs1(section.contents().to_vec().into())),
        "EC PRIVATE KEY" => Some(PrivateKeyDer::Sec1(section.contents().to_vec().into())),
        _ => None,
    });
    key.ok_or_else(|| match encrypted.is_empty() {
        true => lacks("private key", &clear),
        false => "it is encrypted; take its passphrase off with `openssl pkey -in FILE -out NEW`".into(),
    })
}
