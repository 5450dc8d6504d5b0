//! What this host offers, and why not more.

mod kvm;
pub mod programs;
mod pt;

pub use self::kvm::open_kvm;
pub use self::pt::HostPt;

/// Why something of the host's cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}; {cure}")]
pub struct Lack {
    pub reason: String,
    pub cure: &'static str,
}

impl From<perf_host::Error> for Lack {
    fn from(error: perf_host::Error) -> Self {
        Self { reason: error.reason, cure: error.cure }
    }
}
