//! Hosts that lack something.

use std::process::{Command, Stdio};

use images::Cache;

use crate::common::{Output, PTVMM, Vm, packaged};

/// The host is a guest here, so that it can be given any /boot.
#[test]
fn without_apt_the_hosts_kernel_and_perf_serve() {
    const SCRIPT: &str = r#"mount -t tmpfs boot /boot; mkdir /run/bin
        ptvmm() { PATH=/run/bin XDG_CACHE_HOME=/run/cache "$PTVMM" "$@"; }
        ptvmm run --timeout 200 /bin/true 2>no-kernel || echo $?
        ln -s "$KERNEL" /boot
        ptvmm run --timeout 200 /bin/uname -r 2>no-perf
        ln -s "$PERF" /run/bin
        ptvmm test --timeout 200 --format tap perf::pipe | grep ^ok"#;
    let (vm, kernel) = (
        Vm::new().kernel("6.1").arg("--memory=3G").arg("--cpu=vmx=on").time_limit(600),
        packaged("6.1"),
    );
    let perf = Cache::for_user().unwrap().perf_package().unwrap();
    let mut command = vm.command(&["sh", "-ec", SCRIPT]);
    command.env("PTVMM", PTVMM).env("KERNEL", kernel.original());
    command.env("PERF", perf.path("usr/bin/perf")).env("LD_LIBRARY_PATH", perf.library_path());
    let stdout = Output::from(command.output().unwrap()).success();
    let lines: Vec<_> = stdout.lines().collect();
    assert!(
        lines[0] == "125" && lines[1].starts_with("6.1.") && !lines[2].contains("SKIP"),
        "{stdout}"
    );
    for (file, cure) in [("no-kernel", "--kernel"), ("no-perf", "--perf")] {
        assert!(
            vm.read(file).contains("no apt") && vm.read(file).contains(cure),
            "{}",
            vm.read(file)
        );
    }
}

#[test]
fn a_processor_that_is_too_old_is_named_as_the_cause() {
    let qemu = Cache::for_user().unwrap().packages(&["qemu-user"]).unwrap();
    packaged("6.12");
    let on_an_old_processor = |arguments: &[&str]| -> Output {
        let mut command: Command = qemu.command("qemu-x86_64");
        command
            .args(["-cpu", "Nehalem", PTVMM])
            .args(arguments)
            .stdin(Stdio::null())
            .output()
            .unwrap()
            .into()
    };
    let run =
        on_an_old_processor(&["run", "--accel=soft", "--sandbox=off", "--timeout=60", "true"])
            .expect_status(125);
    for text in [run.stderr, on_an_old_processor(&["doctor"]).success()] {
        assert!(text.contains("lacks avx2") && text.contains("x86-64-v3"), "{text}");
    }
}
