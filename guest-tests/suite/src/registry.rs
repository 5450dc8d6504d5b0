//! Every test, and the machine that it needs.

use crate::checks::{aux, events, faults, filters, flow, perf, restart, samples, tasks, time};
use crate::result::TestResult;

/// One behaviour of the kernel.
#[derive(Debug)]
pub struct Test {
    /// Its group, two colons and a word.
    pub name: &'static str,
    /// What it shows.
    pub about: &'static str,
    /// Tests with equal ones can share a boot.
    pub setup: Setup,
    pub(crate) run: fn() -> TestResult,
}

/// What a test needs of its guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setup {
    /// Options of `ptvmm run`.
    pub options: &'static [&'static str],
    /// Words for the kernel's command line.
    pub command_line: &'static str,
    /// What the initramfs holds besides the suite.
    pub extra_files: ExtraFiles,
    /// The test starts another kernel, which gives the verdict.
    pub restarts: bool,
    /// The test makes the kernel oops or warn, with a line that has these words.
    pub expected_oops: Option<&'static str>,
}

/// Files for the initramfs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExtraFiles {
    /// Those of these modules that the kernel has.
    Modules(&'static [&'static str]),
    /// The kernel itself, and an initramfs for it.
    Kernel,
    /// perf and its libraries.
    Perf,
}

const BARE: Setup = Setup {
    options: &[],
    command_line: "",
    extra_files: ExtraFiles::Modules(&[]),
    restarts: false,
    expected_oops: None,
};
const ONE_CPU: Setup = Setup { extra_files: ExtraFiles::Modules(&["overlay"]), ..BARE };
const TWO_CPUS: Setup = Setup { options: &["--cpus=2"], ..BARE };
const LATE_PMI: Setup = inject(&["--inject=pmi-delay,bytes=1G"]);
const PMI_RACES: Setup = inject(&["--inject=nmi,pmi,sweep=pt_event_stop"]);
const REBOOT: Setup = Setup { options: &["--on-reboot=restart"], restarts: true, ..BARE };
const KEXEC: Setup = Setup { extra_files: ExtraFiles::Kernel, restarts: true, ..BARE };
const KDUMP: Setup = Setup {
    command_line: "crashkernel=256M",
    expected_oops: Some("sysrq triggered crash"),
    ..KEXEC
};
const WITH_PERF: Setup = Setup { extra_files: ExtraFiles::Perf, ..BARE };

const fn inject(options: &'static [&'static str]) -> Setup {
    Setup { options, ..BARE }
}

const fn test(
    name: &'static str,
    run: fn() -> TestResult,
    setup: Setup,
    about: &'static str,
) -> Test {
    Test { name, about, setup, run }
}

