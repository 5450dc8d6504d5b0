//! Debian's kernels, booted into `guest-tests/boot/init.c`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::common::{Output, Vm, on_both_kernels, packaged};
use crate::tracing::{cc, on_host};

static INITRAMFS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    let init = directory.path().join("init");
    on_host(cc("boot/init.c", &init).arg("-static"));
    images::minimal_initramfs(&fs::read(init).unwrap())
});

/// A guest whose init gets the words of `cmdline` that follow `--`.
fn vm(cmdline: &str) -> Vm {
    let vm = Vm::new().arg("--initramfs=initramfs").arg("--cmdline").arg(cmdline);
    vm.write("initramfs", &*INITRAMFS);
    vm
}

#[track_caller]
fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "no {wanted:?} in:\n{text}");
}

fn a_bzimage_and_a_vmlinux_boot_and_only_the_init_is_heard(kernel: &str) {
    let kernel = packaged(kernel);
    for path in [kernel.original(), kernel.path()] {
        let output = vm("-- hello").kernel(path).boot().expect_status(0);
        assert_eq!((&*output.stdout, &*output.stderr), ("hello\r\n", ""), "{path:?}");
    }
}

fn a_bzimage_that_the_host_cannot_unpack_unpacks_itself(kernel: &str) {
    const PAYLOAD_OFFSET_FIELD: usize = 0x248;
    let kernel = packaged(kernel);
    // Only boot loaders read this field; the kernel's decompressor knows where its payload is.
    let mut image = fs::read(kernel.original()).unwrap();
    image[PAYLOAD_OFFSET_FIELD..][..4].fill(0);
    let vm = vm("-- hello").kernel("bzImage");
    vm.write("bzImage", &image);
    let mut command = vm.command(&[]);
    let output = Output::from(command.env("XDG_CACHE_HOME", vm.dir()).output().unwrap());
    assert_eq!(output.success(), "hello\r\n");
    let cached = fs::read_dir(vm.dir().join("ptvmm/vmlinux")).unwrap().next().unwrap();
    assert!(fs::read(cached.unwrap().path().join("vmlinux")).unwrap() == image);
}

fn the_kernel_finds_the_whole_machine_and_logs_no_warning(kernel: &str) {
    // It would say, rightly, that the software CPU has no IBRS to use against RETBleed.
    let log = vm("retbleed=off -- log").kernel(kernel).boot().success();
    assert_has(&log, &format!("Linux version {kernel}."));
    for line in [
        "x2apic enabled",
        "TSC deadline timer available",
        "Switched to clocksource tsc",
        "0x3f8 (irq = ",
        "PCI host bridge to bus 0000:00",
        "Intel PMU driver",
    ] {
        assert_has(&log, line);
    }
    for warning in
        ["WARNING", "Call Trace", "unchecked MSR", "ACPI Error", "Firmware Bug", "TSC unstable"]
    {
        assert!(!log.contains(warning), "{warning:?} in:\n{log}");
    }
}

/// For each of `boots` in one run: where its code is, in virtual and physical addresses, where its heap
/// is, and its command line.
fn addresses(kernel: &str, cmdline: &str, boots: usize) -> Vec<Vec<String>> {
    let vm = vm(&format!("no_hash_pointers {cmdline} -- addresses reboot")).kernel(kernel);
    let vm = vm.arg("--on-reboot=restart").arg("--memory=2G").arg("--cpus=2");
    let mut child = vm.command(&[]).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    // Linux hands that word to its init, which prints it.
    let lines: Vec<_> = lines.filter(|it| it != "nokaslr").take(4 * boots).collect();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(lines.len(), 4 * boots, "{lines:?}");
    lines.chunks(4).map(<[_]>::to_vec).collect()
}

fn an_untrusted_guest_keeps_its_defences_and_lies_elsewhere_at_each_boot(kernel: &str) {
    // Of some 490 places, three boots all take the same once in 240,000 runs.
    let boots = addresses(kernel, "", 3);
    let start = |boot: &[String], line: usize| {
        boot[line].trim().split([' ', '-']).next().unwrap().to_owned()
    };
    for line in 0..3 {
        assert!(boots.iter().any(|it| start(it, line) != start(&boots[0], line)), "{boots:#?}");
    }
    assert!(!boots[0][3].contains("mitigations") && !boots[0][3].contains("init_on_alloc"));
}

