//! The directories in which API requests may create traces.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::config::ServiceConfig;
use crate::error::Error;

#[derive(Clone, Default)]
pub struct TraceDirs {
    pub directories: Vec<PathBuf>,
    /// Without `--trace-dir`, a client may make the files elsewhere itself.
    pub lets_clients_write: bool,
}

impl TraceDirs {
    /// Each `--trace-dir`, or else the working directory.
    pub fn new(config: &ServiceConfig) -> Result<Self, Error> {
        let real = |path: &PathBuf| {
            path.read_dir()
                .and_then(|_| path.canonicalize())
                .map_err(Error::file("keep traces in", path))
        };
        let mut directories: Vec<_> =
            config.trace_dirs.iter().map(real).collect::<Result<_, _>>()?;
        let lets_clients_write = directories.is_empty() && config.api_socket.is_some();
        if lets_clients_write {
            // A service starts in `/`, and allowing that would allow every path.
            directories.extend(std::env::current_dir().ok().filter(|it| it.parent().is_some()));
        }
        Ok(Self { directories, lets_clients_write })
    }

    /// Fails for a path outside the directories. Landlock would too, but some hosts lack it, and
    /// its error suggests no fix.
    pub fn check(&self, recording: &Path) -> Result<(), Error> {
        let failed = Error::file("create", recording);
        let parent = recording.parent().filter(|_| recording.file_name().is_some());
        let parent = match parent.unwrap_or(recording).canonicalize() {
            Ok(parent) => parent,
            Err(error) => return Err(failed(error)),
        };
        let paths = [parent].into_iter().chain(recording.canonicalize());
        if paths.into_iter().all(|place| self.directories.iter().any(|it| place.starts_with(it))) {
            return Ok(());
        }
        Err(failed(io::Error::new(
            ErrorKind::PermissionDenied,
            if self.lets_clients_write {
                "Permission denied outside ptvmm's working directory; use `ptvmm ctl`, or run with --trace-dir"
            } else {
                "Permission denied outside --trace-dir"
            },
        )))
    }
}
