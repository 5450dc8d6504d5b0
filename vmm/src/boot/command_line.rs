//! What every kernel is told. `--cmdline` follows it, and so can overrule it.

const PARAMETERS: &[&str] = &[
    "console=ttyS0 earlyprintk=ttyS0 8250.nr_uarts=1",
    // Reset at once after a panic, and in a way that tells it from a reboot.
    "panic=-1 reboot=panic_warm",
];

const SHORT_CUTS: &[&str] = &[
    // The guest's defences against speculation act on predictors and buffers that a translator
    // does not give it. They would only slow it, and fill its traces with thunks.
    "mitigations=off",
    // The self-tests of the ciphers take a tenth of the boot.
    "cryptomgr.notests",
    // Another defence. It clears each page of a trace twice more on its way to a share.
    "init_on_alloc=0",
];

/// The kernel command line of a guest without a disk. Unless somebody wants its `whole_log`, the kernel
/// prints only warnings and worse, which is enough to explain a crash.
pub fn kernel_command_line(whole_log: bool) -> String {
    join(SHORT_CUTS, whole_log)
}

/// That of a guest with one. It may have users of its own, and keeps its defences.
pub fn disk_command_line(whole_log: bool, is_read_only: bool) -> String {
    join(&["root=/dev/vda", if is_read_only { "ro" } else { "rw" }], whole_log)
}

fn join(own: &[&str], whole_log: bool) -> String {
    let level: &[_] = if whole_log { &[] } else { &["loglevel=5"] };
    [PARAMETERS, own, level].concat().join(" ")
}
