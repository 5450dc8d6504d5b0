//! What every kernel is told. `--cmdline` follows it, and so can overrule it.

use x86::cpuid::Clock;

const PARAMETERS: &[&str] = &[
    "console=ttyS0 earlyprintk=ttyS0 8250.nr_uarts=1",
    // Reset at once after a panic, and in a way that tells it from a reboot.
    "panic=-1 reboot=panic_warm",
];

/// The self-tests of the ciphers take a tenth of the boot.
const NO_SELF_TESTS: &str = "cryptomgr.notests";

const FOR_A_COMMAND: &[&str] = &[
    // The guest's defences against speculation act on predictors and buffers that a translator
    // does not give it. They would only slow it, and fill its traces with thunks.
    "mitigations=off",
    NO_SELF_TESTS,
    // Another defence. It clears each page of a trace twice more on its way to a share.
    "init_on_alloc=0",
];

/// What a guest runs. Any but a command may have users of its own, and keeps its defences.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Guest {
    Command,
    Initramfs,
    Disk { is_read_only: bool },
}

impl Guest {
    /// Unless somebody wants its `whole_log`, the kernel prints only warnings and worse, which is
    /// enough to explain a crash.
    pub fn command_line(self, whole_log: bool) -> String {
        let own = match self {
            Self::Command => FOR_A_COMMAND,
            Self::Initramfs => &[NO_SELF_TESTS],
            Self::Disk { is_read_only: true } => &["root=/dev/vda ro"],
            Self::Disk { is_read_only: false } => &["root=/dev/vda rw"],
        };
        let level: &[_] = if whole_log { &[] } else { &["loglevel=5"] };
        [PARAMETERS, own, level].concat().join(" ")
    }
}

/// What comes first for a guest that is told that its processor is AMD's, with this `amd_clock`, or
/// that is not told so although it runs on one.
pub fn vendor_parameters(amd_clock: Option<Clock>, runs_on_amd: bool) -> String {
    match amd_clock {
        // Linux reads the rate from CPUID only on Intel's, and has no timer here to measure it by.
        Some(clock) => format!("tsc_early_khz={} ", clock.tsc_hz() / 1000),
        // AMD's SYSRET can leave a 32-bit program with no stack segment, which Linux prevents only
        // if it knows the vendor. Without the vDSO, system calls return by IRET.
        None if runs_on_amd => "vdso32=0 ".into(),
        None => String::new(),
    }
}

/// The kernel command line of a guest that runs a command.
pub fn kernel_command_line(whole_log: bool) -> String {
    Guest::Command.command_line(whole_log)
}
