//! `--record`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::{account, calls, guest, number, ptvmm_report, report, script};
use crate::common::{Output, Vm, on_both_kernels};
use crate::tracing::exactness::{
    PROGRAMS, assert_exact, assert_same, build_and_step, build_libipt_judge,
};
use crate::tracing::{Recording, on_host};

fn instructions(vm: &Vm, file: &str) -> String {
    let listing =
        Output::from(ptvmm_report(vm, &[file, "--instructions", "--with-init"]).output().unwrap());
    assert_eq!(listing.stderr, "");
    listing.success()
}

fn perf_names_tasks_files_and_functions_with_no_error(kernel: &str) {
    let vm = guest(kernel, &["--record=trace", "--cpus=2"]);
    let announced = vm
        .shell("./workload family 300; ./workload sleeps 1 >/dev/null; ls / >/dev/null")
        .success();
    let calls = calls(&vm, "trace");
    for line in announced.lines() {
        let [_, tid, count] =
            line.split(' ').map(|it| it.parse().unwrap()).collect::<Vec<i32>>()[..]
        else {
            panic!()
        };
        assert_eq!(
            calls.iter().filter(|it| it.tid == tid && it.calls("middle")).count(),
            count as usize
        );
    }
    // In the kernel, a module (on 6.1), a library and the vDSO.
    let functions: BTreeSet<_> = calls
        .iter()
        .flat_map(|call| [&call.from, &call.to])
        .map(|end| end.symbol.trim_start_matches("__vdso_"))
        .collect();
    for function in ["do_syscall_64", "fuse_lookup_name", "usleep", "clock_gettime"] {
        assert!(functions.contains(function), "{function}");
    }
    assert!(!functions.contains("start_kernel") && !functions.contains("kernel_power_off"));
    let default_view = script(&vm, "trace", "--comms ls");
    assert!(
        default_view
            .lines()
            .any(|it| it.trim_start().starts_with("ls ") && it.ends_with("/usr/bin/ls)"))
    );
    assert_eq!(report(&vm, "trace")["decode_errors"], 0);
}

fn a_whole_boot_decodes_through_the_kernels_patching(kernel: &str) {
    let vm = guest(kernel, &["--record=trace,from=boot", "--cpus=2"]);
    vm.shell("echo 1 >/proc/sys/kernel/sched_schedstats; sleep 0.01").success();
    let report = on_host(&mut ptvmm_report(&vm, &["trace", "--json", "--flamegraph=graph"]));
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert!(
        report["decode_errors"] == 0 && number(&report["instructions"]) > 100_000_000,
        "{report}"
    );
    assert!(
        script(&vm, "trace", "--no-itrace --show-text-poke-events").matches("TEXT_POKE").count()
            > 100
    );
    assert!(vm.read("graph").contains("<title>start_kernel ("));
}

on_both_kernels! {
    new: perf_names_tasks_files_and_functions_with_no_error,
    old: a_whole_boot_decodes_through_the_kernels_patching,
}

#[test]
fn three_decoders_agree_on_a_million_instructions_of_the_kernel() {
    assert_three_decoders_agree(1_000_000, &["true"]);
}

#[test]
#[ignore = "slow: make test-all"]
fn three_decoders_agree_on_ten_million_instructions_of_the_kernel() {
    assert_three_decoders_agree(
        10_000_000,
        &["sh", "-c", "for n in $(seq 40); do ls -l /usr/bin; done"],
    );
}

fn assert_three_decoders_agree(count: usize, command: &[&str]) {
    let vm = Vm::new().arg("--record=trace,kernel,max-size=4M");
    vm.run(command).success();
    let ours = instructions(&vm, "trace");
    assert!(ours.lines().count() >= count, "{}", ours.lines().count());
    let raw = vm.write("raw", Recording::read(&vm.dir().join("trace")).trace);
    let libipt = on_host(
        Command::new(build_libipt_judge(&vm)).arg(vm.dir().join("trace/kcore_dir/kcore")).arg(raw),
    );
    // Where a stream just ends, decoders go on differently far.
    let window = |list: &str| list.lines().take(count).collect::<Vec<_>>().join("\n");
    assert_same("libipt", "the kernel", &window(&libipt), &window(&ours));
    assert_same(
        "perf",
        "the kernel",
        &window(&script(&vm, "trace", "--itrace=i1ie -F ip")),
        &window(&ours),
    );
}

#[test]
fn the_guests_perf_and_the_host_are_both_exact_at_once() {
    // The range leaves out the guest's perf, whose billion instructions take minutes to list.
    let vm = Vm::new().arg("--record=trace,user,range=0x400000-0x40ffff").time_limit(180);
    let programs = ["signal", "retpoline"];
    assert_exact(&vm, "-e intel_pt//u", &programs, "");
    let decoded = script(&vm, "trace", "--comms signal,retpoline --itrace=i1ie -F comm,ip");
    for (program, native) in programs.into_iter().zip(build_and_step(&vm, &programs)) {
        let own: Vec<_> =
            decoded.lines().filter_map(|line| line.trim().strip_prefix(program)).collect();
        assert_same("perf", program, &own.join("\n"), &native);
    }
    assert!(!decoded.contains("error"));
}

