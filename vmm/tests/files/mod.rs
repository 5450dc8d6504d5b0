//! The host's files through the stock virtio-fs driver. The judge is the same work done natively.

mod caller;
mod full;
mod locks;
mod mounts;

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::tempdir;

use crate::common::{Output, Vm, on_both_kernels};

/// The name, type, mode, link target and contents of everything beneath the working directory.
const SURVEY: &str = "export LC_ALL=C
    find . -mindepth 1 -printf '%p %y %m %l\n' | sort
    find . -type f -exec cksum {} + | sort";

fn natively(directory: &Path, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(directory).output();
    Output::from(output.unwrap()).success()
}

fn guest(kernel: &str) -> Vm {
    Vm::new().kernel(kernel).with_default_mounts()
}

fn system_calls_have_the_same_results_and_effects_as_on_the_host(kernel: &str) {
    let build = tempdir().unwrap();
    std::fs::write(build.path().join("operations.c"), include_str!("operations.c")).unwrap();
    natively(build.path(), "cc -O2 -Wall -Wextra -Werror -fanalyzer -o operations operations.c");
    let program = build.path().join("operations");
    let native = tempdir().unwrap();
    let results = Output::from(Command::new(&program).current_dir(&native).output().unwrap());
    let results = results.success();
    assert!(results.ends_with("removed = 1500\nrmdir(\"crowd\") = 0\n"), "{results}");

    let vm = guest(kernel);
    assert_eq!(vm.run(&[program.to_str().unwrap()]).success(), results);
    assert_eq!(natively(vm.dir(), SURVEY), natively(native.path(), SURVEY));
}

fn a_large_tree_reads_and_copies_faithfully(kernel: &str) {
    let expected = natively("/usr/include/linux".as_ref(), SURVEY);
    let vm = guest(kernel);
    let script = format!("cp -r /usr/include/linux/. .; cd /usr/include/linux; {SURVEY}");
    assert!(vm.shell(&script).success() == expected);
    natively(vm.dir(), "diff -r /usr/include/linux .");
}

fn large_transfers_arrive_whole(kernel: &str) {
    let data: Vec<_> = (0..24_000_001_u32).map(|index| (index % 251) as u8).collect();
    let vm = guest(kernel);
    vm.write("source", &data);
    vm.shell(
        "dd if=source of=cached bs=5000001
         dd if=source of=direct bs=4M iflag=direct oflag=direct",
    )
    .success();
    for copy in ["cached", "direct"] {
        assert!(std::fs::read(vm.dir().join(copy)).unwrap() == data, "{copy}");
    }
}

fn the_host_keeps_the_root_read_only_and_its_own_kernel_hidden(kernel: &str) {
    let vm = guest(kernel);
    // The build directory may lie in one of these.
    let overlays = ["/run", "/tmp", "/var/tmp", "/dev/shm"];
    let vm = overlays.into_iter().fold(vm, |vm, it| vm.arg("--overlay").arg(it));
    let outside = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(outside.path().join("file"), "kept").unwrap();
    let before = natively(outside.path(), SURVEY);
    // The bind mount shows the share itself, without what the guest has mounted over it.
    let script = r#"mount -o remount,bind,rw /
        mkdir /run/share; mount --bind / /run/share
        find /run/share/proc /run/share/sys -mindepth 1
        cd "/run/share$0"; cat file
        for change in 'touch new' 'mkdir new' 'rm file' 'mv file new' 'ln file new' \
            'chmod 0 file' 'truncate -s 0 file' 'dd if=/dev/zero of=file count=1 conv=notrunc'
        do LC_ALL=C $change 2>&1 | grep -q 'Read-only file system' || echo "$change"; done"#;
    let output = vm.run(&["sh", "-ec", script, outside.path().to_str().unwrap()]);
    assert_eq!(output.success(), "kept");
    assert_eq!(natively(outside.path(), SURVEY), before);
}

/// The new program lands in pages, and may land at addresses, that the old one was translated from.
fn a_program_that_the_host_rewrites_runs_as_rewritten(kernel: &str) {
    let vm = guest(kernel);
    vm.write("main.c", "int main(void) { return STATUS; }");
    natively(vm.dir(), "cc -DSTATUS=1 -o 1 main.c; cc -DSTATUS=2 -o 2 main.c");
    let script = "echo ready; while read -r _; do ./program; echo $?; done";
    let mut command = vm.command(&["sh", "-c", script]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    for status in ["1", "2", "1", "2"] {
        natively(vm.dir(), &format!("cp {status} program"));
        child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        assert_eq!(lines.next().unwrap().unwrap(), status);
    }
    assert!(child.wait().unwrap().success());
}

fn the_guest_may_know_more_files_than_the_host_may_open(kernel: &str) {
    let vm = guest(kernel);
    natively(vm.dir(), "seq 1200 | split -l 1 -a 3");
    let run = vm.command(&["sh", "-c", "cat x*; echo 2 >/proc/sys/vm/drop_caches; cat x*"]);
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -n 1024 && exec "$0" "$@""#]).arg(run.get_program());
    limited.args(run.get_args()).current_dir(vm.dir());
    let output = Output::from(limited.output().unwrap());
    assert!(output.success() == natively(vm.dir(), "seq 1200; seq 1200"));
}

fn each_open_sees_what_the_host_last_wrote(kernel: &str) {
    let vm = guest(kernel);
    let script = "echo ready; while read -r _; do echo guest >>file; tr '\n' . <file; echo; done";
    let mut command = vm.command(&["sh", "-c", script]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    for text in ["short", "a good deal longer", "", "one", "two"] {
        vm.write("file", text);
        child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        assert_eq!(lines.next().unwrap().unwrap(), format!("{text}guest."));
        assert_eq!(vm.read("file"), format!("{text}guest\n"));
    }
    assert!(child.wait().unwrap().success());
}

/// perf records its own context switches, so it ends only if its writes do not sleep.
fn perf_can_record_into_the_working_directory(kernel: &str) {
    let vm = guest(kernel);
    vm.shell("perf record -e intel_pt//u -- true").success();
    assert!(vm.read("perf.data").starts_with("PERFILE2"));
}

/// With FUSE's own limits, perf sleeps while its buffer fills.
fn a_share_has_room_for_a_burst_of_dirty_pages(kernel: &str) {
    let vm = guest(kernel);
    let script = "cd /sys/class/bdi/$(stat -c %Hd:%Ld .) && cat min_ratio max_ratio";
    assert_eq!(vm.shell(script).success(), "10\n25\n");
}

fn what_a_lingering_process_wrote_reaches_the_host(kernel: &str) {
    let vm = guest(kernel);
    vm.shell(
        "mkfifo written
         (exec 3>written >log 2>&1; echo unclosed; echo >&3; exec sleep 999) &
         read -r _ <written",
    )
    .success();
    assert_eq!(vm.read("log"), "unclosed\n");
}

on_both_kernels! {
    old: system_calls_have_the_same_results_and_effects_as_on_the_host,
    new: a_large_tree_reads_and_copies_faithfully,
    old: large_transfers_arrive_whole,
    new: the_host_keeps_the_root_read_only_and_its_own_kernel_hidden,
    old: a_program_that_the_host_rewrites_runs_as_rewritten,
    new: the_guest_may_know_more_files_than_the_host_may_open,
    old: each_open_sees_what_the_host_last_wrote,
    new: perf_can_record_into_the_working_directory,
    old: a_share_has_room_for_a_burst_of_dirty_pages,
    new: what_a_lingering_process_wrote_reaches_the_host,
}
