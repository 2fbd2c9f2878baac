//! The node and its certificates.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tidegate_binding::{NodeQueues, settings, to_json};

use crate::error::{OrRaise, guarded};
use crate::settings::{Seconds, Settings};
use crate::wait::Waiting;

#[pyclass(frozen, subclass, module = "tidegate._native")]
pub(crate) struct Certificates(tidegate::Certificates);

/// A chain, its key and the authorities.
#[derive(FromPyObject)]
enum Pem {
    Contents(PyBackedBytes, PyBackedBytes, PyBackedBytes),
    Files(PathBuf, PathBuf, PathBuf),
}

#[pymethods]
impl Certificates {
    #[new]
    fn new(py: Python<'_>, pem: Pem) -> PyResult<Self> {
        guarded(py, || {
            let read = match pem {
                Pem::Contents(chain, key, authorities) => {
                    tidegate::Certificates::from_pem(&chain, &key, &authorities)
                }
                Pem::Files(chain, key, authorities) => {
                    tidegate::Certificates::from_files(chain, key, authorities)
                }
            };
            read.map(Self).or_raise(py)
        })
    }

    fn _rotate(&self, py: Python<'_>, chain: &[u8], key: &[u8], authorities: &[u8]) -> PyResult<()> {
        self.0.rotate(chain, key, authorities).or_raise(py)
    }
}

#[pyclass(frozen, subclass, module = "tidegate._native")]
pub(crate) struct Node(pub(crate) tidegate::Node, pub(crate) NodeQueues);

#[pymethods]
impl Node {
    #[new]
    fn new(py: Python<'_>, settings: Settings, certificates: Option<&Certificates>) -> PyResult<Self> {
        let mut builder = settings::node(&settings.get()).or_raise(py)?;
        if let Some(certificates) = certificates {
            builder = builder.certificates(certificates.0.clone());
        }
        guarded(py, || {
            py.detach(|| builder.start()).map(|node| Self(node, NodeQueues::default())).or_raise(py)
        })
    }

    /// Where it listens, in the order given, with the real port in place of port 0.
    #[getter]
    fn addresses(&self) -> Vec<String> {
        self.0.addresses().iter().map(ToString::to_string).collect()
    }

    /// Fails whatever is still open, and closes every connection. Views stay valid.
    ///
    /// Any thread may call it. It blocks while its last messages leave: a second at most. With a `timeout` it
    /// first waits that long for its partitions to be consumed, and then raises if one was cut off.
    #[pyo3(signature = (timeout=None))]
    fn shutdown(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        let node = self.0.clone();
        let outcome = match timeout {
            Some(Seconds(time)) => Waiting::new(None).on_thread(py, "", move || node.shutdown_timeout(time)),
            None => guarded(py, || {
                py.detach(|| node.shutdown());
                Ok(())
            }),
        };
        self.1.close();
        outcome
    }

    /// Dials the node at `address`, which can then read this one's partitions without a listener here.
    ///
    /// It needs `serve_dialed_peers`, and returns the address that the peer must use in its gates.
    #[pyo3(signature = (address, timeout=None))]
    fn connect(&self, py: Python<'_>, address: String, timeout: Option<Seconds>) -> PyResult<String> {
        let node = self.0.clone();
        Waiting::new(timeout)
            .on_thread(py, "the node did not answer", move || Ok(node.connect(address.as_str())?.to_string()))
    }

    fn _serve(&self, py: Python<'_>, folder: PathBuf) -> PyResult<Vec<String>> {
        let served = guarded(py, || py.detach(|| self.0.serve(folder)).or_raise(py))?;
        Ok(served.iter().map(|stored| stored.name().to_owned()).collect())
    }

    fn _metrics(&self) -> String {
        to_json(&self.0.metrics())
    }
}
