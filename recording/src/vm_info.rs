//! What a trace session needs of the VM that it traces.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flow::ledger::Ledger;
use introspect::{KernelCache, Ram};
use pt::encoder::{Clock, EncoderThreads};

/// Sandboxes a writer thread. It is called on that thread, with the directory that it needs.
pub type Confine = Arc<dyn Fn(Option<&Path>) -> io::Result<()> + Send + Sync>;

/// Asks for [`poll`](crate::TraceSession::poll) to be called soon. vCPUs call it, so it must not block.
pub type Notify = Arc<dyn Fn() + Send + Sync>;

/// Fills a buffer from an offset of a disk, as the guest would read it.
pub type ReadDisk = Arc<dyn Fn(&mut [u8], u64) -> io::Result<()> + Send + Sync>;

/// The VM, as its trace sessions see it.
#[derive(Clone)]
pub struct VmInfo {
    /// Its memory.
    pub ram: Arc<dyn Ram>,
    /// The number of its vCPUs.
    pub cpus: u8,
    /// The clocks of its trace.
    pub clock: Clock,
    /// The rate of its TSC.
    pub tsc_hz: u64,
    /// Its TSC counts instructions, and so may fall behind the host's clock.
    pub has_instruction_clock: bool,
    /// The host directories that are shared with it, each as a file system of its own.
    pub shares: Vec<PathBuf>,
    /// Its disks.
    pub disks: Vec<ReadDisk>,
    /// Records lost trace.
    pub ledger: Ledger,
    /// The kernel that earlier sessions have found in it.
    pub kernel: KernelCache,
    /// Present if the host has cores to spare.
    pub encoder_threads: Option<EncoderThreads>,
    /// Sandboxes the writer threads.
    pub confine: Confine,
    /// Wakes the thread that polls the sessions.
    pub notify: Notify,
    /// Tells the user what a recording will lack.
    pub warn: fn(&str),
}
