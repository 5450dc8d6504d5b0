//! Records and samples a guest from the host, with no help from the guest.
//!
//! A [`TraceSession`] is one recording, flight recorder or set of samplers. Each vCPU passes its
//! [`flow`] to a [`VcpuTracer`] of that session.

#![forbid(unsafe_code)]

mod branches;
mod code;
mod code_capture;
mod destination;
mod flight_recorder;
pub mod format;
mod history;
mod note;
mod options;
mod output;
mod perf_data;
mod probes;
mod recorder;
mod return_probes;
mod ring;
mod sampler;
mod session;
mod sideband;
mod tasks;
mod vcpu_tracer;
mod vm_info;
mod wire;

use std::io;
use std::path::{Path, PathBuf};

pub use destination::{
    ClientDestination, Destination, Ending, LocalDestination, receive_with_descriptor,
    send_with_descriptor, serve_destination,
};
pub use flight_recorder::CRASH_FUNCTIONS;
pub use options::{
    FlightRecorderOptions, Format, OnFull, RecordOptions, SampleOptions, Settings, Timing,
};
pub use sampler::SamplerStats;
pub use session::{Phase, SessionState, TraceSession};
pub use vcpu_tracer::{VcpuRequests, VcpuTracer};
pub use vm_info::{Confine, Notify, VmInfo};
pub use wire::receive;

/// Why a recording could not be made.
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
    /// A stream could not be received.
    #[error("the stream is not one from `ptvmm ctl record start -`")]
    NoStream,
    /// It ended early.
    #[error("the stream broke off; the recording {0:?} has what came before")]
    StreamBrokeOff(PathBuf),
    /// A sampler names a function that the kernel lacks.
    #[error(transparent)]
    Symbol(#[from] introspect::SymbolError),
}

impl Error {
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
