//! The node and its certificates.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tidegate::Driver;

use crate::error::OrRaise;
use crate::settings::{Seconds, Settings, apply};
use crate::wait::Waiting;

#[pyclass(frozen, subclass, module = "tidegate._native")]
pub(crate) struct Certificates(tidegate::Certificates);

#[pymethods]
impl Certificates {
    #[new]
    fn new(py: Python<'_>, chain: &[u8], key: &[u8], authorities: &[u8]) -> PyResult<Self> {
        tidegate::Certificates::from_pem(chain, key, authorities).map(Self).or_raise(py)
    }

    fn _rotate(&self, py: Python<'_>, chain: &[u8], key: &[u8], authorities: &[u8]) -> PyResult<()> {
        self.0.rotate(chain, key, authorities).or_raise(py)
    }
}

#[pyclass(frozen, subclass, module = "tidegate._native")]
pub(crate) struct Node(pub(crate) tidegate::Node);

#[pymethods]
impl Node {
    #[new]
    fn new(py: Python<'_>, settings: Settings<'_>) -> PyResult<Self> {
        let mut builder = tidegate::Node::builder();
        apply!(settings, builder;
            name: String,
            serve_dialed_peers: bool,
            memory_budget_bytes: usize,
            max_window_bytes: usize,
            encrypt: bool,
            insecure: bool,
            observable: bool,
            driver: [("auto", Driver::Auto), ("uring", Driver::Uring), ("poll", Driver::Poll)],
            caller_driven: bool,
            io_threads: usize,
            connections: usize,
            zero_copy_send: bool,
            congestion_control: String,
            huge_pages: bool,
            liveness_timeout: Duration,
            handshake_timeout: Duration,
            max_record_bytes: usize,
            spill_threshold_bytes: usize,
            spill_dir: PathBuf,
        );
        for address in settings.get::<Vec<String>>("listen")?.unwrap_or_default() {
            builder = builder.listen(address.as_str());
        }
        for user in settings.get::<Vec<u32>>("allow_users")?.unwrap_or_default() {
            builder = builder.allow_user(user);
        }
        if let Some(cpus) = settings.get::<Vec<usize>>("pin_io_threads")? {
            builder = builder.pin_io_threads(cpus);
        }
        if let Some(secret) = settings.get::<PyBackedBytes>("secret")? {
            builder = builder.secret(&secret[..]);
        }
        if let Some(certificates) = settings.get::<Py<Certificates>>("certificates")? {
            builder = builder.certificates(certificates.get().0.clone());
        }
        py.detach(|| builder.start()).map(Self).or_raise(py)
    }

    /// Where it listens, in the order given, with the real port in place of port 0.
    #[getter]
    fn addresses(&self) -> Vec<String> {
        self.0.addresses().iter().map(ToString::to_string).collect()
    }

    /// Fails whatever is still open, and closes every connection. Views stay valid.
    ///
    /// Any thread may call it. It blocks while its last messages leave: a second at most.
    fn shutdown(&self, py: Python<'_>) {
        py.detach(|| self.0.shutdown());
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
        let served = py.detach(|| self.0.serve(folder)).or_raise(py)?;
        Ok(served.iter().map(|stored| stored.name().to_owned()).collect())
    }

    fn _metrics(&self) -> String {
        to_json(&self.0.metrics())
    }
}

/// Metrics, in the form that `_metrics.py` reads.
pub(crate) fn to_json(metrics: &impl serde::Serialize) -> String {
    serde_json::to_string(metrics).expect("metrics are plain data")
}
