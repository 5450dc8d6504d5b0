//! Why a report could not be made.

use std::io;
use std::path::{Path, PathBuf};

use util::error::FileError;

/// Why a trace could not be read, or a report not written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file operation failed.
    #[error(transparent)]
    File(#[from] FileError),
    /// The file cannot be reported on.
    #[error("{path:?} {problem}")]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// Two traces agree as far as they go, but one lacks a part.
    #[error(
        "the runs agree where both were traced, but {path:?} is incomplete: {problem}; see ptvmm report"
    )]
    Incomplete {
        /// That trace.
        path: PathBuf,
        /// What it lacks.
        problem: String,
    },
}

impl Error {
    /// For `map_err`.
    pub(crate) fn file(
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(io::Error) -> Self + use<> {
        FileError::of(action, path)
    }
}
