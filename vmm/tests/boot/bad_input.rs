//! Each mistake gives one message that names it, and the documented status.

use std::fs;

use super::bare;
use crate::common::{Output, Vm, packaged};

#[track_caller]
fn assert_fails(output: Output, status: i32, words: &[&str]) {
    let Output { stdout, stderr, .. } = output.expect_status(status);
    assert_eq!(stdout, "");
    assert!(stderr.starts_with("ptvmm: ") && stderr.lines().count() == 1, "{stderr}");
    assert!(words.iter().all(|word| stderr.contains(word)), "no {words:?} in: {stderr}");
}

#[test]
fn a_missing_file() {
    for option in ["--kernel", "--initramfs", "--console"] {
        let output = Vm::new().arg(option).arg("no/such").boot();
        assert_fails(output, 125, &["no/such", "No such file"]);
    }
}

#[test]
fn a_truncated_kernel() {
    let kernel = packaged("6.12");
    for whole in [kernel.original(), kernel.path()].map(|path| fs::read(path).unwrap()) {
        for size in [0x210, 0x1000, whole.len() / 2] {
            let vm = Vm::new().kernel("cut");
            vm.write("cut", &whole[..size]);
            assert_fails(vm.run(&["true"]), 125, &["cut", "truncated"]);
        }
    }
}

#[test]
fn a_file_that_is_not_a_kernel() {
    let program = fs::read("/bin/sh").unwrap();
    for contents in [&b""[..], b"some text\n", &[0; 100_000], &program] {
        let vm = Vm::new().kernel("other");
        vm.write("other", contents);
        assert_fails(vm.run(&["true"]), 125, &["other", "bzImage"]);
    }
    assert_fails(Vm::new().kernel(".").boot(), 125, &["directory"]);
    assert_fails(Vm::new().kernel("/dev/zero").boot(), 125, &["not a regular file"]);
    assert_fails(bare::vm("hlt").run(&["true"]), 125, &["not a Linux kernel"]);
}

#[test]
fn an_initramfs_that_is_empty_or_too_large() {
    for (size, words) in [(0, "is empty"), (8 << 20, "give --memory more than 13M")] {
        let vm = bare::vm("hlt").arg("--memory=8M").arg("--initramfs=archive");
        vm.write("archive", vec![1; size]);
        assert_fails(vm.boot(), 125, &["initramfs", words]);
    }
}

#[test]
fn too_little_memory_for_the_kernel() {
    assert_fails(Vm::new().arg("--memory=16M").run(&["true"]), 125, &["kernel", "--memory"]);
}

#[test]
fn a_kernel_command_line_that_is_too_long() {
    let vm = Vm::new().arg("--cmdline").arg("x".repeat(3000));
    assert_fails(vm.run(&["true"]), 125, &["too long", "--cmdline"]);
}

#[test]
fn a_missing_command() {
    assert_fails(Vm::new().run(&["no-such-command"]), 127, &["no-such-command", "not found"]);
}

#[test]
fn bad_usage() {
    for (option, words) in [
        ("--memory=lots", "such as 512M"),
        ("--memory=512", "a unit"),
        ("--memory=-1G", "above zero"),
        ("--memory=0M", "at least"),
        ("--memory=99999999999T", "at most 1023G"),
        ("--initramfs=archive", "cannot be used with"),
        ("--no-such-option", "unexpected argument"),
    ] {
        let output = Vm::new().arg(option).run(&["true"]).expect_status(2);
        assert!(output.stderr.lines().next().unwrap().contains(words), "{output:?}");
    }
}
