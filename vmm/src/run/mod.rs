//! `ptvmm run`.

mod accelerator;
mod boot;
mod ending;
mod equipment;
mod reach;
mod signals;
mod uses;

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use images::{Cache, KernelChoice};
use recording::Phase;

use self::boot::boot;
use self::ending::{Ended, Status};
use self::equipment::Equipment;
use self::reach::reach;
use crate::api::Listeners;
use crate::cli::{CpuChoice, LogFormat, OnReboot, RunOptions, TraceSource};
use crate::devices::console::{self, Console, Terminal};
use crate::error::Error;
use crate::machine::{Kind, Machine, Processor, Remote, describe_profiles};
use crate::output_file::OutputFile;
use crate::sandbox::Sandbox;
use crate::session::{self, Inherited, Mounts, Progress, Requests, Session};
use crate::shutdown::{Guest, Shutdown, Stopper};
use crate::steward::Steward;
use crate::text;

/// Runs a guest, and gives the status to exit with.
pub fn run(options: &RunOptions) -> Result<u8, Error> {
    let CpuChoice::Processor(processor) = options.cpu else {
        let listed = io::stdout().write_all(describe_profiles().as_bytes());
        return listed.map(|()| 0).map_err(Error::host("list the profiles"));
    };
    if options.service.log_format == LogFormat::Json {
        text::log_as_json();
    }
    match run_guest(options, processor)? {
        Status::Code(status) => Ok(status),
        Status::Signal(signal) => session::die_of(signal),
    }
}

fn run_guest(options: &RunOptions, processor: Processor) -> Result<Status, Error> {
    let inherited = Inherited::take().map_err(Error::host("list the inherited descriptors"))?;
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
    uses::check(options, &orders, &image, perf.as_deref(), has_command.then_some(&inherited))?;

    // What another run may hold comes first, so that a second start spoils none of its files.
    let mut listeners = Listeners::bind(&options.service)?;
    let mounts = has_command.then(|| Mounts::new(&image, &options.overlay, &cache)).transpose()?;
    // Without a command they stay open too, since a lock may depend on one.
    let mut inherited = Some(inherited);
    let both = mounts.and_then(|mounts| Some((mounts, inherited.take()?)));
    let session =
        both.map(|it| Session::new(&options.command, it.0, it.1, perf.as_deref(), &cache));
    let mut session = session.transpose()?;
    let equipment = Equipment::install(&options.equipment, session.as_mut(), &mut machine, &cache)?;
    let open =
        |action, path: &Option<PathBuf>| path.as_deref().map(|it| OutputFile::open(action, it));
    let stats_file = open("write the statistics to", &options.stats).transpose()?;
    let mut console_file = open(console::WRITE, &options.console).transpose()?;
    let is_service = has_disk || options.service.api_socket.is_some();

    // No thread has started yet, so all inherit the signal mask and the sandbox.
    let requests = Requests::intercept().map_err(Error::host("watch for signals"))?;
    if options.service.sandbox {
        machine.sandbox = Sandbox::enter(&reach(options, &orders, &equipment)?)?;
    }
    let console = console(options, terminal, console_file.as_mut(), is_service, &machine)?;
    let tail = console.tail();
    let may_dump = is_service || orders.iter().any(|it| it.kind() == Kind::FlightRecorder);
    let (needs_steward, layers) =
        (!orders.is_empty() || is_service || listeners.has_any(), machine.sandbox.layers());
    (machine.orders, machine.has_command) = (orders, has_command);

    // The terminal's signal handlers come first, so that the software CPU's can pass on to them.
    let remote = Arc::new(OnceLock::<Remote>::new());
    let (stopper, stops) = Stopper::new(machine.switch());
    let program = session.as_ref().map(Session::program);
    let session =
        session.map(|it| attach(it, &mut machine, &stopper, remote.clone())).transpose()?;
    let raw_mode = (!has_command).then(|| {
        let remote = remote.clone();
        session::relay_stdin(move |bytes| remote.wait().devices().serial.receive(bytes), &stopper)
    });
    let raw_mode = raw_mode.transpose()?;
    let running = machine.start(boot, console)?;
    let remote = remote.get_or_init(|| running.remote.clone());
    let command = session.as_ref().map(|it| it.control.clone());
    let guest = command.clone().map_or_else(|| system(options, is_service), Guest::Command);
    Shutdown::start((stopper.clone(), stops), remote.clone(), guest, options.timeout)?;
    let handler = signals::handler(stopper.clone(), command, may_dump.then(|| remote.clone()));
    requests.serve(handler).map_err(Error::host("watch for signals"))?;
    if needs_steward {
        listeners.serve(&Steward::start(remote.clone(), stopper.clone(), layers)?)?;
    }
    tracing::info!(cpus = options.cpus, memory_bytes = options.memory, "guest started");

    let (outcome, stats) = running.wait();
    drop(raw_mode);
    let command = session.map(session::Running::finish);
    let finished = [
        stats_file.map_or(Ok(()), |file| file.replace(stats.to_json().as_bytes())),
        // The log of a service is its operator's to delete.
        console_file.filter(|_| has_command).map_or(Ok(()), OutputFile::restore_log),
        equipment.finish(),
    ];
    drop(listeners);
    stopper.set_outputs_complete();

    stats.accounts.summary().inspect(|summary| text::report(summary));
    remote.ambush_summary().iter().for_each(|line| text::report(line));
    let ended =
        Ended { outcome, cause: stopper.cause(), command: program.zip(command), is_service };
    ended.conclude(options, remote, &tail, finished)
}

fn system(options: &RunOptions, is_service: bool) -> Guest {
    let mut volumes = options.equipment.disk.iter().chain(&options.equipment.share);
    let has_storage = volumes.any(|it| !it.is_read_only);
    Guest::System { limit: options.service.shutdown_timeout, is_service, has_storage }
}

fn console(
    options: &RunOptions,
    terminal: Terminal,
    file: Option<&mut OutputFile>,
    is_service: bool,
    machine: &Machine,
) -> Result<Console, Error> {
    let mut console = Console::new(terminal, options.verbose, machine.switch());
    if let Some((path, file)) = options.console.as_ref().zip(file) {
        console.copy_to(path, file.start_log()?);
    }
    console.fail_on = options.trial.fail_on();
    if is_service {
        console.ration();
    }
    Ok(console)
}

/// Gives the machine the port that `session` needs, and hands stdio over to it.
fn attach(
    session: Session,
    machine: &mut Machine,
    stopper: &Stopper,
    remote: Arc<OnceLock<Remote>>,
) -> Result<session::Running, Error> {
    let (running, socket) = session.start(stopper, move |progress| {
        let observations = remote.wait().observations();
        match progress {
            Progress::Starting => observations.set_phase(Phase::During),
            Progress::NotStarted => observations.discard(),
            Progress::Ended => observations.set_phase(Phase::After),
        }
    })?;
    let mut console = virtio::Console::new();
    console.add_port(session::PORT, socket)?;
    machine.pci().add_console(console)?;
    Ok(running)
}
