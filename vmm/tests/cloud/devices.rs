//! Disks, the network, shares and the power button.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;

use rustix::process::Signal;

use super::report;
use crate::background::disks::{self, e2fs};
use crate::background::{BackgroundVm, http};
use crate::common::{PTVMM, Vm, on_both_kernels, root_file_system};
use crate::tracing::decode::assert_clean;
use crate::tracing::on_host;

/// The kernel says, rightly, that it lacks the means against RETBleed.
pub const DMESG: &str = "dmesg | busybox grep -v RETBleed:";

#[track_caller]
fn assert_unmounted(guest: &BackgroundVm) {
    let header = on_host(e2fs("dumpe2fs").arg("-h").arg(guest.vm.dir().join("disk.raw")));
    assert!(header.contains("has_journal") && !header.contains("needs_recovery"), "{header}");
}

fn debian_boots_serves_and_shuts_down(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--cpus=2").time_limit(300);
    disks::systemd(&vm.dir().join("disk.raw"), &[]);
    let mut guest = BackgroundVm::serving_from_disk(vm);
    assert_eq!(http(guest.port, "/", None).unwrap(), b"hello\n");
    assert_eq!(guest.shell("cat /proc/1/comm; busybox pidof @ptvmm-init exe"), "systemd\n");
    assert_clean(&guest.shell(DMESG));
    guest.signal(Signal::TERM);
    assert!(guest.wait().success().contains("System Power Off"));
    assert_unmounted(&guest);
    assert!(!guest.vm.dir().join("api").exists());
}

fn every_device_works(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--memory=5G");
    fs::create_dir(vm.dir().join("shared")).unwrap();
    vm.write("shared/given", "from the host\n");
    vm.write("second.raw", [b'x'; 4096]);
    disks::busybox(&vm.dir().join("disk.raw"));
    let vm = vm.arg("--share=path=shared").arg("--share=path=shared,readonly=on,tag=ro");
    let port = crate::background::free_port();
    let disks = ["--disk=disk.raw", "--disk=path=second.raw,readonly=on,serial=two", "--net=user"];
    let mut guest = BackgroundVm::start(
        disks.iter().fold(vm, Vm::arg).arg(format!("--publish={port}:80")),
        &[],
    );
    guest.port = port;
    guest.await_boots(1);

    let said = guest.shell(
        "cat /sys/block/vdb/ro /sys/block/vdb/serial; head -c 3 /dev/vdb; echo; cat /sys/class/misc/hw_random/rng_current
        mkdir /a /b; mount -t virtiofs share0 /a; mount -t virtiofs ro /b
        cat /b/given; echo made >/a/made; touch /b/refused
        grep -c '^100000000-17fffffff : System RAM' /proc/iomem
        head -c 3000000 /dev/urandom | tee /a/big >/www/big; sync; echo 3 >/proc/sys/vm/drop_caches",
    );
    let expected =
        "1\ntwoxxx\nvirtio_rng.0\nfrom the host\ntouch: /b/refused: Read-only file system\n1\n";
    assert_eq!(said, expected);
    assert_eq!(guest.vm.read("shared/made"), "made\n");
    // Linux takes its pages from above 4 GiB first.
    assert!(
        http(port, "/big", None).unwrap() == fs::read(guest.vm.dir().join("shared/big")).unwrap()
    );
    assert_clean(&guest.shell(DMESG));

    assert_eq!(guest.ctl(&["shutdown"])["state"], "shutting_down");
    guest.wait().success();
    assert_unmounted(&guest);
}

on_both_kernels! {
    slow: debian_boots_serves_and_shuts_down,
    old: every_device_works,
}

#[test]
fn a_reboot_keeps_the_disk_and_the_run() {
    let mut guest = BackgroundVm::serving(Vm::new());
    let boot = |guest: &BackgroundVm| {
        http(guest.port, "/cgi-bin/sh", Some("cat /proc/sys/kernel/random/boot_id")).ok()
    };
    let first = boot(&guest);
    guest.shell("echo kept >/note; reboot");
    guest.await_boots(2);
    assert_ne!(boot(&guest), first);
    assert_eq!(guest.shell("cat /note"), "kept\n");
}

