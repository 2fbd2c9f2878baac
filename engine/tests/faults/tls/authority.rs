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

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn issue(&self, host: &str) -> Pem {
        self.issue_until(host, 4000)
    }

    pub fn issue_until(&self, host: &str, year: i32) -> Pem {
        let (mut params, key) =
            (CertificateParams::new([host.into()]).unwrap(), KeyPair::generate().unwrap());
        params.not_after = date_time_ymd(year, 1, 1);
        let chain = params.signed_by(&key, &self.0).unwrap().pem();
        Pem { chain, key: key.serialize_pem(), authorities: self.0.pem() }
    }
}

impl Pem {
    pub fn trusting(self, authority: &Authority) -> Self {
        Self { authorities: authority.0.pem(), ..self }
    }

    pub fn load(&self) -> Certificates {
        Certificates::from_pem(self.chain.as_bytes(), self.key.as_bytes(), self.authorities.as_bytes())
            .unwrap()
    }
}
