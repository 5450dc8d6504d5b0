//! Records and samples a guest from the host, with no help from the guest.
//!
//! An [`Observatory`] holds what a machine's vCPUs share, and gives each an [`Observer`], which is a
//! sink of [flow](flow). [`report`] reads what they wrote, and any other trace.

#![forbid(unsafe_code)]

mod branches;
mod catalogue;
mod code;
mod destination;
mod flight;
pub mod guest;
mod history;
mod landmarks;
mod note;
mod observatory;
mod observer;
mod output;
mod perf_data;
mod plan;
mod probes;
mod prospector;
mod recorder;
pub mod report;
mod ring;
mod tasks;
mod wire;

use std::io;
use std::path::{Path, PathBuf};

pub use destination::{
    ClientDestination, Destination, Ending, LocalDestination, receive_with_descriptor,
    send_with_descriptor, serve_destination,
};
pub use observatory::{Confine, Machine, Observatory, Phase, SamplerStats};
pub use observer::{Observer, Wishes};
pub use plan::{FlightPlan, Format, OnFull, Plan, RecordPlan, SamplePlan, Settings, Timing};
pub use wire::receive;

/// Why a recording could not be made or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host refused something.
    #[error("cannot {action} {path:?}")]
    File {
        /// What was tried.
        action: &'static str,
        /// With which file.
        path: PathBuf,
        /// The host's answer.
        source: io::Error,
    },
    /// A recording would replace something else.
    #[error("{0:?} is in the way, and is not a recording; remove it or choose another name")]
    InTheWay(PathBuf),
    /// A recording would replace one that is not finished.
    #[error("{0:?} is still being written, by this run or another; choose another name")]
    InUse(PathBuf),
    /// Something else has deleted or moved it.
    #[error(
        "the recording {0:?} was deleted or moved while it was written; record to a place that is left alone"
    )]
    Gone(PathBuf),
    /// A complete recording could not replace the earlier one.
    #[error("the new recording stays at {0:?}")]
    NotInPlace(PathBuf, #[source] Box<Error>),
    /// The client that makes the files has said so.
    #[error(transparent)]
    Client(io::Error),
    /// A recording has the code of one kernel.
    #[error("the recording ends where the guest booted again; start another for its new kernel")]
    Rebooted,
    /// The file cannot be reported on.
    #[error("{path:?} {problem}")]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// A stream could not be received.
    #[error("the stream is not one from `ptvmm ctl record start -`")]
    NoStream,
    /// It ended early.
    #[error("the stream broke off; the recording {0:?} has what came before")]
    StreamBrokeOff(PathBuf),
    /// A function was named, and no symbols were found at all.
    #[error(
        "the guest's kernel has no symbols that can be read, and so no {0:?}; it needs CONFIG_KALLSYMS, or a newer ptvmm"
    )]
    NoSymbols(String),
    /// A function was named that the guest's kernel lacks.
    #[error("the guest's kernel has no function {0:?}; see its /proc/kallsyms")]
    NoSymbol(String),
}

impl Error {
    fn no_symbol(name: &str, has_others: bool) -> Self {
        if has_others { Self::NoSymbol(name.into()) } else { Self::NoSymbols(name.into()) }
    }

    /// For `map_err`.
    fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self + use<> {
        let path = path.into();
        move |source| Self::File { action, path, source }
    }

    fn with_causes(&self) -> String {
        let chain = std::iter::successors(Some(self as &dyn std::error::Error), |it| it.source());
        chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
    }
}

/// The little-endian number of `N` bytes at `offset`, if they are there.
fn number<const N: usize>(bytes: &[u8], offset: usize) -> Option<u64> {
    let field: &[u8; N] = bytes.get(offset..)?.first_chunk()?;
    Some(field.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// `bytes` up to their first NUL.
fn c_string(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// A name that the guest chose, as one word that cannot steer a terminal or a parser.
fn plain_name(bytes: &[u8]) -> String {
    let plain = |c: char| if c.is_control() || c.is_whitespace() || c == ';' { '_' } else { c };
    String::from_utf8_lossy(c_string(bytes)).chars().map(plain).collect()
}
