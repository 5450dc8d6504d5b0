//! Writes that the host cannot keep. The host is a guest here, so that it can have a small disk.

use crate::common::{PTVMM, Vm, packaged};

#[test]
fn a_write_that_the_host_refuses_fails_the_run_and_names_its_file() {
    // Neither dash nor a mapping looks at what `close` says.
    const INNER: &str = "echo hello >written; 
        printf 'open 10 mapped\\nstore 10 word\\n' | ./calls >/dev/null
        head -c 9M /dev/zero >large 2>/dev/null; true";
    const OUTER: &str = r#"mkdir /run/small; mount -t tmpfs -o size=4M none /run/small
        cp calls /run/small; cd /run/small; cat /dev/zero >filling 2>&- || true
        for kernel in 6.1 6.12; do
            "$0" run --accel=kvm --timeout=200 --kernel=$kernel -- sh -c "$1" 2>&1 || echo $?
        done"#;
    packaged("6.1");
    let vm = Vm::new().arg("--cpu=vmx=on").arg("--memory=3G").time_limit(500);
    vm.write("calls.c", include_str!("calls.c"));
    super::natively(vm.dir(), "cc -o calls calls.c");
    let loss = |name| {
        format!(
            "ptvmm: cannot store what the guest wrote to \"/run/small/{name}\": \
             No space left on device (os error 28)\n"
        )
    };
    let expected = ["written", "mapped", "large"].map(loss).concat() + "125\n";
    assert_eq!(vm.run(&["sh", "-ec", OUTER, PTVMM, INNER]).success(), expected.repeat(2));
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
    const OUTER: &str = r#"mkdir /run/small; mount -t tmpfs -o size=16M none /run/small
        cp --sparse=always disk.raw /run/small; cd /run/small
        "$0" run --accel=kvm --timeout=200 --disk=path=disk.raw --on-reboot=exit \
            --cmdline='init=/bin/busybox -- sh -c "busybox dd if=/dev/zero of=/f bs=1M count=24 conv=fsync; busybox poweroff -f"'"#;
    let vm = Vm::new().arg("--cpu=vmx=on").arg("--memory=3G").time_limit(500);
    crate::background::disks::busybox(&vm.dir().join("disk.raw"));
    let output = vm.run(&["sh", "-ec", OUTER, PTVMM]);
    let line = "ptvmm: cannot write to the disk \"disk.raw\": No space left on device";
    assert!(output.stdout.contains("Input/output error"), "{output:?}");
    assert_eq!(output.stderr.matches(line).count(), 1, "{output:?}");
}
