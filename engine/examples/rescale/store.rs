//! Keeps checkpoints in files: for each stage, the application's snapshot and the input's state.
//! They outlive a process. To outlive the host they would need a sync too.

use std::fs;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tidegate::{InputBuilder, InputEvent, InputState};

use crate::worker::{self, Result};

/// A checkpoint. Id 0 is the job's start, which has no files.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredCheckpoint {
    pub folder: PathBuf,
    pub id: u64,
}

impl StoredCheckpoint {
    fn path(&self, stage: &str, index: usize) -> PathBuf {
        self.folder.join(format!("{}-{stage}-{index}", self.id))
    }

    pub fn load<T: DeserializeOwned>(&self, stage: &str, index: usize) -> Result<(T, InputState)> {
        let read = |extension| fs::read(self.path(stage, index).with_extension(extension));
        Ok((serde_json::from_slice(&read("json")?)?, InputState::from_bytes(&read("state")?)?))
    }

    pub fn save(
        &self,
        stage: &str,
        index: usize,
        snapshot: &impl Serialize,
        state: &InputState,
    ) -> Result<()> {
        let path = self.path(stage, index);
        fs::write(path.with_extension("json"), serde_json::to_vec(snapshot)?)?;
        Ok(fs::write(path.with_extension("state"), state.to_bytes())?)
    }
}

/// What a stage tells the coordinator of each checkpoint.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub completed: bool,
    /// The stage had reached the end of its input's data.
    pub is_final: bool,
}

/// One stage's checkpoints.
pub struct Store {
    checkpoint: StoredCheckpoint,
    stage: String,
    index: usize,
    snapshot: serde_json::Value,
}

impl Store {
    /// For a stage that starts from `checkpoint`.
    pub fn new(checkpoint: StoredCheckpoint, stage: &str, index: usize) -> Self {
        Self { checkpoint, stage: stage.into(), index, snapshot: Default::default() }
    }

    /// The application's state to start from, and the input that goes with it.
    pub fn restore<T: Default + DeserializeOwned>(&self, input: InputBuilder) -> Result<(T, InputBuilder)> {
        if self.checkpoint.id == 0 {
            return Ok((T::default(), input));
        }
        let (snapshot, state) = self.checkpoint.load(&self.stage, self.index)?;
        Ok((snapshot, input.restore(state)))
    }

    /// Takes a snapshot of `live` when the input asks for one, and stores it when it is valid.
    pub fn on_event(&mut self, event: &InputEvent, live: &impl Serialize) -> Result<()> {
        let receipt = match event {
            InputEvent::Snapshot(_) => {
                self.snapshot = serde_json::to_value(live)?;
                return Ok(());
            }
            InputEvent::Completed(done) => {
                self.checkpoint.id = done.id();
                self.checkpoint.save(&self.stage, self.index, &self.snapshot, done.state())?;
                Receipt { completed: true, is_final: done.state().has_data_ended() }
            }
            InputEvent::Aborted { .. } => Receipt { completed: false, is_final: false },
            _ => return Ok(()),
        };
        worker::report(serde_json::to_string(&receipt)?);
        Ok(())
    }
}
