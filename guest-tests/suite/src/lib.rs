//! The tests that `ptvmm test` runs on a kernel.
//!
//! They drive `perf_event_open` as perf does, trace a workload whose path is known, and decode what
//! the kernel delivers. The host reads the [`TESTS`], and asks for one at a time on the serial port.

mod checks;
mod countdown;
mod decode;
mod harness;
mod intel_pt;
mod known_bugs;
mod pages;
mod perf_data;
mod records;
mod registry;
mod result;
mod setup;
mod system;
mod tracer;
mod workload;

use std::process::ExitCode;

pub use harness::{AFTER_RESTART, MISSING_OPTION_PREFIX, Message};
pub use known_bugs::KnownBug;
pub use registry::{SCRIPT_PREFIX, TESTS, Test};
pub use setup::{ExtraFiles, Setup};

/// Tests that never enable tracing, so that their guest stays on KVM.
pub const UNTRACED_TESTS: &[&str] = &["events::sysfs", "flow::single_step"];

/// Where the host puts the kernel's bzImage, for [`ExtraFiles::Kernel`].
pub const KERNEL: &str = "/boot/kernel";
/// Where it puts an initramfs with the suite alone, likewise.
pub const INITRAMFS: &str = "/boot/initramfs";
/// Where it puts perf, for [`ExtraFiles::Perf`].
pub const PERF: &str = "/bin/perf";
/// Where it puts perf's libraries.
pub const LIBRARIES: &str = "/lib";
/// On the kernel's command line, this gives the number of a serial port to talk on instead of the console.
pub const SERIAL_PORT: &str = "ptvmm_suite_port";
/// Likewise, the seed of the tests' choices.
pub const SEED: &str = "ptvmm_suite_seed";
/// Likewise, 1 if races are to be tried at every step.
pub const FULL_SWEEPS: &str = "ptvmm_suite_full_sweeps";
/// The suite itself.
const PROGRAM: &str = "/init";

/// Acts as the guest's init, or as one of the processes that the tests start.
pub fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        _ if rustix::process::getpid().is_init() => harness::serve(),
        // Some tests crash their kernel, and must not be run on a host by mistake.
        ["check", name] if std::env::current_exe().is_ok_and(|path| path == *PROGRAM) => {
            harness::check(name)
        }
        ["count", from, to] => {
            let byte = system::untouched_byte();
            workload::count(from.parse().unwrap_or(0)..to.parse().unwrap_or(0));
            // A page fault, for the tests that sample those.
            byte.map(workload::touch).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
        }
        ["echo"] => std::io::copy(&mut std::io::stdin(), &mut std::io::stdout())
            .map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS),
        _ => {
            eprintln!("ptvmm-suite runs only as the first process of a guest");
            ExitCode::FAILURE
        }
    }
}
