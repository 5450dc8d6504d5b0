//! Disks, the network, shares and the power button.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;

use rustix::process::Signal;

use super::report;
use crate::common::{PTVMM, Vm, on_both_kernels};
use crate::tenant::disks::{self, e2fs};
use crate::tenant::{Tenant, http};
use crate::tracing::decode::assert_clean;
use crate::tracing::on_host;

/// The kernel says, rightly, that it lacks the means against RETBleed.
const DMESG: &str = "dmesg | busybox grep -v RETBleed:";

#[track_caller]
fn assert_unmounted(tenant: &Tenant) {
    let header = on_host(e2fs("dumpe2fs").arg("-h").arg(tenant.vm.dir().join("disk.raw")));
    assert!(header.contains("has_journal") && !header.contains("needs_recovery"), "{header}");
}

fn debian_boots_serves_and_shuts_down(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--cpus=2").time_limit(300);
    disks::systemd(&vm.dir().join("disk.raw"), &[]);
    let mut tenant = Tenant::serving_from_disk(vm);
    assert_eq!(http(tenant.port, "/", None).unwrap(), b"hello\n");
    assert_eq!(tenant.shell("cat /proc/1/comm; busybox pidof @ptvmm-init exe"), "systemd\n");
    assert_clean(&tenant.shell(DMESG));
    tenant.signal(Signal::TERM);
    assert!(tenant.wait().success().contains("System Power Off"));
    assert_unmounted(&tenant);
    assert!(!tenant.vm.dir().join("api").exists());
}

fn every_device_works(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--memory=5G");
    fs::create_dir(vm.dir().join("shared")).unwrap();
    vm.write("shared/given", "from the host\n");
    vm.write("second.raw", [b'x'; 4096]);
    disks::busybox(&vm.dir().join("disk.raw"));
    let vm = vm.arg("--share=path=shared").arg("--share=path=shared,readonly=on,tag=ro");
    let port = crate::tenant::free_port();
    let disks = ["--disk=disk.raw", "--disk=path=second.raw,readonly=on,serial=two", "--net=user"];
    let mut tenant =
        Tenant::start(disks.iter().fold(vm, Vm::arg).arg(format!("--publish={port}:80")), &[]);
    tenant.port = port;
    tenant.await_service();

    let said = tenant.shell(
        "cat /sys/block/vdb/ro /sys/block/vdb/serial; head -c 3 /dev/vdb; echo; cat /sys/class/misc/hw_random/rng_current
        mkdir /a /b; mount -t virtiofs share0 /a; mount -t virtiofs ro /b
        cat /b/given; echo made >/a/made; touch /b/refused
        grep -c '^100000000-17fffffff : System RAM' /proc/iomem
        head -c 3000000 /dev/urandom | tee /a/big >/www/big; sync; echo 3 >/proc/sys/vm/drop_caches",
    );
    let expected =
        "1\ntwoxxx\nvirtio_rng.0\nfrom the host\ntouch: /b/refused: Read-only file system\n1\n";
    assert_eq!(said, expected);
    assert_eq!(tenant.vm.read("shared/made"), "made\n");
    // Linux takes its pages from above 4 GiB first.
    assert!(
        http(port, "/big", None).unwrap() == fs::read(tenant.vm.dir().join("shared/big")).unwrap()
    );
    assert_clean(&tenant.shell(DMESG));

    assert_eq!(tenant.ctl(&["shutdown"])["state"], "shutting_down");
    tenant.wait().success();
    assert_unmounted(&tenant);
}

on_both_kernels! {
    slow: debian_boots_serves_and_shuts_down,
    old: every_device_works,
}

#[test]
fn a_reboot_keeps_the_disk_and_the_run() {
    let mut tenant = Tenant::serving(Vm::new());
    let boot = |tenant: &Tenant| {
        http(tenant.port, "/cgi-bin/sh", Some("cat /proc/sys/kernel/random/boot_id")).ok()
    };
    let first = boot(&tenant);
    tenant.shell("echo kept >/note; reboot");
    tenant.until("it has booted twice", |it| {
        it.vm.read("stdout").contains("Requesting system reboot")
    });
    tenant.await_service();
    assert_ne!(boot(&tenant), first);
    assert_eq!(tenant.shell("cat /note"), "kept\n");
}

