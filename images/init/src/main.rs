//! The first process of a ptvmm guest: it shows the host's files to one command, relays the
//! command's stdio, reports how it ended, and powers off. Or else it starts the system on a disk.

mod coherence;
mod command;
mod disk;
mod error;
mod modules;
mod mounts;
mod network;
mod options;
mod output;
mod port;
mod relay;
mod stdio;

use std::process::ExitCode;
use std::time::Duration;

use protocol::{Job, ToGuest, ToHost};
use rustix::system::{RebootCommand, reboot, sethostname};
use rustix::time::{ClockId, clock_settime};

use crate::error::{Doing, Result};
use crate::port::{Port, PortWatcher};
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

    let ends = set_up(&job).and_then(|()| stdio::connect(port, &job));
    match ends.and_then(|ends| mounts::refuse_writes(&job.mounts).map(|()| ends)) {
        Ok((ours, theirs)) => {
            port.send(&ToHost::Starting)?;
            while port.receive()? != ToGuest::Start {}
            let child = command::spawn(&job, theirs);
            let relay = Relay::start(port, ours, child.ok());
            let status = child.map_or_else(|status| status, command::wait);
            port.send(&ToHost::Ended)?;
            command::end_all_processes();
            mounts::sync();
            relay.finish(status)
        }
        Err(error) => report_failure(port, error),
    }
}

fn set_up(job: &Job) -> Result<()> {
    options::require_all()?;
    set_clock(job.time_ns)?;
    mounts::enter_host_root(&job.mounts)?;
    job.perf.iter().try_for_each(|perf| command::link_perf(perf))?;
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

fn report_failure(port: &Port, reason: String) -> Result<()> {
    port.send(&ToHost::Failed(reason))?;
    while port.receive()? != ToGuest::PowerOff {}
    Ok(())
}