#[test]
fn nokaslr_keeps_the_link_addresses() {
    let fixed = addresses("6.12", "nokaslr", 1).concat();
    for (line, address) in fixed.iter().zip(["ffffffff81000000 ", "01000000-", "0xffffc9"]) {
        assert!(line.trim().starts_with(address), "{fixed:#?}");
    }
}

#[test]
fn the_guest_has_the_hosts_time_and_its_memory_with_every_kind_of_timer() {
    // The RTC counts whole seconds, and Linux takes the middle of the one that it reads.
    const MOST_AHEAD: Duration = Duration::from_millis(500);
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    for (cmdline, megabytes) in [
        ("-- machine", 128),
        ("nox2apic lapic=notscdeadline -- machine", 4096),
        ("lapic=notscdeadline nohz=off highres=off -- machine", 512),
    ] {
        let before = now();
        let shown = vm(cmdline).arg(format!("--memory={megabytes}M")).boot().success();
        let (time, ram) = shown.trim().split_once(' ').unwrap();
        let possible = before.as_secs()..=(now() + MOST_AHEAD).as_secs();
        assert!(possible.contains(&time.parse().unwrap()), "{possible:?}: {shown}");
        let reserved = megabytes - ram.parse::<i64>().unwrap();
        assert!((0..64 + megabytes / 32).contains(&reserved), "{megabytes}: {shown}");
    }
}

#[test]
fn input_that_is_ready_before_the_boot_arrives_whole() {
    let vm = vm("-- count");
    let input = vm.write("input", "0123456789\n".repeat(1000) + "end\n");
    let output = vm.command(&[]).stdin(File::open(input).unwrap()).output().unwrap();
    assert_has(&Output::from(output).success(), "read 11000 bytes");
}

fn a_panic_is_a_crash_and_shows_the_end_of_the_kernels_log(kernel: &str) {
    for cmdline in ["-- exit", "panic=0 -- exit"] {
        let output = vm(cmdline).kernel(kernel).boot().expect_status(123);
        assert_has(&output.stderr, "Attempted to kill init! exitcode=0x00000700");
        assert!(output.stderr.ends_with("ptvmm: the guest crashed: its kernel panicked\n"));
        assert_eq!(output.stdout, "");
    }
}

#[test]
fn a_reboot_is_no_crash_and_nor_is_talk_of_a_panic() {
    let output = vm(r#"-- "---[ end Kernel panic" reboot"#).boot();
    assert_eq!(output.success(), "---[ end Kernel panic\r\n");
}

#[test]
fn an_idle_guest_times_out() {
    let output = vm("-- pause").time_limit(3).boot().expect_status(124);
    assert_eq!(output.stderr, "ptvmm: the guest timed out after 3s\n");
}

#[test]
fn the_console_file_gets_everything_and_stderr_nothing() {
    let vm = vm("-- marker").arg("--console=log");
    let output = vm.boot().expect_status(0);
    assert_eq!((&*output.stdout, &*output.stderr), ("marker\r\n", ""));
    for text in ["] Linux version", "\nmarker\n", "reboot: Power down\n"] {
        assert_has(&vm.read("log"), text);
    }
}

#[test]
fn verbose_shows_kernel_messages_on_stderr_as_plain_text() {
    let output = vm("colour=\x1b[31m -- hello").arg("-v").boot().expect_status(0);
    assert_eq!(output.stderr.matches("] Linux version").count(), 1, "{output:?}");
    assert_has(&output.stderr, r"colour=\u{1b}[31m");
    assert_eq!(output.stdout, "hello\r\n");
}

on_both_kernels! {
    new: a_bzimage_and_a_vmlinux_boot_and_only_the_init_is_heard,
    old: a_bzimage_that_the_host_cannot_unpack_unpacks_itself,
    both: the_kernel_finds_the_whole_machine_and_logs_no_warning,
    new: an_untrusted_guest_keeps_its_defences_and_lies_elsewhere_at_each_boot,
    old: a_panic_is_a_crash_and_shows_the_end_of_the_kernels_log,
}
