//! `ptvmm run`.

mod accelerator;
mod boot;
mod equipment;
mod reach;
mod uses;

use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use images::{Cache, KernelChoice};
use libc::{SIGINT, SIGTERM, SIGUSR1};

use self::boot::boot;
use self::equipment::Equipment;
use self::reach::reach;
use crate::api::Listeners;
use crate::cli::{CpuChoice, LogFormat, OnReboot, RunOptions, TraceSource};
use crate::devices::console::{Console, Tail, Terminal};
use crate::error::Error;
use crate::machine::{Kind, Machine, Remote, describe_profiles};
use crate::sandbox::Sandbox;
use crate::session::{self, Mounts, Requests, Session};
use crate::stats::StatsFile;
use crate::steward::Steward;
use crate::switch::{Crash, Outcome};
use crate::{status, text};

/// How many functions the message about a crash names.
const LAST_FUNCTIONS: usize = 16;

/// Runs a guest, and gives the status to exit with.
pub fn run(options: &RunOptions) -> Result<u8, Error> {
    let CpuChoice::Processor(processor) = options.cpu else {
        let listed = io::stdout().write_all(describe_profiles().as_bytes());
        return listed.map(|()| 0).map_err(Error::host("list the profiles"));
    };
    if options.service.log_format == LogFormat::Json {
        text::log_as_json();
    }
    let orders = options.observation.orders()?;
    let processor = if options.trace_source == TraceSource::Host {
        processor.for_host_source()
    } else {
        processor
    };
    let mut machine = Machine::new(options.memory, options.cpus, processor)?;
    accelerator::choose(&mut machine, options)?;
    let cache = Cache::for_user()?;
    let image =
        cache.kernel(&options.kernel.clone().map_or(KernelChoice::Default, KernelChoice::from))?;
    let (boot, terminal) = boot(options, &image, machine.has_vmx())?;
    let (has_command, has_disk) =
        (terminal == Terminal::Elsewhere, !options.equipment.disk.is_empty());
    machine.trial = options.trial.plan();
    machine.restarts = options.on_reboot.map_or(has_disk, |it| it == OnReboot::Restart);
    if machine.restarts && has_command {
        return Err(Error::Usage("a shell does not survive a reboot; give --disk or --initramfs"));
    }
    if !options.overlay.is_empty() && !has_command {
        return Err(Error::Usage("--overlay needs a Linux guest that sees this machine's files"));
    }
    let perf = options.perf.clone().or_else(|| image.perf());
    uses::check(options, &orders, &image, perf.as_deref())?;

    // What another run may hold comes first, so that a second start spoils none of its files.
    let mut listeners = Listeners::bind(&options.service)?;
    let mounts = has_command.then(|| Mounts::new(&image, &options.overlay, &cache)).transpose()?;
    let session = mounts.map(|it| Session::new(&options.command, it, perf.as_deref(), &cache));
    let mut session = session.transpose()?;
    let equipment = Equipment::install(&options.equipment, session.as_mut(), &mut machine, &cache)?;
    let stats_file = options.stats.as_deref().map(StatsFile::create).transpose()?;
    let is_service = has_disk || options.service.api_socket.is_some();
    let console = console(options, terminal, is_service, &machine)?;
    let tail = console.tail();

    // No thread has started yet, so all inherit the signal mask and the sandbox.
    let has_flight_recorder = orders.iter().any(|it| it.kind() == Kind::FlightRecorder);
    let signals =
        [(SIGUSR1, is_service || has_flight_recorder), (SIGTERM, is_service), (SIGINT, has_disk)];
    let signals: Vec<_> = signals.into_iter().filter(|it| it.1).map(|it| it.0).collect();
    let requests = Requests::intercept(&signals).map_err(Error::host("watch for signals"))?;
    if options.service.sandbox {
        machine.sandbox = Sandbox::enter(&reach(options, &orders, &equipment)?)?;
    }
    let (needs_steward, layers) =
        (!orders.is_empty() || is_service || listeners.has_any(), machine.sandbox.layers());
    (machine.orders, machine.has_command) = (orders, has_command);

    // The terminal's signal handlers come first, so that the software CPU's can pass on to them.
    let remote = Arc::new(OnceLock::<Remote>::new());
    let session =
        session.map(|session| attach(session, &mut machine, remote.clone())).transpose()?;
    let raw_mode = (!has_command).then(|| {
        let (remote, switch) = (remote.clone(), machine.switch());
        let quit = move |status| switch.end(Outcome::Exit(status));
        session::relay_stdin(move |bytes| remote.wait().devices().serial.receive(bytes), quit)
    });
    let raw_mode = raw_mode.transpose()?;
    let running = machine.start(boot, console)?;
    let remote = remote.get_or_init(|| running.remote.clone());
    if needs_steward {
        let grace = (!has_command).then_some(options.service.shutdown_timeout);
        let steward = Steward::start(remote.clone(), grace, layers)?;
        listeners.serve(&steward)?;
        requests
            .serve(move |signal| steward.on_signal(signal))
            .map_err(Error::host("watch for signals"))?;
    }
    tracing::info!(cpus = options.cpus, memory_bytes = options.memory, "guest started");

    let (outcome, stats) = running.wait(options.timeout);
    drop(raw_mode);
    let outcome = match session {
        Some(session) => session.finish().map(|status| with_command(outcome, status))?,
        None => outcome,
    };
    stats.accounts.summary().inspect(|summary| text::report(summary));
    remote.ambush_summary().iter().for_each(|line| text::report(line));
    let written = stats_file.map_or(Ok(()), |file| file.write(&stats));
    let written = equipment.finish().and(written);
    let status = conclude(outcome, &tail, options);
    if let Some(functions) =
        remote.observations().running().iter().find_map(|it| it.observatory.last_functions())
    {
        let last = &functions[functions.len().saturating_sub(LAST_FUNCTIONS)..];
        let path = if last.is_empty() { "an unknown place".into() } else { last.join(" > ") };
        text::report(&format!("the flight recording ends in {path}"));
    }
    tracing::info!(status = status.as_ref().map_or(status::FAILURE, |&it| it), "guest ended");
    status.and_then(|status| written.map(|()| status))
}

fn console(
    options: &RunOptions,
    terminal: Terminal,
    is_service: bool,
    machine: &Machine,
) -> Result<Console, Error> {
    let mut console = Console::new(terminal, options.verbose, machine.switch());
    options.console.iter().try_for_each(|path| console.copy_to(path))?;
    console.fail_on = options.trial.fail_on();
    if is_service {
        console.ration();
    }
    Ok(console)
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

/// Gives the machine the port that `session` needs, and hands stdio over to it.
fn attach(
    session: Session,
    machine: &mut Machine,
    remote: Arc<OnceLock<Remote>>,
) -> Result<session::Running, Error> {
    let switch = machine.switch();
    // The session knows why it gives up, and its word counts for more than this outcome.
    let give_up = move || switch.end(Outcome::Exit(status::FAILURE));
    let (running, socket) =
        session.start(give_up, move |phase| remote.wait().observations().set_phase(phase))?;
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
        Outcome::ForcedOff => {
            let limit = humantime::format_duration(options.service.shutdown_timeout);
            text::report(&format!(
                "the guest did not obey its power button in {limit}, and was switched off"
            ));
            Ok(status::TIMEOUT)
        }
        Outcome::Failed(error) => Err(error),
    }
}