#[test]
fn after_sigkill_what_was_flushed_is_there_and_the_recording_reads() {
    let mut tenant = Tenant::serving(Vm::new());
    tenant.ctl(&["record", "start", "trace"]);
    assert_eq!(
        tenant.shell("echo flushed | dd of=/note conv=fsync 2>/dev/null; ls -lR /bin >/dev/null"),
        ""
    );
    tenant.until("trace is written", |it| {
        it.ctl(&["stats"])["sinks"][1]["delivered_bytes"].as_u64() > Some(0)
    });
    tenant.signal(Signal::KILL);
    tenant.wait().expect_status(137);

    let report = report(&tenant.vm, "trace");
    assert!(
        report["instructions"].as_u64() > Some(100_000) && report["decode_errors"] == 0,
        "{report}"
    );
    // The next run takes over the socket, and its guest replays the journal.
    let vm = Vm::new();
    for name in ["disk.raw", "api"] {
        fs::rename(tenant.vm.dir().join(name), vm.dir().join(name)).unwrap();
    }
    assert_eq!(Tenant::serving_from_disk(vm).shell("cat /note"), "flushed\n");
}

#[test]
fn a_guest_that_ignores_its_button_is_switched_off() {
    let mut tenant = Tenant::serving(Vm::new().arg("--shutdown-timeout=1s"));
    tenant.shell("rm /sbin/poweroff");
    tenant.signal(Signal::TERM);
    assert!(tenant.wait().expect_status(124).stderr.contains("did not obey its power button"));
}

#[test]
fn a_command_gets_shares_and_a_network() {
    let (vm, outside) = (Vm::new(), tempfile::tempdir().unwrap());
    let port = crate::tenant::free_port();
    let vm =
        vm.arg("--net=user").arg(format!("--publish={port}:80")).arg("--share").arg(outside.path());
    let script = "import socket, sys
open(sys.argv[1] + '/made', 'w').close()
server = socket.create_server(('', 80))
print('ready', flush=True)
client = server.accept()[0]
client.sendall(client.recv(4).upper())
client.recv(1)";
    let mut tenant =
        Tenant::start(vm, &["python3", "-c", script, outside.path().to_str().unwrap()]);
    tenant.until("it listens", |it| it.vm.read("stdout") == "ready\n");
    let (mut stream, mut answer) =
        (std::net::TcpStream::connect(("127.0.0.1", port)).unwrap(), [0; 4]);
    stream.write_all(b"ping").and_then(|()| stream.read_exact(&mut answer)).unwrap();
    drop(stream);
    tenant.wait().success();
    assert_eq!(&answer, b"PING");
    assert!(outside.path().join("made").exists());
}

/// In a network of its own, where the test may make one.
#[test]
fn a_tap_carries_frames_both_ways() {
    const SCRIPT: &str = r#"
        busybox=$0
        "$@" >console &
        until grep -q serving console; do kill -0 $!; sleep 0.1; done
        $busybox ip address add 10.0.2.2/24 dev t0
        $busybox ip link set t0 up
        $busybox wget -Y off -q -O - --post-data='seq 30000' http://10.0.2.15/cgi-bin/sh
        kill $!; wait $!"#;
    let busybox =
        images::Cache::for_user().unwrap().packages_with_libc(&["busybox-static"]).unwrap();
    let vm = Vm::new().arg("--disk=disk.raw").arg("--net=tap=t0");
    disks::busybox(&vm.dir().join("disk.raw"));
    let mut apart = std::process::Command::new("unshare");
    apart.args(["--map-root-user", "--net", "sh", "-ec", SCRIPT]).arg(busybox.path("bin/busybox"));
    let numbers = on_host(apart.arg(PTVMM).args(vm.command(&[]).get_args()).current_dir(vm.dir()));
    assert!(numbers.lines().map(|line| line.parse().ok()).eq((1..=30_000).map(Some)));
}

#[test]
fn bad_equipment_is_refused_with_the_cure() {
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let publish = format!("--publish={}:80", busy.local_addr().unwrap().port());
    for (options, status, words) in [
        (&["--disk=missing"][..], 125, "No such file"),
        (&["--disk=."], 125, "as a disk"),
        (&["--disk=empty"], 125, "truncate"),
        (&["--disk=cloud.qcow2"], 125, "qemu-img convert"),
        (&["--disk=locked"], 125, "another guest"),
        (&["--disk=blank", "--disk=blank"], 2, "the same file"),
        (&["--disk=blank", "--share=missing"], 125, "cannot share"),
        (&["--disk=blank", "--net=user", &publish], 125, "in use"),
        (&["--disk=blank", &publish], 2, "--net"),
        (&["--disk=blank", "--api-socket=empty"], 125, "in the way"),
        (&["--disk=blank"], 123, "found no /sbin/init on /dev/vda"),
    ] {
        let vm = options.iter().fold(Vm::new(), Vm::arg);
        for (name, bytes) in
            [("empty", &b""[..]), ("cloud.qcow2", b"QFI\xFB"), ("blank", &[0; 8192])]
        {
            vm.write(name, bytes);
        }
        let locked = std::fs::File::open(vm.write("locked", [0; 8192])).unwrap();
        locked.lock().unwrap();
        let output = vm.boot().expect_status(status);
        assert!(format!("{output:?}").contains(words), "{options:?}: {output:?}");
    }
}
