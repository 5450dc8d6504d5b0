//! The kernel command line. `--cmdline` is appended, and so can override it.

use x86::cpuid::Clock;

const PARAMETERS: &[&str] = &[
    "console=ttyS0 earlyprintk=ttyS0 8250.nr_uarts=1",
    // Reset at once after a panic, with a warm reset, which tells a panic from a reboot.
    "panic=-1 reboot=panic_warm",
];

/// The self-tests of the ciphers take a tenth of the boot.
const NO_SELF_TESTS: &str = "cryptomgr.notests";

const COMMAND_PARAMETERS: &[&str] = &[
    // Speculation mitigations act on predictors and buffers that the software CPU does not expose.
    // They would only slow the guest and fill its traces with thunks.
    "mitigations=off",
    NO_SELF_TESTS,
    // This hardening would clear each page of a trace twice more on its way to a share.
    "init_on_alloc=0",
];

/// What a guest runs. Only a command gives up mitigations, since the others may have untrusted
/// users.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GuestKind {
    Command,
    Initramfs,
    Disk { is_read_only: bool },
}

impl GuestKind {
    /// Without `full_log` the kernel prints only warnings and worse, which is enough to explain a
    /// crash.
    pub fn command_line(self, full_log: bool) -> String {
        let own = match self {
            Self::Command => COMMAND_PARAMETERS,
            Self::Initramfs => &[NO_SELF_TESTS],
            Self::Disk { is_read_only: true } => &["root=/dev/vda ro"],
            Self::Disk { is_read_only: false } => &["root=/dev/vda rw"],
        };
        let level: &[_] = if full_log { &[] } else { &["loglevel=5"] };
        [PARAMETERS, own, level].concat().join(" ")
    }
}

/// Parameters that work around AMD's quirks. `amd_clock` is present if CPUID tells the guest that
/// its processor is AMD's, and `runs_on_amd` is set if KVM runs it on one.
pub fn vendor_parameters(amd_clock: Option<Clock>, runs_on_amd: bool) -> String {
    match amd_clock {
        // Linux reads the TSC's rate from CPUID only on Intel, and has no PIT or HPET here to
        // calibrate it.
        Some(clock) => format!("tsc_early_khz={} ", clock.tsc_hz() / 1000),
        // AMD's SYSRET can leave a 32-bit program with no stack segment, which Linux prevents only
        // if it knows the vendor. Without the vDSO, system calls return by IRET.
        None if runs_on_amd => "vdso32=0 ".into(),
        None => String::new(),
    }
}

/// The kernel command line of a guest that runs a command.
pub fn kernel_command_line(full_log: bool) -> String {
    GuestKind::Command.command_line(full_log)
}
