//! The example that sets up a service. It runs as root in a guest that has systemd, KVM and PT.

use std::fs;
use std::process::Command;

use super::pages::{Environment, examples, root};
use crate::background::{BackgroundVm, disks};
use crate::common::{PTVMM, Vm, modules_of, packaged};
use crate::tracing::on_host;

/// What the packages' scripts would have done, and then the working directory of the example.
const PREPARE: &str = "set -e
    chown -R root /usr/bin/sudo /usr/libexec/sudo /etc/sudo*; chmod 4755 /usr/bin/sudo
    printf '%s required pam_permit.so\\n' auth account session >/etc/pam.d/sudo
    groupadd --system kvm; systemctl restart systemd-udevd
    mkdir -p /mnt /lib/modules; mount -t virtiofs share0 /mnt; ln -s /mnt/modules /lib/modules/$(uname -r)
    depmod; modprobe kvm_intel; udevadm settle; cp -R /mnt/boot /; cp /mnt/ptvmm /usr/bin; echo prepared";

const JOURNAL: &str = "journalctl --unit ptvmm@web --output cat";

/// A host for a fleet, with ptvmm installed, and the example's files in /mnt.
fn host() -> BackgroundVm {
    let vm = Vm::new().arg("--cpu=vmx=on").arg("--cpus=2").arg("--memory=3G").time_limit(900);
    disks::systemd(&vm.dir().join("disk.raw"), &["kmod", "passt", "passwd", "sudo"]);
    let files = vm.dir().join("files");
    fs::create_dir(&files).unwrap();
    disks::busybox(&files.join("web.raw"));
    on_host(Command::new("cp").args(["-R", PTVMM]).arg(root().join("docs")).arg(&files));
    // The kernel's package may be from a source that the root's packages are not from.
    let kernel = packaged("6.12");
    for (from, to) in
        [(&*modules_of(&kernel), "modules"), (kernel.original().parent().unwrap(), "boot")]
    {
        on_host(Command::new("cp").arg("-R").arg(from).arg(files.join(to)));
    }
    let host = BackgroundVm::serving_from_disk(vm.arg("--share=path=files"));
    assert_eq!(host.shell(PREPARE), "prepared\n");
    host
}

#[track_caller]
fn run(host: &BackgroundVm, line: &str) -> String {
    let said = host.shell(&format!("cd /mnt; {line}; echo status $?"));
    let said = said.strip_suffix("status 0\n").ok_or(&said);
    said.unwrap_or_else(|said| panic!("{line}: {said}\n{}", host.shell(JOURNAL))).into()
}

#[test]
#[ignore = "slow: make test-all"]
fn the_unit_file_runs_a_tenant() {
    let host = host();
    let fetch = |url: &str| run(&host, &format!("busybox wget -q -O - 127.0.0.1:{url}"));
    let wait_for = |test: &str| {
        run(&host, &format!("timeout 100 sh -c 'until {test}; do sleep 1; done >/dev/null 2>&1'"))
    };
    for line in examples(Environment::Service)[0].commands() {
        if line.is_empty() {
            wait_for("timeout 2 busybox wget -O - 127.0.0.1:8080");
        } else {
            run(&host, &line);
        }
    }
    wait_for(&format!("{JOURNAL} | busybox grep \"tracing stopped\""));
    let report = run(&host, "ptvmm report --json /var/lib/ptvmm/web/traces/slow");
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert!(report["instructions"].as_u64() > Some(0), "{report}");
    assert_eq!(fetch("8080"), "hello\n");
    assert!(fetch("9501/metrics").contains("ptvmm_accel{accel=\"kvm\"} 1"));

    run(&host, "systemctl stop ptvmm@web");
    let result = run(&host, "systemctl show --value --property Result ptvmm@web");
    let journal = host.shell(JOURNAL);
    assert!(result == "success\n" && journal.contains("guest ended"), "{result}{journal}");
}