#[test]
fn our_decoder_is_exact_whatever_the_settings() {
    for (settings, programs) in [
        ("user", &PROGRAMS[..]),
        ("user,noretcomp,timing=tsc", &["longjmp", "retpoline", "signal"]),
        ("timing=cyc,range=0x400000-0x40ffff", &["page_fault", "signal", "system_call"]),
    ] {
        let vm = Vm::new().arg(format!("--record=trace,{settings}"));
        let native = build_and_step(&vm, programs);
        vm.shell(&format!("./{}", programs.join("; ./"))).success();
        let listing = instructions(&vm, "trace");
        // The shell, which lies elsewhere, may run in the middle of a program.
        let own = listing.split_inclusive('\n').filter(|it| it.len() == 7 && it.starts_with("40"));
        assert_same("ptvmm", settings, &own.collect::<String>(), &native.concat());
        assert_same("perf", settings, &script(&vm, "trace", "--itrace=i1ie -F ip"), &listing);
    }
}

#[test]
fn each_version_of_generated_code_is_kept() {
    let vm = guest("6.12", &["--record=trace,user"]);
    let start =
        u64::from_str_radix(vm.run(&["./workload", "generates", "20"]).success().trim(), 16)
            .unwrap();
    let expected: Vec<_> = (0..20).flat_map(|nops| (0..=nops).chain([nops + 3])).collect();
    for listing in [instructions(&vm, "trace"), script(&vm, "trace", "--itrace=i1ie -F ip")] {
        let addresses =
            listing.lines().map(|line| u64::from_str_radix(line.trim(), 16).expect(line));
        assert_eq!(
            addresses.map(|it| it.wrapping_sub(start)).filter(|&it| it < 4096).collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
fn a_guest_without_the_hosts_files_is_decoded_from_its_memory() {
    let vm = Vm::new().arg("--record=trace,user").arg("--initramfs=initramfs");
    let native = build_and_step(&vm, &["recursion"]).remove(0);
    vm.write(
        "initramfs",
        images::minimal_initramfs(&std::fs::read(vm.dir().join("recursion")).unwrap()),
    );
    // Linux panics when its init ends.
    vm.boot().expect_status(123);
    assert_same("ptvmm", "recursion", &instructions(&vm, "trace"), &native);
    assert_eq!(report(&vm, "trace")["functions"][0]["file"], "init");
}

#[test]
fn raw_packets_and_the_text_of_branches_tell_the_same() {
    let vm = |format| {
        Vm::new()
            .arg(format!("--record=trace,user,noretcomp,format={format}"))
            .arg("--initramfs=initramfs")
    };
    let [raw, text] = ["raw,timing=none", "branches"].map(vm);
    let native = build_and_step(&raw, &["jump_table"]).remove(0);
    let program = raw.dir().join("jump_table");
    for vm in [&raw, &text] {
        vm.write("initramfs", images::minimal_initramfs(&std::fs::read(&program).unwrap()));
        vm.boot().expect_status(123);
    }
    let decoded = on_host(
        Command::new(build_libipt_judge(&raw)).arg(program).arg(raw.dir().join("trace/cpu0.pt")),
    );
    assert_same("libipt", "jump_table", &decoded, &native);

    let packets = std::fs::read(raw.dir().join("trace/cpu0.pt")).unwrap();
    let told = |packet| match packet {
        pt::packet::Packet::Tnt(bits) => {
            (0..bits.ilog2()).rev().map(|n| ["N", "T"][usize::from(bits >> n & 1)].into()).collect()
        }
        pt::packet::Packet::Tip(ip) => vec![format!("{ip:x}")],
        _ => Vec::new(),
    };
    let text = text.read("trace/cpu0.txt");
    let lines = text.lines().filter_map(|it| {
        it.strip_prefix("jump ").or(it.strip_prefix("return ")).or((it.len() == 1).then_some(it))
    });
    assert!(lines.eq(pt::packet::Reader::new(&packets).flat_map(told)));
}

const SLOW_SINK: &str = "user,rate=2M,buffer=128K,watermark=32K";

#[test]
fn a_slow_sink_stalls_the_guest_and_loses_nothing() {
    let vm = guest("6.12", &[&format!("--record=trace,{SLOW_SINK}")]);
    assert_eq!(vm.run(&["./workload", "calls", "30000"]).expect_status(0).stderr, "");
    let account = account(&vm, "record");
    assert!(
        number(&account["stalled_ns"]) > 0
            && account["produced_bytes"] == account["delivered_bytes"]
    );
    assert_eq!(calls(&vm, "trace").iter().filter(|call| call.calls("middle")).count(), 60_000);
}

#[test]
fn a_slow_sink_that_drops_balances_to_the_byte() {
    let vm = guest("6.12", &[&format!("--record=trace,{SLOW_SINK},on-full=drop,format=perf")]);
    let stderr = vm.run(&["./workload", "calls", "300000"]).expect_status(0).stderr;
    let (account, report) = (account(&vm, "record"), report(&vm, "trace"));
    let (loss, gaps) = (&account["loss"]["sink_too_slow"], account["gaps"].as_array().unwrap());
    assert!(
        gaps.len() > 1 && stderr.contains(&format!("sink_too_slow ({} gaps", gaps.len())),
        "{stderr}"
    );
    assert_eq!(gaps.iter().map(|gap| number(&gap["bytes"])).sum::<u64>(), account["lost_bytes"]);
    assert_eq!(
        [&report["loss"]["sink_too_slow"]["bytes"], &loss["bytes"]],
        [&account["lost_bytes"]; 2]
    );
    let padding = number(&report["packets"]["pad"]);
    assert_eq!(number(&report["trace_bytes"]) - padding, account["delivered_bytes"]);

    let errors = script(&vm, "trace", "--itrace=e");
    assert_eq!(
        [errors.lines().count(), errors.matches("Overflow packet").count()],
        [gaps.len(); 2]
    );
    assert!(report["decode_errors"] == 0 && report["loss"]["hardware_overflow"]["gaps"] == 0);
}

#[test]
fn a_recording_ends_after_its_duration_and_keeps_to_its_address_space() {
    // On this clock the guest wakes on time, however late the host is.
    let vm = guest("6.12", &["--record=trace,duration=200ms", "--clock=instructions"]);
    vm.run(&["./workload", "sleeps", "20"]).success();
    let times: Vec<_> = calls(&vm, "trace").iter().map(|call| call.nanoseconds).collect();
    let span = times[times.len() - 1] - times[0];
    assert!((150_000_000..260_000_000).contains(&span), "{span}");

    let vm = guest("6.12", &["--record=trace,cr3=0xfff000"]);
    vm.run(&["true"]).success();
    assert_eq!(report(&vm, "trace")["instructions"], 0);
}

#[test]
fn a_recording_that_is_killed_stays_readable() {
    let vm = guest("6.12", &["--record=trace,user"]);
    let mut ptvmm = vm.command(&["./workload", "calls", "1000000000"]).spawn().unwrap();
    let size = || vm.dir().join("trace/data").metadata().map_or(0, |file| file.len());
    while size() < 1 << 20 && ptvmm.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
    ptvmm.kill().unwrap();
    ptvmm.wait().unwrap();
    let report = report(&vm, "trace");
    assert!(report["functions"][0]["name"] == "leaf" && report["decode_errors"] == 0, "{report}");
    let decoded = script(&vm, "trace", "--itrace=i1000000ie");
    assert!(decoded.contains(" leaf+") && !decoded.contains("error"), "{decoded}");
}

#[test]
fn a_full_disk_ends_the_recording_but_not_the_guest() {
    let vm = guest("6.12", &["--record=small/trace,user"]);
    let (host, command) =
        (r#""$@" || echo $?; cp -r small/trace ."#, "./workload calls 600000; echo done");
    let output = vm.beside_small_disk("16M", host, &["sh", "-c", command]);
    assert!(
        output.stderr.contains("No space left") && output.stderr.contains("sink_too_slow"),
        "{output:?}"
    );
    assert_eq!(output.success(), "done\n125\n");
    let report = report(&vm, "trace");
    assert!(report["functions"][0]["name"] == "leaf" && report["decode_errors"] == 0, "{report}");
}

#[test]
fn a_second_run_leaves_a_recording_that_is_being_written_alone() {
    let name = OsStr::from_bytes(b"a b\xFF,trace/");
    let vm = Vm::new().arg("--record").arg(name);
    let mut first = vm.command(&["sh", "-c", "echo ready; read _; ls"]);
    let mut first = first.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    first.stdout.as_mut().unwrap().read_exact(&mut [0; 6]).unwrap();
    let second = vm.run(&["true"]).expect_status(125);
    assert!(second.stderr.contains("still being written"), "{second:?}");
    assert!(first.wait_with_output().unwrap().status.success());

    let report = on_host(ptvmm_report(&vm, &["--json"]).arg(name));
    assert!(report.contains(r#""decode_errors": 0"#), "{report}");
    assert!(report.contains(r#""partial": null"#) && !report.contains("[pages]"), "{report}");
    vm.run(&["true"]).success();
}
