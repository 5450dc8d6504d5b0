//! Reboot, kexec and kdump. The host then asks the next kernel for [`the_next_kernel_traces`].

use std::fs::File;
use std::path::Path;

use rustix::system::{RebootCommand, reboot};

use crate::result::{Context, TestError, TestResult, needs, require};
use crate::tracer::{EventSpec, Tracer};
use crate::workload::count;
use crate::{INITRAMFS, KERNEL, intel_pt, system};

/// It traces no privilege level, so that it harms no memory if it survives.
/// It is a task's, since the kernel removes a CPU's events before any restart.
const IDLE: EventSpec = EventSpec { user: false, ..EventSpec::snapshot(4) };

fn start(spec: EventSpec) -> TestResult<Tracer> {
    let mut tracer = spec.open()?;
    tracer.enable().map(|()| tracer)
}

fn load(flags: i32) -> TestResult {
    intel_pt::pmu()?;
    system::needs_file(KERNEL, "a bzImage")?;
    let [kernel, initramfs] =
        [KERNEL, INITRAMFS].map(|path| File::open(path).context("open the next kernel"));
    let words = system::read("/proc/cmdline")?;
    let command_line: Vec<_> =
        words.split(' ').filter(|word| !word.starts_with("crashkernel=")).collect();
    let loaded = system::load_next_kernel(&kernel?, &initramfs?, &command_line.join(" "), flags);
    needs(
        !loaded.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOSYS)),
        "CONFIG_KEXEC_FILE",
    )?;
    loaded.context("load the next kernel")
}

pub fn kexec() -> TestResult {
    load(0)?;
    EventSpec::USER.trace(|| count(0..100))?.expect_numbers(0..100)?;
    reboot(RebootCommand::Kexec).context("kexec")
}

pub fn kexec_while_tracing() -> TestResult {
    load(0)?;
    let _tracer = start(IDLE)?;
    reboot(RebootCommand::Kexec).context("kexec")
}

pub fn kdump() -> TestResult {
    const TRIGGER: &str = "/proc/sysrq-trigger";
    system::needs_file(TRIGGER, "CONFIG_MAGIC_SYSRQ")?;
    let reserved = system::read("/sys/kernel/kexec_crash_size");
    needs(reserved.is_ok_and(|size| size != "0"), "CONFIG_KEXEC_FILE and CONFIG_CRASH_DUMP")?;
    load(libc::KEXEC_FILE_ON_CRASH)?;
    let _tracer = start(EventSpec { kernel: true, ..IDLE })?;
    system::write(TRIGGER, "c")?;
    Err(TestError::Fail("the kernel did not crash".into()))
}

pub fn reboot_while_tracing() -> TestResult {
    let _tracer = start(EventSpec { kernel: true, ..IDLE })?;
    reboot(RebootCommand::Restart).context("reboot")
}

pub fn the_next_kernel_traces() -> TestResult {
    require!(
        Path::new(intel_pt::SYSFS).exists(),
        "the trace outlived its kernel, and the next one has no intel_pt PMU"
    );
    EventSpec::USER.trace(|| count(0..100))?.expect_numbers(0..100).map(drop)
}
