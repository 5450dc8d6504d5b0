//! What a tenant gets, and what it costs the host.

use std::time::Instant;

use rustix::process::Signal;

use crate::background::{BackgroundVm, disks, free_port, http, resident};
use crate::common::Vm;
use crate::platform::MEMORY;
use crate::qemu::Qemu;
use crate::{Result, median};

const MIB: usize = 128;

/// In MiB a second: writing and flushing, reading, and serving a cached file.
fn throughput(guest: &BackgroundVm) -> Result<[f64; 3]> {
    let rate = |work: &dyn Fn() -> bool| {
        let start = Instant::now();
        work().then(|| MIB as f64 / start.elapsed().as_secs_f64()).ok_or("a transfer failed")
    };
    let copies = |options: &str| {
        guest
            .shell(&format!("dd bs=1M count={MIB} {options}"))
            .contains(&format!("{MIB}+0 records out"))
    };
    let write = rate(&|| copies("if=/dev/zero of=/www/big conv=fsync"))?;
    guest.shell("echo 3 >/proc/sys/vm/drop_caches");
    let read = rate(&|| copies("if=/www/big of=/dev/null"))?;
    let serve = rate(&|| http(guest.port, "/big", None).is_ok_and(|it| it.len() == MIB << 20))?;
    guest.shell("rm /www/big; sync");
    Ok([write, read, serve])
}

pub fn devices(qemu: &Qemu, rounds: u8) -> Result<()> {
    let ours = BackgroundVm::serving(Vm::new().arg("--memory").arg(MEMORY).time_limit(600));
    let (vm, port) = (Vm::new(), free_port());
    disks::busybox(&vm.dir().join("disk.raw"));
    let mut theirs = BackgroundVm::of(qemu.serving(vm.dir(), port)?, vm, port);
    theirs.await_service();
    let rates = (0..rounds).map(|_| Ok([throughput(&ours)?, throughput(&theirs)?]));
    let rates = rates.collect::<Result<Vec<_>>>();
    theirs.signal(Signal::TERM);
    theirs.wait();
    let rates = rates?;
    for (index, what) in
        ["Writing to a disk", "Reading it", "Serving over the network"].into_iter().enumerate()
    {
        let [ours, theirs] =
            [0, 1].map(|side| median(rates.iter().map(|it| it[side][index]).collect()));
        println!("{what}: {ours:.0} MiB/s, and {theirs:.0} in QEMU.");
    }
    Ok(())
}

/// No instruction is missed once the command has returned, so its time is an upper bound.
pub fn attachment() {
    let guest = BackgroundVm::serving(Vm::new());
    let attach = |_| {
        let start = Instant::now();
        guest.ctl(&["record", "start", "trace"]);
        let time = start.elapsed().as_secs_f64() * 1e3;
        guest.ctl(&["record", "stop"]);
        time
    };
    let (first, later) = (attach(0), median((0..21).map(attach).collect()));
    println!("`ctl record start` takes {first:.0} ms the first time, and then {later:.0} ms.");
}

/// For a small guest that has booted.
pub fn memory() {
    const IN_LAB: &str = r#"
        "$@" >console &
        until grep -q serving console; do kill -0 $!; sleep 1; done
        cat /proc/$!/smaps
        kill $!; wait $!"#;
    let mib = |kib: u64| kib as f64 / 1024.0;
    let vm = || Vm::new().arg("--memory=192M").time_limit(600);
    let (own, code) = BackgroundVm::serving(vm()).memory(192);
    println!(
        "Beside the guest's RAM, ptvmm has {:.1} MiB on the software CPU, and {:.1} MiB of translations.",
        mib(own),
        mib(code)
    );

    let vm = vm()
        .arg("--disk=disk.raw")
        .arg("--api-socket=/dev/shm/api")
        .in_lab(&[], &["sh", "-ec", IN_LAB, "sh"]);
    disks::busybox(&vm.dir().join("disk.raw"));
    let smaps = vm.boot().success();
    let (own, code) = resident(&smaps, 192);
    let program = smaps
        .split_inclusive("VmFlags")
        .filter(|it| it.contains(" /") && !it.contains("/dev/zero"))
        .collect::<String>();
    let files = resident(&program, 192).0;
    println!(
        "On KVM it has {:.1} MiB, of which {:.1} are the program and its libraries.",
        mib(own + code),
        mib(files)
    );
}
