//! Debian's gdb, on a running guest and on a replay.

use std::process::Command;

use super::{replay, replay_command};
use crate::background::{BackgroundVm, disks};
use crate::common::{Output, Vm, gdb};
use crate::manual::pages::{self, Environment};
use crate::tracing::exactness::{assert_exact, build_and_step};
use crate::tracing::{cc, on_host};

/// The rest of each line that starts with `prefix`.
fn after<'a>(text: &'a str, prefix: &str) -> Vec<&'a str> {
    text.lines().filter_map(|line| line.strip_prefix(prefix)).collect()
}

#[test]
fn a_guest_is_stopped_stepped_and_traced_and_its_own_trace_shows_none_of_it() {
    let vm = Vm::new().arg("--cpus=2").arg("--gdb=gdb.sock");
    let native = build_and_step(&vm, &["recursion"]).remove(0);
    let native: Vec<_> =
        native.lines().map(|it| u64::from_str_radix(it.trim(), 16).unwrap()).collect();
    let busy = *native[..1000]
        .iter()
        .max_by_key(|&address| native.iter().filter(|it| *it == address).count())
        .unwrap();
    let commands = format!(
        r#"target remote gdb.sock
        break *{busy}
        continue
        info threads
        set record btrace pt buffer-size 4000000
        record btrace pt
        continue 20
        set record instruction-history-size unlimited
        record instruction-history 1
        record stop
        delete
        set $saved = *(long *)$sp
        set *(long *)$sp = 42
        printf "written %d\n", *(long *)$sp
        set *(long *)$sp = $saved
        stepi 50
        detach"#
    );
    let output = std::thread::scope(|scope| {
        let debugger = scope.spawn(|| gdb(vm.dir(), "recursion", &commands));
        assert_exact(&vm, "-e intel_pt//u", &["recursion"], "");
        debugger.join().unwrap()
    });
    assert!(output.contains(r#"Thread 2 "vCPU 1""#) && output.contains("written 42"), "{output}");
    let address = |line: &str| u64::from_str_radix(line.split_once('\t')?.1.get(5..21)?, 16).ok();
    let traced: Vec<_> = output.lines().filter_map(address).filter(|&it| it < 1 << 32).collect();
    let first = native.iter().position(|&it| it == busy).unwrap();
    assert!(traced.len() >= 20 && native[first..].starts_with(&traced), "{output}");
    assert_eq!(traced.iter().filter(|&&it| it == busy).count(), 20, "{output}");
}

/// With the commands of the guide.
#[test]
fn seeds_find_a_race_and_gdb_walks_back_to_its_write() {
    let examples = pages::examples(Environment::Debugger);
    let [search, session] = &examples[..] else { panic!("{examples:?}") };
    let vm = Vm::new();
    on_host(cc("replay/race.c", &vm.dir().join("race")).args(["-O0", "-g", "-no-pie", "-pthread"]));
    let script =
        search.text.replace("ptvmm run", &format!("{} run --timeout 120", crate::common::PTVMM));
    let found = Output::from(
        Command::new("sh").args(["-c", &script]).current_dir(vm.dir()).output().unwrap(),
    );
    assert!(found.stderr.contains("Assertion `balance == 0' failed"), "{found:?}");

    let mut replayed =
        BackgroundVm::of(replay_command(&vm, &["race.log", "--gdb=gdb.sock"]), Vm::new(), 0);
    // A step forwards ends right after the vCPU's instruction, and one backwards right before it. The other
    // vCPU may have had a turn between the two, so the round trip starts from a step forwards.
    let more = r#"
        delete
        stepi
        monitor steps
        set $registers = $rax + (long)$rsp + (long)$pc
        reverse-stepi 200
        stepi 200
        printf "same %d\n", $registers == $rax + (long)$rsp + (long)$pc
        monitor steps
        reverse-continue
        monitor steps
        detach"#;
    let output = gdb(vm.dir(), "race", &(after(&session.text, "(gdb) ").join("\n") + more));
    assert!(
        output.contains("$1 = -1") && output.contains("Old value = -1\nNew value = 0"),
        "{output}"
    );
    assert!(output.contains("in withdraw (amount=1) at replay/race.c:18"), "{output}");
    let steps: Vec<u64> = output.lines().filter_map(|it| it.parse().ok()).collect();
    assert!(output.contains("same 1") && steps[0] == steps[1] && steps[2] == 0, "{output}");
    // It has gone back to the start, and yet shows the program's output only once.
    let stderr = replayed.wait().expect_status(128 + 6).stderr;
    assert_eq!(stderr.matches("Assertion").count(), 1, "{stderr}");
}

#[test]
#[ignore = "boots, replays and goes back: make test-all"]
fn gdb_goes_back_from_a_panic_in_a_kernel_at_a_random_address() {
    let vm = Vm::new().arg("--replay-log=log");
    disks::busybox(&vm.dir().join("disk.raw"));
    let mut guest = BackgroundVm::serving_from_disk(vm);
    let stext =
        guest.shell("mkdir -p /proc; mount -t proc proc /proc; grep ' _stext$' /proc/kallsyms");
    guest.shell("(sleep 0.1; echo c >/proc/sysrq-trigger) >/dev/null 2>&1 &");
    let run = guest.wait().expect_status(123);
    let vm = &guest.vm;

    // It stands for a vmlinux, whose code starts at this address.
    let mut link = Command::new("cc");
    link.args([
        "-nostdlib",
        "-static",
        "-no-pie",
        "-Wl,-Ttext=0xffffffff81000000,-e,_stext",
        "-o",
        "vmlinux",
    ]);
    on_host(link.arg(vm.write("vmlinux.s", ".globl _stext; _stext: nop\n")).current_dir(vm.dir()));
    let commands = r#"target remote gdb.sock
        printf "stext %lx\n", &_stext
        continue
        reverse-stepi 3
        monitor backtrace
        watch -l *(long *)($sp - 8)
        reverse-continue
        x/i $pc
        detach"#;
    let output = std::thread::scope(|scope| {
        let debugger = scope.spawn(|| gdb(vm.dir(), "vmlinux", commands));
        assert_eq!(replay(vm, &["log", "--gdb=gdb.sock"]).expect_status(123).stdout, run.stdout);
        debugger.join().unwrap()
    });
    assert_eq!(after(&output, "stext "), [&stext[..16]], "{output}");
    assert!(
        output.contains("No more reverse-execution history")
            && output.contains("\nsysrq_handle_crash+"),
        "{output}"
    );
    let write = after(&output, "=> ")[0];
    assert!(
        output.contains("Old value") && ["call", "push", "mov"].iter().any(|it| write.contains(it)),
        "{output}"
    );
}