#[test]
fn after_sigkill_what_was_flushed_is_there_and_the_recording_reads() {
    let mut guest = BackgroundVm::serving(Vm::new());
    guest.ctl(&["record", "start", "trace"]);
    assert_eq!(
        guest.shell("echo flushed | dd of=/note conv=fsync 2>/dev/null; ls -lR /bin >/dev/null"),
        ""
    );
    guest.until("trace is written", |it| {
        it.ctl(&["stats"])["sinks"][1]["delivered_bytes"].as_u64() > Some(0)
    });
    guest.signal(Signal::KILL);
    guest.wait().expect_status(137);

    let report = report(&guest.vm, "trace");
    assert!(
        report["instructions"].as_u64() > Some(100_000) && report["decode_errors"] == 0,
        "{report}"
    );
    // The next run takes over the socket, and its guest replays the journal.
    let vm = Vm::new();
    for name in ["disk.raw", "api"] {
        fs::rename(guest.vm.dir().join(name), vm.dir().join(name)).unwrap();
    }
    assert_eq!(BackgroundVm::serving_busybox(vm, "disk.raw").shell("cat /note"), "flushed\n");
}

#[test]
fn a_guest_that_ignores_its_button_is_switched_off() {
    let mut guest = BackgroundVm::serving(Vm::new().arg("--shutdown-timeout=1s"));
    guest.shell("rm /sbin/poweroff");
    guest.signal(Signal::TERM);
    assert!(guest.wait().expect_status(124).stderr.contains("did not obey its power button"));
}

#[test]
fn a_command_gets_shares_and_a_network() {
    let (vm, outside) = (Vm::new(), tempfile::tempdir().unwrap());
    let port = crate::background::free_port();
    let vm =
        vm.arg("--net=user").arg(format!("--publish={port}:80")).arg("--share").arg(outside.path());
    let script = "import socket, sys
open(sys.argv[1] + '/made', 'w').close()
server = socket.create_server(('', 80))
print('ready', flush=True)
client = server.accept()[0]
client.sendall(client.recv(4).upper())
client.recv(1)";
    let mut guest =
        BackgroundVm::start(vm, &["python3", "-c", script, outside.path().to_str().unwrap()]);
    guest.until("it listens", |it| it.vm.read("stdout") == "ready\n");
    let (mut stream, mut answer) =
        (std::net::TcpStream::connect(("127.0.0.1", port)).unwrap(), [0; 4]);
    stream.write_all(b"ping").and_then(|()| stream.read_exact(&mut answer)).unwrap();
    drop(stream);
    guest.wait().success();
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
    let busybox = root_file_system(&["busybox-static"]);
    let vm = Vm::new().arg("--disk=disk.raw").arg("--net=tap=t0");
    disks::busybox(&vm.dir().join("disk.raw"));
    let mut apart = std::process::Command::new("unshare");
    apart.args(["--map-root-user", "--net", "sh", "-ec", SCRIPT]).arg(busybox.path("bin/busybox"));
    let numbers = on_host(apart.arg(PTVMM).args(vm.command(&[]).get_args()).current_dir(vm.dir()));
    assert!(numbers.lines().map(|line| line.parse().ok()).eq((1..=30_000).map(Some)));
}

#[test]
fn a_bad_device_is_refused_with_the_cure() {
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let publish = format!("--publish={}:80", busy.local_addr().unwrap().port());
    for (options, status, words) in [
        (&["--disk=missing"][..], 125, "No such file"),
        (&["--disk=."], 125, "as a disk"),
        (&["--disk=empty"], 125, "truncate"),
        (&["--disk=cloud.qcow2"], 125, "qemu-img check"),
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
