//! What partitions and gates are opened on: a running transport, and the node's own settings.

use std::path::PathBuf;
use std::sync::Arc;

use tidegate_transport::{Error, ErrorExt, NodeRuntime, Result, limits};

use crate::metrics::probe::NodeProbe;
use crate::spill::Spill;

/// The node's settings for records.
pub(crate) struct RecordRules {
    pub(crate) max_bytes: usize,
    pub(crate) spill_threshold_bytes: usize,
    pub(crate) spill_dir: PathBuf,
    pub(crate) spill: Spill,
}

pub(crate) struct NodeInner {
    pub(crate) runtime: NodeRuntime,
    pub(crate) rules: Arc<RecordRules>,
    pub(crate) probe: Arc<NodeProbe>,
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    if (1..=limits::NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "a name must have from 1 to {} bytes, not {}",
        limits::NAME_BYTES,
        name.len()
    )))
}
