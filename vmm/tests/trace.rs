//! Debian's kernels and perf record and decode real programs.

mod common;
mod tracing;

use common::Vm;
use tracing::Recording;

/// Instructions between two of the samples that show where a decoded trace went.
const SAMPLE_PERIOD: usize = 1000;

/// Text that keeps gzip busy for some tens of millions of instructions.
const MAKE_INPUT: &str = "seq 20000 >input";

/// One `perf record` and what became of it.
struct Run {
    recording: Recording,
    /// The file that held the code of each sample.
    samples: Vec<String>,
    errors: Vec<String>,
}

impl Run {
    fn instructions_in(&self, file: &str) -> usize {
        self.samples.iter().filter(|sample| sample.contains(file)).count() * SAMPLE_PERIOD
    }

    #[track_caller]
    fn assert_whole(&self) {
        assert_eq!(self.recording.truncations, 0);
        assert!(self.errors.is_empty(), "{}", self.errors.join("\n"));
    }
}

/// Boots once, gives each of `arguments` to `perf record`, and decodes. The kernel must not complain.
fn record<const N: usize>(kernel: &str, arguments: [&str; N]) -> [Run; N] {
    let vm = Vm::new().kernel(kernel).time_limit(300);
    let mut script = format!("{MAKE_INPUT}\n");
    for (n, arguments) in arguments.iter().enumerate() {
        script += &format!(
            "perf record -o /tmp/{n}.data {arguments} >/dev/null
            perf script -i /tmp/{n}.data --itrace=i{SAMPLE_PERIOD}ie -F ip,dso >{n}.decoded
            cp -r /tmp/{n}.data .\n"
        );
    }
    assert_clean(&vm.shell(&(script + "dmesg")).success());

    std::array::from_fn(|n| {
        let decoded = vm.read(&format!("{n}.decoded"));
        let lines = decoded.lines().map(str::to_owned);
        let (errors, samples) = lines.partition(|line| line.contains("instruction trace error"));
        Run { recording: Recording::read(&vm.dir().join(format!("{n}.data"))), samples, errors }
    })
}

#[track_caller]
fn assert_clean(dmesg: &str) {
    const COMPLAINTS: [&str; 8] = [
        "WARNING:",
        "BUG:",
        "Oops",
        "Call Trace",
        "unchecked MSR access",
        "NMI received for unknown reason",
        "ToPA ERROR",
        "Marking TSC unstable",
    ];
    assert!(dmesg.contains("Intel PMU driver"), "{dmesg}");
    assert!(!COMPLAINTS.iter().any(|complaint| dmesg.contains(complaint)), "{dmesg}");
}

fn dynamic_programs_decode(kernel: &str) {
    let [ls, gzip, python] = record(
        kernel,
        [
            "-e intel_pt//u -- ls -l /",
            "-e intel_pt//u -- gzip -c input",
            "-e intel_pt//u -m,32M -- /usr/bin/python3 -Sc 'import time; print(sum(range(9999)), time.time())'",
        ],
    );
    for (run, program, least) in
        [(ls, "/ls", 5000), (gzip, "/gzip", 10_000_000), (python, "/python3", 5_000_000)]
    {
        run.assert_whole();
        assert!(
            run.instructions_in(program) >= least,
            "{program}: {}",
            run.instructions_in(program)
        );
        assert!(run.instructions_in("/ld-linux") > 0 && run.instructions_in("/libc") > 0);
        assert_eq!(run.instructions_in("kernel"), 0);
    }
}

fn the_kernel_decodes(kernel: &str) {
    let [both, system_wide, kernel_only] = record(
        kernel,
        [
            "--kcore -e intel_pt// -m,32M -- sh -c 'ls -l / | gzip; sleep 0.01'",
            "--kcore -e intel_pt// -m,32M -a -- sleep 0.05",
            "--kcore -e intel_pt//k -m,32M -- ls /",
        ],
    );
    for run in [&both, &system_wide, &kernel_only] {
        run.assert_whole();
        assert!(run.instructions_in("[kernel.kallsyms]") >= 500_000);
    }
    assert!(both.instructions_in("/gzip") > 0);
    assert_eq!(kernel_only.instructions_in("/ld-linux"), 0);
}

fn small_buffers_wrap_and_tiny_ones_lose_data(kernel: &str) {
    // perf shares the one vCPU with gzip. It preempts gzip in the first run, and cannot in the second.
    let [small, tiny] = record(
        kernel,
        [
            "-e intel_pt//u -m,64K --realtime=1 -- gzip -c input",
            "-e intel_pt//u -m,8K -- chrt --fifo 1 sh -c 'gzip -c input; sleep 0.1; gzip -c input'",
        ],
    );
    small.assert_whole();
    assert!(small.recording.trace.len() >= 10 * (64 << 10), "{}", small.recording.trace.len());
    assert!(small.instructions_in("/gzip") >= 10_000_000);

    assert!(tiny.recording.truncations > 0 && !tiny.samples.is_empty());
    assert_eq!(tiny.errors.len(), tiny.recording.truncations, "{}", tiny.errors.join("\n"));
    assert!(tiny.errors.iter().all(|error| error.contains("Lost trace data")));
}

fn the_newest_trace_can_be_sampled(kernel: &str) {
    // An overwritten buffer of one page is the driver's only use of single-range output.
    let runs = record(
        kernel,
        [
            "-e intel_pt//u -m,4K --snapshot=e -- gzip -c input",
            "--aux-sample -e '{intel_pt//u,cpu-clock/period=10000000/u}' -- gzip -c input",
        ],
    );
    for run in runs {
        run.assert_whole();
        assert!(run.instructions_in("/gzip") > 0);
    }
}

fn perf_can_convert_time(kernel: &str) {
    let script = "perf record -e intel_pt//u -- true; perf script -D | grep '^ *Cap Time Zero'";
    let line = Vm::new().kernel(kernel).shell(script).success();
    assert_eq!(line.split_whitespace().collect::<Vec<_>>(), ["Cap", "Time", "Zero", "1"]);
}

macro_rules! on_both_kernels {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn on_6_1() {
                super::$test("6.1");
            }

            #[test]
            fn on_6_12() {
                super::$test("6.12");
            }
        }
    )*};
}

on_both_kernels!(
    dynamic_programs_decode,
    the_kernel_decodes,
    small_buffers_wrap_and_tiny_ones_lose_data,
    the_newest_trace_can_be_sampled,
    perf_can_convert_time,
);
