//! Writes that the host cannot keep.

use crate::common::{Vm, on_both_kernels};

on_both_kernels!(old: a_write_that_the_host_refuses_fails_the_run_and_names_its_file);

fn a_write_that_the_host_refuses_fails_the_run_and_names_its_file(kernel: &str) {
    // Neither dash nor a mapping looks at what `close` says.
    const GUEST: &str = "echo hello >written; 
        printf 'open 10 mapped\\nstore 10 word\\n' | ./calls >/dev/null
        head -c 9M /dev/zero >large 2>/dev/null; true";
    const HOST: &str = r#"cp calls small; cd small; cat /dev/zero >filling 2>&- || true; "$@""#;
    let vm = super::guest(kernel);
    vm.write("calls.c", include_str!("calls.c"));
    super::natively(vm.dir(), "cc -o calls calls.c");
    let loss = |name| {
        let file = vm.dir().canonicalize().unwrap().join("small").join(name);
        format!(
            "ptvmm: cannot store what the guest wrote to {file:?}: No space left on device (os error 28)\n"
        )
    };
    let output = vm.beside_small_disk("4M", HOST, &["sh", "-c", GUEST]).expect_status(125);
    assert_eq!(output.stdout + &output.stderr, ["written", "mapped", "large"].map(loss).concat());
}

#[test]
fn a_crash_names_the_files_that_may_be_cut() {
    let vm = Vm::new().with_default_mounts();
    let output = vm.shell("echo a >closed; exec 3>open; echo b >&3; echo c >/proc/sysrq-trigger");
    let stderr = output.expect_status(123).stderr;
    assert!(stderr.contains("/open\" was still open") && !stderr.contains("/closed\""), "{stderr}");
    assert_eq!(vm.read("closed"), "a\n");
}

#[test]
fn a_full_disk_under_an_image_is_logged() {
    const INIT: &str = r#"--cmdline=init=/bin/busybox -- sh -c "busybox dd if=/dev/zero of=/f bs=1M count=24 conv=fsync; busybox poweroff -f""#;
    let vm = Vm::new().arg("--disk=path=disk.raw").arg("--on-reboot=exit").arg(INIT);
    crate::background::disks::busybox(&vm.dir().join("disk.raw"));
    let output =
        vm.beside_small_disk("16M", r#"cp --sparse=always disk.raw small; cd small; "$@""#, &[]);
    let line = "ptvmm: cannot write to the disk \"disk.raw\": No space left on device";
    assert!(output.stdout.contains("Input/output error"), "{output:?}");
    assert_eq!(output.stderr.matches(line).count(), 1, "{output:?}");
}
