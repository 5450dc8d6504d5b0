//! The parts that the crates' errors have in common.

use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};

/// The host has refused to do something with a file.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {path:?}")]
pub struct FileError {
    /// The operation.
    pub action: &'static str,
    /// The file.
    pub path: PathBuf,
    /// The cause.
    pub source: io::Error,
}

impl FileError {
    /// For `map_err`.
    pub fn of<E: From<Self>>(
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(io::Error) -> E + use<E> {
        let path = path.into();
        move |source| Self { action, path, source }.into()
    }
}

/// An error's message, followed by those of its causes.
pub fn with_causes(error: &dyn Error) -> String {
    let chain = std::iter::successors(Some(error), |&it| it.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
