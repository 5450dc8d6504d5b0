//! Why a recording could not be made.

use std::io;
use std::path::{Path, PathBuf};

/// Why a recording could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file operation failed.
    #[error("cannot {action} {path:?}")]
    File {
        /// The operation.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// A recording would replace something else.
    #[error("{0:?} is in the way, and is not a recording; remove it or choose another name")]
    InTheWay(PathBuf),
    /// A recording would replace one that is not finished.
    #[error("{0:?} is still being written, by this run or another; choose another name")]
    InUse(PathBuf),
    /// The recording was deleted or moved while it was being written.
    #[error(
        "the recording {0:?} was deleted or moved while it was written; record to a place that is left alone"
    )]
    Gone(PathBuf),
    /// A complete recording could not replace the earlier one.
    #[error("the new recording stays at {0:?}")]
    NotInPlace(PathBuf, #[source] Box<Error>),
    /// The client that creates the files reported an error, or is gone.
    #[error(transparent)]
    Client(io::Error),
    /// The guest booted another kernel, and a recording can hold the code of only one.
    #[error("the recording ends where the guest booted again; start another for its new kernel")]
    Rebooted,
    /// The input does not start with a stream's header.
    #[error("the stream is not one from `ptvmm ctl record start -`")]
    NoStream,
    /// The stream ended before its last message.
    #[error("the stream broke off; the recording {0:?} has what came before")]
    StreamBrokeOff(PathBuf),
    /// A sampler names a function that the kernel lacks.
    #[error(transparent)]
    Symbol(#[from] introspect::SymbolError),
}

impl Error {
    /// For `map_err`.
    pub(crate) fn file(
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(io::Error) -> Self + use<> {
        let path = path.into();
        move |source| Self::File { action, path, source }
    }

    /// The message, followed by those of its sources.
    pub(crate) fn message_chain(&self) -> String {
        let chain = std::iter::successors(Some(self as &dyn std::error::Error), |it| it.source());
        chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
    }
}
