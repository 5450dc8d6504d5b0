//! A software x86-64 CPU that logs every branch.

mod bus;
#[allow(dead_code)]
mod code_pages;
#[allow(dead_code)]
mod ram;

pub use bus::{Accepts, Bus, Signal};
pub use ram::{CodeWatch, GuestRam, Ram};
use x86::VcpuState;

/// Why the software CPU cannot start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The host refused memory.
    #[error("cannot map {bytes} bytes for {purpose}")]
    Map {
        /// What the memory was for.
        purpose: &'static str,
        /// How much was asked for.
        bytes: usize,
        /// The host's answer.
        source: std::io::Error,
    },
}

/// Why [`Cpu::run`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The vCPU is halted until a signal that it accepts. Wait for one, then run it again.
    Halted(Accepts),
    /// The bus answered [`Signal::Stop`].
    Stopped,
    /// A triple fault shut the processor down.
    Shutdown,
}

/// One vCPU.
pub struct Cpu {
    state: VcpuState,
}

impl Cpu {
    /// A vCPU that starts in `state`.
    pub fn new(_ram: &Ram, state: VcpuState) -> Result<Self, Error> {
        Ok(Self { state })
    }

    /// The registers.
    pub fn state(&self) -> &VcpuState {
        &self.state
    }

    /// Runs the guest on this thread.
    pub fn run(&mut self, _bus: &mut dyn Bus) -> Exit {
        unimplemented!("the translator")
    }
}
