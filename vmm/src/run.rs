//! `ptvmm run`.

use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, OnceLock};

use images::{Cache, KernelChoice};
use virtio::{Access, FileSystem};

use crate::boot::{self, Kernel};
use crate::cli::{Accel, CpuChoice, GuestClock, RunOptions, TraceSource};
use crate::devices::Devices;
use crate::devices::console::{Console, Tail, Terminal};
use crate::error::Error;
use crate::machine::{Crash, Machine, Outcome, describe_profiles};
use crate::session::{self, Session};
use crate::stats::StatsFile;
use crate::{status, text};

/// Runs a guest, and gives the status to exit with.
pub fn run(options: &RunOptions) -> Result<u8, Error> {
    let CpuChoice::Processor(processor) = options.cpu else {
        let listed = io::stdout().write_all(describe_profiles().as_bytes());
        return listed.map(|()| 0).map_err(Error::host("list the profiles"));
    };
    let mut machine = Machine::new(options.memory, options.cpus, processor)?;
    choose_accelerator(&mut machine, options)?;
    let stats_file = options.stats.as_deref().map(StatsFile::create).transpose()?;
    let own_initramfs = options.initramfs.as_deref().map(boot::read_initramfs).transpose()?;
    let cache = Cache::for_user()?;
    let choice = options.kernel.clone().map_or(KernelChoice::Default, KernelChoice::from);
    let image = cache.kernel(&choice)?;
    let kernel = Kernel::open(image.path())?;

    let (terminal, initramfs) = match (kernel.is_linux(), own_initramfs) {
        (true, None) => (Terminal::Elsewhere, image.initramfs()?),
        (true, Some(initramfs)) => (Terminal::Programs, initramfs),
        (false, initramfs) if options.command.is_empty() => {
            (Terminal::Everything, initramfs.unwrap_or_default())
        }
        (false, _) => return Err(Error::NotLinux(image.original().into())),
    };
    let state =
        boot::load(machine.memory(), options.cpus, kernel, &initramfs, &command_line(options))?;
    drop(initramfs);

    let switch = machine.switch();
    let mut console = Console::new(terminal, options.verbose, switch.clone());
    if let Some(path) = &options.console {
        console.copy_to(path)?;
    }
    let tail = console.tail();

    let (outcome, stats) = if terminal == Terminal::Elsewhere {
        let session = attach(Session::new(&options.command, &cache)?, &mut machine)?;
        let (outcome, stats) = machine.start(state, console)?.wait(options.timeout);
        let outcome = match (outcome, session.finish()?) {
            (outcome @ (Outcome::Crash(_) | Outcome::Failed(_)), _) => outcome,
            (_, Some(status)) => Outcome::Exit(status),
            (Outcome::PowerOff, None) => Outcome::Crash(Crash::EarlyPowerOff),
            (Outcome::Reset, None) => Outcome::Crash(Crash::EarlyReset),
            (outcome, None) => outcome,
        };
        (outcome, stats)
    } else {
        // The terminal's signal handlers come first, so that the software CPU's can pass on to them.
        let devices = Arc::new(OnceLock::<Arc<Devices>>::new());
        let started = devices.clone();
        let _raw_mode = session::relay_stdin(
            move |bytes| started.wait().serial.receive(bytes),
            move |status| switch.end(Outcome::Exit(status)),
        )?;
        let running = machine.start(state, console)?;
        devices.get_or_init(|| running.devices());
        running.wait(options.timeout)
    };
    stats.accounts.summary().inspect(|summary| text::report(summary));
    let status = conclude(outcome, &tail, options)?;
    stats_file.map_or(Ok(()), |file| file.write(&stats)).map(|()| status)
}

fn choose_accelerator(machine: &mut Machine, options: &RunOptions) -> Result<(), Error> {
    let needs_kvm = options.accel == Accel::Kvm || options.trace_source == TraceSource::Host;
    match (options.clock, options.accel) {
        (GuestClock::Instructions, _) if needs_kvm => {
            return Err(Error::Usage(
                "KVM cannot count instructions; use --accel soft or --clock host",
            ));
        }
        (_, Accel::Soft) if needs_kvm => {
            return Err(Error::Usage(
                "the host's PT traces only KVM; use --accel kvm or another source",
            ));
        }
        (GuestClock::Instructions, _) => {
            machine.use_instruction_clock();
            return Ok(());
        }
        (_, Accel::Soft) => return Ok(()),
        _ => {}
    }
    match machine.use_kvm() {
        Err(error) if !needs_kvm => {
            // A stderr that is not a terminal is the command's alone.
            if options.verbose || io::stderr().is_terminal() {
                text::report(&format!("using the software CPU: {}", error.with_causes()));
            }
            return Ok(());
        }
        result => result?,
    }
    match options.trace_source {
        TraceSource::Emulated => {}
        TraceSource::Host => machine.use_host_pt()?,
        TraceSource::Auto => {
            if let Some(error) = machine.use_host_pt().err().filter(|_| options.verbose) {
                text::report(&format!(
                    "traces will come from the software CPU: {}",
                    error.with_causes()
                ));
            }
        }
    }
    Ok(())
}

fn command_line(options: &RunOptions) -> String {
    let ours = boot::kernel_command_line(options.verbose || options.console.is_some());
    options.cmdline.iter().fold(ours, |ours, theirs| ours + " " + theirs)
}

/// Gives the machine the devices that `session` needs, and hands stdio over to it.
fn attach(session: Session, machine: &mut Machine) -> Result<session::Running, Error> {
    for share in session.shares() {
        let access = if share.writable { Access::ReadWrite } else { Access::ReadOnly };
        machine.pci().add_file_system(FileSystem::new(share.tag, &share.path, access)?)?;
    }
    let switch = machine.switch();
    // The session knows why it gives up, and its word counts for more than this outcome.
    let (running, socket) = session.start(move || switch.end(Outcome::Exit(status::FAILURE)))?;
    let mut console = virtio::Console::new();
    console.add_port(session::PORT, socket)?;
    machine.pci().add_console(console)?;
    Ok(running)
}

fn conclude(outcome: Outcome, tail: &Tail, options: &RunOptions) -> Result<u8, Error> {
    match outcome {
        Outcome::PowerOff | Outcome::Reset => Ok(0),
        Outcome::Exit(status) => Ok(status),
        Outcome::Crash(crash) => {
            tail.show();
            text::report(&format!("the guest crashed: {crash}"));
            Ok(status::CRASH)
        }
        Outcome::Timeout => {
            let limit = humantime::format_duration(options.timeout.unwrap_or_default());
            text::report(&format!("the guest timed out after {limit}"));
            Ok(status::TIMEOUT)
        }
        Outcome::Failed(error) => Err(error),
    }
}
