//! The typed configuration of a run, and the syntax of its values. The command line gives a whole
//! [`VmConfig`]; the API gives its [`TraceRequest`]s, through the same parsers.

mod cpu;
pub mod devices;
pub mod inject;
pub mod pairs;
pub mod trace;
pub mod values;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use images::KernelChoice;

pub use self::cpu::{CpuModel, PROFILES, describe_profiles};
pub use self::devices::DeviceConfig;
use crate::devices::oops_detector::Severity;
use crate::inject::InjectConfig;
use crate::trace::TraceRequest;

/// As many as CPUID can describe in one package.
pub const MAX_CPUS: u8 = 64;

pub struct VmConfig {
    pub machine: MachineConfig,
    pub boot: BootConfig,
    pub command: CommandConfig,
    pub devices: DeviceConfig,
    pub console: ConsoleConfig,
    pub service: ServiceConfig,
    pub traces: Vec<TraceRequest>,
    pub inject: InjectConfig,
    pub timeout: Option<Duration>,
    /// Where the run's figures go.
    pub stats: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub struct MachineConfig {
    pub cpus: u8,
    pub model: CpuModel,
    /// In bytes.
    pub memory: u64,
    pub accel: AccelConfig,
    /// A reset starts the guest again, and does not end the run.
    pub restarts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccelConfig {
    Soft {
        /// The guest's time follows its instructions.
        counts_instructions: bool,
    },
    /// With the software CPU for whatever KVM cannot do.
    Kvm {
        /// Otherwise the software CPU runs all of a guest whose host has no KVM.
        is_required: bool,
        trace_source: TraceSource,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TraceSource {
    /// The host's PT where that traces guests, else the software CPU
    Auto,
    /// The host's PT, and the software CPU only for what that cannot give
    Host,
    /// The software CPU
    Emulated,
}

pub struct BootConfig {
    pub kernel: KernelChoice,
    pub initramfs: Option<PathBuf>,
    /// What the user adds to the kernel's command line.
    pub cmdline: Option<String>,
}

/// For a guest that sees the host's files.
pub struct CommandConfig {
    /// Empty for a shell.
    pub words: Vec<OsString>,
    pub perf: Option<PathBuf>,
    pub overlays: Vec<PathBuf>,
}

pub struct ConsoleConfig {
    pub file: Option<PathBuf>,
    /// The kernel's messages go to stderr.
    pub verbose: bool,
    pub fail_on: Option<Severity>,
}

pub struct ServiceConfig {
    pub api_socket: Option<PathBuf>,
    pub trace_dirs: Vec<PathBuf>,
    pub metrics_listen: Option<SocketAddr>,
    pub shutdown_timeout: Duration,
    pub sandbox: bool,
}

impl VmConfig {
    /// Whether it is meant to run for long, under a supervisor.
    pub fn is_service(&self) -> bool {
        !self.devices.disks.is_empty() || self.service.api_socket.is_some()
    }
}
