//! The first process of a ptvmm guest: it shows the host's files to one command, relays the
//! command's stdio, reports how it ended, and powers off. Or else it starts the system on a disk.

mod coherence;
mod command;
mod descriptors;
mod disk;
mod error;
mod input;
mod jobserver;
mod modules;
mod mounts;
mod network;
mod oom;
mod options;
mod output;
mod port;
mod processes;
mod relay;
mod stdio;

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use protocol::{Exit, Job, ToGuest, ToHost};
use rustix::system::{RebootCommand, reboot, sethostname};
use rustix::time::{ClockId, clock_settime};

use crate::error::{Doing, Result};
use crate::oom::OomWatcher;
use crate::port::{Port, PortWatcher, Topic};
use crate::relay::Relay;

fn main() -> ExitCode {
    let is_init = rustix::process::getpid().is_init();
    if !is_init && std::env::args_os().nth(1).is_some_and(|it| it == disk::WATCH) {
        disk::watch_power_button();
        return ExitCode::SUCCESS;
    }
    if !is_init {
        eprintln!("ptvmm-init runs only as the first process of a ptvmm guest");
        return ExitCode::FAILURE;
    }
    // Without a port there is only the console. Linux panics as we exit, and ptvmm shows both.
    if let Err(error) = serve().and_then(|()| reboot(RebootCommand::PowerOff).doing("power off")) {
        eprintln!("ptvmm-init: {error}");
        let _ = rustix::termios::tcdrain(std::io::stderr());
    }
    ExitCode::FAILURE
}

fn serve() -> Result<()> {
    mounts::mount_early()?;
    if std::path::Path::new(protocol::BOOT_FROM_DISK).exists() {
        modules::load_all()?;
        return disk::boot();
    }
    let watcher = PortWatcher::new()?;
    modules::load_all()?;
    let port: &'static Port = Box::leak(Box::new(watcher.open()?));
    port.send(&ToHost::Ready)?;
    let ToGuest::Run(job) = port.receive()? else { return Err("the host sent no job".into()) };

    let orders = port.subscribe(Topic::Run);
    thread::spawn(|| port.dispatch());
    let await_order = |order| orders.iter().find(|it| *it == order).ok_or("the host has gone");

    let ends = set_up(&job).and_then(|()| Relay::connect(port, &job));
    match ends.and_then(|ends| mounts::refuse_writes(&job.mounts).map(|()| ends)) {
        Ok((relay, theirs)) => {
            port.send(&ToHost::Starting)?;
            await_order(ToGuest::Start)?;
            run(port, &job, relay, theirs)?;
        }
        Err(reason) => port.send(&ToHost::Failed(reason))?,
    }
    await_order(ToGuest::PowerOff)?;
    Ok(())
}

fn run(port: &'static Port, job: &Job, relay: Relay, theirs: command::Ends) -> Result<()> {
    let oom = OomWatcher::new();
    let child = command::spawn(job, theirs);
    let wait_status = match child {
        Ok(child) => {
            relay.start(child);
            Some(processes::wait_for(child))
        }
        Err(error) => {
            port.send(&ToHost::NotStarted(error.raw_os_error().unwrap_or(libc::EINVAL)))?;
            None
        }
    };
    port.send(&ToHost::Ended)?;
    processes::end_all();
    mounts::sync();
    port.send(&ToHost::Synced)?;
    relay.finish();
    let exit = wait_status.map(|wait_status| Exit { wait_status, oom_victim: oom.last_victim() });
    port.send(&ToHost::Exited(exit))
}

fn set_up(job: &Job) -> Result<()> {
    options::require_all()?;
    set_clock(job.time_ns)?;
    mounts::enter_host_root(&job.mounts)?;
    job.perf.iter().try_for_each(|perf| command::link_perf(perf))?;
    command::make_room_for_descriptors(job);
    sethostname(&job.hostname).doing("set the host name")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(job.umask));
    // A kernel without networking can still run the command.
    let _ = network::raise_loopback();
    if job.has_user_network {
        network::join_user_network().doing("set up eth0, which needs CONFIG_VIRTIO_NET")?;
    }
    Ok(())
}

/// The RTC counts whole seconds, and the files that the guest writes get their times from it.
fn set_clock(time_ns: u64) -> Result<()> {
    let time = Duration::from_nanos(time_ns).try_into().doing("read the host's time")?;
    clock_settime(ClockId::Realtime, time).doing("set the clock")
}