/// The suite.
#[rustfmt::skip]
pub static TESTS: &[Test] = &[
    test("events::sysfs", events::sysfs, ONE_CPU,
        "sysfs gives the capabilities that CPUID does"),
    test("events::configs", events::configs, ONE_CPU,
        "each setting is taken if the processor offers it, and refused if not"),
    test("events::exclusive", events::exclusive, ONE_CPU,
        "a second PT event on a task or a CPU is refused"),
    test("events::mappings", events::mappings, ONE_CPU,
        "an inherited event can be mapped only for one CPU"),
    test("events::start_record", events::start_record, ONE_CPU,
        "ITRACE_START names the traced thread"),
    test("events::teardown", events::teardown, ONE_CPU,
        "tracing ends when the ring is unmapped or the event closed"),
    test("events::unprivileged", events::unprivileged, ONE_CPU,
        "a user without privilege traces their own code and no more"),
    test("flow::single_step", flow::single_step, ONE_CPU,
        "single-stepping, by which traces are judged, gives one path each time"),
    test("flow::exact", flow::exact, ONE_CPU,
        "the trace has the instructions that single-stepping shows"),
    test("flow::kernel", flow::kernel, ONE_CPU,
        "the kernel is traced if asked for, and user code likewise"),
    test("flow::compat", flow::compat, ONE_CPU,
        "32-bit code is traced as such"),
    test("flow::signals", flow::signals, ONE_CPU,
        "signal handlers are entered and left"),
    test("flow::packets", flow::packets, ONE_CPU,
        "the settings decide which packets there are"),
    test("flow::ptwrite", flow::ptwrite, ONE_CPU,
        "PTWRITE payloads arrive"),
    test("flow::text_pokes", flow::text_pokes, ONE_CPU,
        "kernel text that is patched while tracing is reported"),
    test("aux::watermark", aux::watermark, ONE_CPU,
        "a reader is woken at each watermark, and loses nothing"),
    test("aux::sizes", aux::sizes, ONE_CPU,
        "a stream wraps round rings of every size"),
    test("aux::many_tables", aux::many_tables, ONE_CPU,
        "a stream passes through several ToPA tables"),
    test("aux::on_and_off", aux::on_and_off, ONE_CPU,
        "exactly what runs while the event is enabled is traced"),
    test("aux::snapshot", aux::snapshot, ONE_CPU,
        "a snapshot before the wrap holds all the trace"),
    test("aux::wrapped_snapshot", aux::wrapped_snapshot, ONE_CPU,
        "a snapshot after the wrap holds the newest trace"),
    test("aux::full_buffer", aux::full_buffer, ONE_CPU,
        "a full buffer is delivered whole and marked, and tracing recovers"),
    test("aux::slow_reader", aux::slow_reader, ONE_CPU,
        "what a slow reader loses is reported at its offset"),
    test("aux::pause_and_resume", aux::pause_and_resume, ONE_CPU,
        "other events pause and resume the trace"),
    test("samples::software", samples::software, ONE_CPU,
        "a software event's sample has the trace up to its instruction, across wraps"),
    test("samples::cycles", samples::cycles, ONE_CPU,
        "a cycles sample has the trace up to its instruction"),
    test("samples::tracepoint", samples::tracepoint, ONE_CPU,
        "a tracepoint's sample has the trace up to its system call"),
    test("samples::group", samples::group, ONE_CPU,
        "several sampled events share one PT event"),
    test("samples::kernel", samples::kernel, ONE_CPU,
        "with the kernel traced, a sample's trace goes on into the driver"),
    test("samples::inherited", samples::inherited, ONE_CPU,
        "children's samples arrive with their own pid and trace"),
    test("samples::refusals", samples::refusals, ONE_CPU,
        "trace can be sampled only in a group that PT leads"),
    test("time::sleep", time::sleep_decodes, ONE_CPU,
        "time never goes back, and a sleep decodes within 1%"),
    test("time::switch_records", time::switch_records, ONE_CPU,
        "switch records fall where the trace shows the switch"),
    test("time::sched_switch", time::sched_switch, ONE_CPU,
        "sched_switch samples fall where the trace shows the switch"),
    test("filters::executable", filters::executable, ONE_CPU,
        "a filter selects a function in an executable"),
    test("filters::library", filters::library, ONE_CPU,
        "a filter selects code in a file that is mapped later"),
    test("filters::overlay", filters::overlay, ONE_CPU,
        "a filter selects code in a file in overlayfs"),
    test("filters::kernel", filters::kernel, ONE_CPU,
        "a filter selects a function in the kernel"),
    test("filters::exec", filters::exec, ONE_CPU,
        "a filter follows fork and exec"),
    test("filters::every_range", filters::every_range, ONE_CPU,
        "every range works, and one more is refused"),
    test("filters::switches", filters::switches, ONE_CPU,
        "tasks that share a CPU keep their own filters"),
    test("filters::stop", filters::stop, ONE_CPU,
        "a stop filter ends a stream until it is started again"),
    test("filters::stop_in_snapshot", filters::stop_in_snapshot, ONE_CPU,
        "a stop filter ends a snapshot, in a single range or a table"),
    test("tasks::switches", tasks::switches, ONE_CPU,
        "tasks that share a CPU keep their own rings and settings"),
    test("tasks::not_inherited", tasks::not_inherited, ONE_CPU,
        "a child is not traced unless the event is inherited"),
    test("tasks::inherited", tasks::inherited, ONE_CPU,
        "forked, executed and threaded children are traced under their own pid"),
    test("tasks::migration", tasks::migration, TWO_CPUS,
        "a trace follows its task between CPUs"),
    test("tasks::whole_cpus", tasks::whole_cpus, TWO_CPUS,
        "two CPUs are traced at once"),
    test("tasks::hotplug", tasks::hotplug, TWO_CPUS,
        "tracing survives a CPU that goes offline"),
    test("faults::late_pmi_full_buffer", aux::full_buffer, LATE_PMI,
        "a full buffer is delivered whole when the PMI comes only at the STOP"),
    test("faults::late_pmi_mid_ring", faults::full_from_the_middle, LATE_PMI,
        "a buffer that fills from its middle is delivered whole, however late the PMI"),
    test("faults::late_pmi", faults::loss_is_reported, inject(&["--inject=pmi-delay"]),
        "what late PMIs lose is reported"),
    test("faults::dropped_pmi", faults::loss_is_reported, inject(&["--inject=pmi-drop,chance=0.3"]),
        "what lost PMIs lose is reported"),
    test("faults::spurious_pmi", faults::spurious_pmis, inject(&["--inject=pmi-spurious,every=3K"]),
        "a PMI without cause loses nothing"),
    test("faults::pmi_race", faults::pmi_races, PMI_RACES,
        "a PMI at any instruction of the driver's stop loses nothing"),
    test("faults::overflow", faults::overflows, inject(&["--inject=overflow,every=8K"]),
        "an overflow reaches the reader, and the stream goes on"),
    test("faults::topa_error", faults::topa_errors, inject(&["--inject=topa-error,every=24K"]),
        "tracing recovers from a ToPA error"),
    test("faults::enabled_at_boot", faults::enabled_at_boot, inject(&["--inject=enabled-at-boot"]),
        "a unit that is tracing at boot is not mistreated"),
    test("restart::reboot", restart::reboot_while_tracing, REBOOT,
        "a reboot while tracing leaves a working unit"),
    test("restart::kexec", restart::kexec, KEXEC,
        "a kernel that kexec starts can trace"),
    test("restart::kexec_while_tracing", restart::kexec_while_tracing, KEXEC,
        "kexec stops a trace that is under way"),
    test("restart::kdump", restart::kdump, KDUMP,
        "a crash stops a trace that is under way"),
    test("perf::record", perf::record, WITH_PERF,
        "perf records the workload, and decodes it"),
    test("perf::pipe", perf::pipe, WITH_PERF,
        "perf records through a pipe, and decodes that"),
    test("perf::snapshot", perf::snapshot, WITH_PERF,
        "perf's snapshot holds the newest trace"),
    test("perf::filter", perf::filter, WITH_PERF,
        "perf records and decodes with a filter"),
    test("perf::samples", perf::stacks_from_samples, WITH_PERF,
        "perf builds branch stacks and call chains from samples"),
];
