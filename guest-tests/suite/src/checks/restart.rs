//! One kernel makes way for the next. The host then asks that one for [`the_next_kernel_traces`].

use std::fs::File;
use std::path::Path;

use rustix::system::{RebootCommand, reboot};

use crate::outcome::{Doing, Outcome, Stop, needs, require};
use crate::tracer::{Shape, Tracer};
use crate::workload::count;
use crate::{INITRAMFS, KERNEL, system, unit};

/// It traces no privilege level, so that it harms no memory if it survives.
/// It is a task's, since the kernel removes a CPU's events before any restart.
const IDLE: Shape = Shape { user: false, ..Shape::snapshot(4) };

fn start(shape: Shape) -> Outcome<Tracer> {
    let mut tracer = shape.open()?;
    tracer.enable().map(|()| tracer)
}

fn load(flags: i32) -> Outcome {
    unit::pmu()?;
    system::needs_file(KERNEL, "a bzImage")?;
    let [kernel, initramfs] =
        [KERNEL, INITRAMFS].map(|path| File::open(path).doing("open the next kernel"));
    let words = system::read("/proc/cmdline")?;
    let command_line: Vec<_> =
        words.split(' ').filter(|word| !word.starts_with("crashkernel=")).collect();
    let loaded = system::load_next_kernel(&kernel?, &initramfs?, &command_line.join(" "), flags);
    needs(
        !loaded.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOSYS)),
        "CONFIG_KEXEC_FILE",
    )?;
    loaded.doing("load the next kernel")
}

pub fn kexec() -> Outcome {
    load(0)?;
    Shape::USER.trace(|| count(0..100))?.holds(0..100)?;
    reboot(RebootCommand::Kexec).doing("kexec")
}

pub fn kexec_while_tracing() -> Outcome {
    load(0)?;
    let _tracer = start(IDLE)?;
    reboot(RebootCommand::Kexec).doing("kexec")
}

pub fn kdump() -> Outcome {
    const TRIGGER: &str = "/proc/sysrq-trigger";
    system::needs_file(TRIGGER, "CONFIG_MAGIC_SYSRQ")?;
    let reserved = system::read("/sys/kernel/kexec_crash_size");
    needs(reserved.is_ok_and(|size| size != "0"), "CONFIG_KEXEC_FILE and CONFIG_CRASH_DUMP")?;
    load(libc::KEXEC_FILE_ON_CRASH)?;
    let _tracer = start(Shape { kernel: true, ..IDLE })?;
    system::write(TRIGGER, "c")?;
    Err(Stop::Fail("the kernel did not crash".into()))
}

pub fn reboot_while_tracing() -> Outcome {
    let _tracer = start(Shape { kernel: true, ..IDLE })?;
    reboot(RebootCommand::Restart).doing("reboot")
}

pub fn the_next_kernel_traces() -> Outcome {
    require!(
        Path::new(unit::SYSFS).exists(),
        "the trace outlived its kernel, and the next one has no intel_pt PMU"
    );
    Shape::USER.trace(|| count(0..100))?.holds(0..100).map(drop)
}
