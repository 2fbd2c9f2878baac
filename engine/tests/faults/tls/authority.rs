//! Certificates for the tests.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd};
use tidegate::Certificates;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A node's three files.
#[derive(Clone)]
pub struct Pem {
    pub chain: String,
    pub key: String,
    pub authorities: String,
}

/// What the certificate of an authority called `name` usually says.
pub fn authority_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

impl Authority {
    pub fn new(name: &str) -> Self {
        Self::self_signed(authority_params(name), KeyPair::generate().unwrap())
    }

    pub fn self_signed(params: CertificateParams, key: KeyPair) -> Self {
        Self(CertifiedIssuer::self_signed(params, key).unwrap())
    }

    /// An authority below this one.
    pub fn intermediate(&self) -> Self {
        let (params, key) = (authority_params("intermediate"), KeyPair::generate().unwrap());
        Self(CertifiedIssuer::signed_by(params, key, &self.0).unwrap())
    }

    /// The files of a node that shows this very certificate.
    pub fn itself(&self) -> Pem {
        Pem { chain: self.0.pem(), key: self.0.key().serialize_pem(), authorities: self.0.pem() }
    }

    pub fn issue(&self, host: &str) -> Pem {
        self.issue_until(host, 4000)
    }

    pub fn issue_until(&self, host: &str, year: i32) -> Pem {
        self.issue_for(&KeyPair::generate().unwrap(), host, year)
    }

    pub fn issue_for(&self, key: &KeyPair, host: &str, until_year: i32) -> Pem {
        let mut params = CertificateParams::new([host.into()]).unwrap();
        params.not_after = date_time_ymd(until_year, 1, 1);
        let chain = params.signed_by(key, &self.0).unwrap().pem();
        Pem { chain, key: key.serialize_pem(), authorities: self.0.pem() }
    }
}

impl Pem {
    pub fn trusting(self, authorities: &[&Authority]) -> Self {
        Self { authorities: authorities.iter().map(|authority| authority.0.pem()).collect(), ..self }
    }

    pub fn load(&self) -> Certificates {
        Certificates::from_pem(self.chain.as_bytes(), self.key.as_bytes(), self.authorities.as_bytes())
            .unwrap()
    }
}
