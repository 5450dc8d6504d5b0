//! `ptvmm run`.

use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, OnceLock};

use images::{Cache, KernelChoice};
use recording::{Observatory, Phase};
use virtio::{Access, FileSystem};

use crate::boot::{self, Boot, Kernel};
use crate::cli::{Accel, CpuChoice, GuestClock, OnReboot, RunOptions, TraceSource};
use crate::devices::console::{Console, Tail, Terminal};
use crate::error::Error;
use crate::machine::{Crash, Machine, Outcome, Remote, describe_profiles};
use crate::session::{self, Requests, Session};
use crate::stats::StatsFile;
use crate::{status, text};

/// How many functions the message about a crash names.
const LAST_FUNCTIONS: usize = 16;

/// Runs a guest, and gives the status to exit with.
pub fn run(options: &RunOptions) -> Result<u8, Error> {
    let CpuChoice::Processor(processor) = options.cpu else {
        let listed = io::stdout().write_all(describe_profiles().as_bytes());
        return listed.map(|()| 0).map_err(Error::host("list the profiles"));
    };
    let plan = options.observation.plan()?;
    let requests = options.observation.has_flight_recorder().then(Requests::intercept);
    let requests = requests.transpose().map_err(Error::host("watch for SIGUSR1"))?;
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
    let boot = Boot { kernel, initramfs, command_line: command_line(options), cpus: options.cpus };
    machine.trial = options.trial.plan();
    machine.restarts = options.on_reboot == Some(OnReboot::Restart);
    if machine.restarts && terminal == Terminal::Elsewhere {
        return Err(Error::Usage("a shell does not survive a reboot; give --initramfs"));
    }

    let switch = machine.switch();
    let mut console = Console::new(terminal, options.verbose, switch.clone());
    if let Some(path) = &options.console {
        console.copy_to(path)?;
    }
    console.fail_on = options.trial.fail_on();
    let tail = console.tail();

    let has_command = terminal == Terminal::Elsewhere;
    let perf = options.perf.clone().or_else(|| image.perf());
    let session =
        has_command.then(|| Session::new(&options.command, perf.as_deref(), &cache)).transpose()?;
    if let Some(plan) = plan {
        let shares =
            session.iter().flat_map(Session::shares).map(|share| share.path.clone()).collect();
        machine.observe(plan, shares, if has_command { Phase::Before } else { Phase::During })?;
    }

    // The terminal's signal handlers come first, so that the software CPU's can pass on to them.
    let remote = Arc::new(OnceLock::<Remote>::new());
    let session =
        session.map(|session| attach(session, &mut machine, remote.clone())).transpose()?;
    let raw_mode = (!has_command).then(|| {
        let remote = remote.clone();
        let quit = move |status| switch.end(Outcome::Exit(status));
        session::relay_stdin(move |bytes| remote.wait().devices().serial.receive(bytes), quit)
    });
    let raw_mode = raw_mode.transpose()?;
    let running = machine.start(boot, console)?;
    let remote = remote.get_or_init(|| running.remote.clone());
    if let Some(requests) = requests {
        let remote = remote.clone();
        let dump = move || remote.observatory().into_iter().for_each(Observatory::dump);
        requests.serve(dump).map_err(Error::host("watch for SIGUSR1"))?;
    }
    let (outcome, stats) = running.wait(options.timeout);
    drop(raw_mode);
    let outcome = match session {
        Some(session) => session.finish().map(|status| with_command(outcome, status))?,
        None => outcome,
    };

    stats.accounts.summary().inspect(|summary| text::report(summary));
    remote.ambush_summary().iter().for_each(|line| text::report(line));
    let written = stats_file.map_or(Ok(()), |file| file.write(&stats));
    let status = conclude(outcome, &tail, options);
    if let Some(functions) = remote.observatory().and_then(Observatory::last_functions) {
        let last = &functions[functions.len().saturating_sub(LAST_FUNCTIONS)..];
        let path = if last.is_empty() { "an unknown place".into() } else { last.join(" > ") };
        text::report(&format!("the flight recording ends in {path}"));
    }
    status.and_then(|status| written.map(|()| status))
}

/// The outcome of a guest whose command ended with `status`, or did not end.
fn with_command(outcome: Outcome, status: Option<u8>) -> Outcome {
    match (outcome, status) {
        (outcome @ (Outcome::Crash(_) | Outcome::Complaint(_) | Outcome::Failed(_)), _) => outcome,
        (_, Some(status)) => Outcome::Exit(status),
        (Outcome::PowerOff, None) => Outcome::Crash(Crash::EarlyPowerOff),
        (Outcome::Reset, None) => Outcome::Crash(Crash::EarlyReset),
        (outcome, None) => outcome,
    }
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
fn attach(
    session: Session,
    machine: &mut Machine,
    remote: Arc<OnceLock<Remote>>,
) -> Result<session::Running, Error> {
    for share in session.shares() {
        let access = if share.writable { Access::ReadWrite } else { Access::ReadOnly };
        machine.pci().add_file_system(FileSystem::new(share.tag, &share.path, access)?)?;
    }
    let switch = machine.switch();
    // The session knows why it gives up, and its word counts for more than this outcome.
    let give_up = move || switch.end(Outcome::Exit(status::FAILURE));
    let (running, socket) = session.start(give_up, move |phase| remote.wait().set_phase(phase))?;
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
        Outcome::Complaint(complaint) => {
            tail.show();
            text::report(&format!("--fail-on fired: {complaint}"));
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
