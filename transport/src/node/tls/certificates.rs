//! A node's certificates, which can change while it runs.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use super::TlsConfigs;
use crate::{Error, ErrorExt, Result, limits, lock};

/// A node's certificate chain and private key, and the authorities whose certificates it accepts.
///
/// Clones share the value, so keep one to [`rotate`](Certificates::rotate) a running node's.
#[derive(Clone)]
pub struct Certificates(Arc<Mutex<InForce>>);

struct InForce {
    configs: TlsConfigs,
    files: Option<WatchedFiles>,
}

/// The files of the chain, the key and the authorities.
struct WatchedFiles {
    paths: [PathBuf; 3],
    /// What they held at the last look, whether or not that could be used.
    seen: Contents,
}

/// The bytes of the three files, or why one cannot be read.
type Contents = Result<[Vec<u8>; 3], String>;

impl Certificates {
    /// Reads PEM: this node's certificate followed by any intermediate ones, its unencrypted private
    /// key, and one or more authorities. The certificate must be valid for servers and for clients.
    ///
    /// An authority counts only while it is valid. A self-signed certificate in that list that is not an
    /// authority's, such as one with `CA:FALSE`, vouches for itself alone.
    ///
    /// A key or a certificate that no peer would accept is refused here.
    pub fn from_pem(chain: &[u8], key: &[u8], authorities: &[u8]) -> Result<Self> {
        let configs = TlsConfigs::with_certificates(chain, key, authorities)?;
        Ok(Self(Arc::new(InForce { configs, files: None }.into())))
    }

    /// Like [`from_pem`](Self::from_pem), from regular files of up to 4 MiB. They are read again for each new
    /// connection, so renewed ones take effect by themselves. While they are missing, half written or do not fit
    /// each other, the last good ones stay in force, and a warning is logged once.
    pub fn from_files(
        chain: impl AsRef<Path>,
        key: impl AsRef<Path>,
        authorities: impl AsRef<Path>,
    ) -> Result<Self> {
        // The program may change its working directory later. An empty path fails when it is opened.
        let paths = [chain.as_ref(), key.as_ref(), authorities.as_ref()]
            .map(|given| path::absolute(given).unwrap_or_default());
        let files = WatchedFiles { seen: read_all(&paths), paths };
        Ok(Self(Arc::new(InForce { configs: files.load()?, files: Some(files) }.into())))
    }

    /// Replaces all three for the connections that open from now on, and stops following any files. Those
    /// that are open go on. After an error nothing has changed.
    pub fn rotate(&self, chain: &[u8], key: &[u8], authorities: &[u8]) -> Result<()> {
        let configs = TlsConfigs::with_certificates(chain, key, authorities)?;
        *lock(&self.0) = InForce { configs, files: None };
        Ok(())
    }

    /// The settings for a new connection.
    pub(super) fn current(&self) -> TlsConfigs {
        let mut in_force = lock(&self.0);
        let error = match in_force.files.as_mut().and_then(WatchedFiles::load_if_changed) {
            Some(Ok(renewed)) => {
                in_force.configs = renewed;
                None
            }
            outcome => outcome.and_then(Result::err),
        };
        let configs = in_force.configs.clone();
        drop(in_force);
        if let Some(error) = error {
            log!(WARN, "the earlier certificates stay in force: {error}");
        }
        configs
    }
}

impl fmt::Debug for Certificates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificates").finish_non_exhaustive()
    }
}

impl WatchedFiles {
    fn load(&self) -> Result<TlsConfigs> {
        let [chain, key, authorities] = self.seen.as_ref().map_err(|why| Error::invalid(why.clone()))?;
        TlsConfigs::with_certificates(chain, key, authorities)
    }

    fn load_if_changed(&mut self) -> Option<Result<TlsConfigs>> {
        let before = mem::replace(&mut self.seen, read_all(&self.paths));
        (before != self.seen).then(|| self.load())
    }
}

fn read_all(paths: &[PathBuf; 3]) -> Contents {
    let [chain, key, authorities] =
        paths.each_ref().map(|path| read(path).map_err(|error| format!("cannot read {path:?}: {error}")));
    Ok([chain?, key?, authorities?])
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Without the flag, opening a named pipe would wait for its writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() > limits::PEM_BYTES {
        return Err(io::Error::other("it is not a regular file of up to 4 MiB"));
    }
    limits::read_up_to(file, limits::PEM_BYTES)
}
