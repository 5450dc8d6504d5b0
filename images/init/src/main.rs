//! PID 1 of a ptvmm guest.
//!
//! To run a command, it mounts the host's files ([`setup`]), starts the command ([`command`]),
//! relays its descriptors and signals over a console port ([`relay`]), reports its exit status and
//! powers off. Without a command, it boots the system on a disk ([`disk_boot`]).

mod agent;
mod command;
mod disk_boot;
mod error;
mod port;
mod power_button;
mod relay;
mod setup;

use std::process::ExitCode;
use std::thread;

use protocol::{Exit, Job, ToGuest, ToHost};
use rustix::system::{RebootCommand, reboot};

use crate::command::oom::OomWatcher;
use crate::command::processes;
use crate::error::{Context, Result};
use crate::port::{Port, PortWatcher, Topic};
use crate::relay::Relay;
use crate::setup::{modules, mounts};

fn main() -> ExitCode {
    let is_init = rustix::process::getpid().is_init();
    if !is_init && std::env::args_os().nth(1).is_some_and(|it| it == power_button::ARGUMENT) {
        power_button::watch();
        return ExitCode::SUCCESS;
    }
    if !is_init {
        eprintln!("ptvmm-init runs only as the first process of a ptvmm guest");
        return ExitCode::FAILURE;
    }
    // The port may be unusable, so print to the console. Linux panics when init exits, and ptvmm
    // then shows the console's output.
    if let Err(error) = init().and_then(|()| reboot(RebootCommand::PowerOff).context("power off")) {
        eprintln!("ptvmm-init: {error}");
        let _ = rustix::termios::tcdrain(std::io::stderr());
    }
    ExitCode::FAILURE
}

fn init() -> Result<()> {
    mounts::mount_early()?;
    if std::path::Path::new(protocol::BOOT_FROM_DISK).exists() {
        modules::load_all()?;
        return disk_boot::boot();
    }
    rustix::thread::set_name(protocol::INIT_NAME).context("name the init")?;
    let watcher = PortWatcher::new()?;
    modules::load_all()?;
    let port: &'static Port = Box::leak(Box::new(watcher.open()?));
    port.send(&ToHost::Ready)?;
    let ToGuest::Run(job) = port.receive()? else { return Err("the host sent no job".into()) };

    let messages = port.subscribe(Topic::Run);
    thread::spawn(|| port.dispatch());
    let wait_for_message =
        |wanted| messages.iter().find(|it| *it == wanted).ok_or("the host has gone");

    let prepared = setup::prepare(&job).and_then(|()| Relay::connect(port, &job));
    match prepared.and_then(|it| mounts::remount_read_only(&job.mounts).map(|()| it)) {
        Ok((relay, fds)) => {
            port.send(&ToHost::Starting)?;
            wait_for_message(ToGuest::Start)?;
            run_command(port, &job, relay, fds)?;
        }
        Err(reason) => port.send(&ToHost::Failed(reason))?,
    }
    wait_for_message(ToGuest::PowerOff)?;
    Ok(())
}

fn run_command(
    port: &'static Port,
    job: &Job,
    relay: Relay,
    fds: command::CommandFds,
) -> Result<()> {
    let oom = OomWatcher::new();
    let child = command::spawn(job, fds);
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
    processes::reap_all();
    mounts::sync();
    port.send(&ToHost::Synced)?;
    relay.finish();
    let exit = wait_status.map(|wait_status| Exit { wait_status, oom_victim: oom.last_victim() });
    port.send(&ToHost::Exited(exit))
}
