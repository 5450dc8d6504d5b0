//! What the observers of a machine's vCPUs share.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::{Duration, Instant};

use flow::ledger::Ledger;
use parking_lot::Mutex;
use pt::encoder::{Clock, Config};
use serde::Serialize;

use crate::catalogue::Catalogue;
use crate::code::HostFiles;
use crate::destination::{Destination, Directory, Ending, LocalDestination};
use crate::flight::{CRASH_FUNCTIONS, Flight};
use crate::guest::{KnownKernel, Ram};
use crate::output::{Buffering, Output, Streams};
use crate::perf_data::{Description, PerfDirectory};
use crate::plan::{Format, OnFull, Plan, RecordPlan, SamplePlan};
use crate::recorder::Recording;
use crate::wire::Client;
use crate::{Error, report};

/// Each PSB lets another thread decode, and costs some fifty bytes.
const RECORDING_PSB_PERIOD: usize = 16 << 10;
const SAMPLE_PSB_PERIOD: usize = SamplePlan::MIN_SIZE / 2;

/// How many bytes of samples may wait to be written.
const SAMPLE_BUFFER: usize = 32 << 20;

/// How long after its duration a recording of a guest that has been idle since is ended.
const IDLE_GRACE: Duration = Duration::from_secs(1);

/// Is called on each thread that writes a recording, with the directory that it needs.
pub type Confine = Arc<dyn Fn(Option<&Path>) -> io::Result<()> + Send + Sync>;

/// What is observed.
#[derive(Clone)]
pub struct Machine {
    /// Its memory.
    pub ram: Arc<dyn Ram>,
    /// The number of its vCPUs.
    pub cpus: u8,
    /// The clocks of its trace.
    pub clock: Clock,
    /// The rate of its TSC.
    pub tsc_hz: u64,
    /// The host's directories that it sees, each as a file system of its own.
    pub shares: Vec<PathBuf>,
    /// Where loss is noted.
    pub ledger: Ledger,
    /// What earlier observatories have found in it.
    pub kernel: KnownKernel,
    /// Limits what the writers can do.
    pub confine: Confine,
    /// Tells the user what a recording will lack.
    pub warn: fn(&str),
}

/// How far the guest has come with its command. One without a command is always at it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Phase {
    Before,
    During,
    After,
}

/// The figures of one sampler.
#[derive(Clone, Debug, Serialize)]
pub struct SamplerStats {
    /// Its event.
    pub event: String,
    /// How many samples it took.
    pub samples: u64,
    /// How many more were due.
    pub lost: u64,
    /// The number of the tracer that it takes its trace from, which others may share.
    pub tracer: Option<usize>,
}

pub(crate) struct Sampler {
    pub plan: SamplePlan,
    pub tracer: Option<usize>,
    pub samples: AtomicU64,
    pub lost: AtomicU64,
}

/// Everything that observes one machine.
pub struct Observatory {
    pub(crate) machine: Machine,
    pub(crate) catalogue: Mutex<Catalogue>,
    pub(crate) recording: Option<Arc<Recording>>,
    pub(crate) flight: Option<Flight>,
    pub(crate) samplers: Vec<Sampler>,
    /// The settings and the size of each ring that samplers take from.
    pub(crate) tracers: Vec<(Config, usize)>,
    pub(crate) sample_output: Option<Output>,
    /// Changes whenever observers must look at what is wanted of them.
    pub(crate) generation: AtomicU64,
    /// How many times the guest has started another kernel.
    pub(crate) reboots: AtomicU64,
    /// Its recording and its samples end there.
    pub(crate) has_outlived_kernel: AtomicBool,
    phase: AtomicU8,
    is_discarded: AtomicBool,
    failure: Mutex<Option<Error>>,
    /// When a recording was first seen to be under way.
    seen_running: Mutex<Option<Instant>>,
}

impl Observatory {
    /// Creates the files, so that a bad path costs no run.
    pub fn new(plan: Plan, machine: Machine, phase: Phase) -> Result<Arc<Self>, Error> {
        let start = |record: RecordPlan| {
            start_recording(Directory::begin(destination(&plan, &record.path))?, record, &machine)
        };
        let recording = plan.record.clone().map(start).transpose()?;
        Self::with(recording, plan, machine, phase)
    }

    /// One that sends `preamble` and then a recording to `socket`, for [`receive`](crate::receive).
    /// No vCPU ever waits for it.
    pub fn streaming(
        plan: RecordPlan,
        socket: UnixStream,
        preamble: &[u8],
        machine: Machine,
        phase: Phase,
    ) -> Result<Arc<Self>, Error> {
        let plan = RecordPlan { on_full: OnFull::Drop, format: Format::Perf, ..plan };
        let client = Client::new(socket, preamble, &machine, &plan.settings);
        let client = client.map_err(Error::file("write the recording", &plan.path))?;
        let output = Output::start(client, &plan.path, plan.buffering(), &machine)?;
        Self::with(Some(recording(plan, output, &machine)), Plan::default(), machine, phase)
    }

    fn with(
        recording: Option<Arc<Recording>>,
        plan: Plan,
        machine: Machine,
        phase: Phase,
    ) -> Result<Arc<Self>, Error> {
        let flight = plan.flight.clone().map(|flight| {
            let period = (flight.size / 16).min(RECORDING_PSB_PERIOD);
            let config = flight.settings.config(machine.clock, period);
            let (destination, description) = (
                destination(&plan, &flight.path),
                Description::new(&machine, Some(config), Vec::new()),
            );
            Flight::new(flight, config, destination, description)
        });
        let (samplers, tracers) = share_tracers(&plan.samplers, machine.clock);
        let sample_output = (!samplers.is_empty()).then(|| {
            let directory = Directory::begin(destination(&plan, &plan.sample_file))?;
            let path = directory.path.clone();
            let description =
                Description::new(&machine, tracers.first().map(|it| it.0), plan.samplers);
            let sink = PerfDirectory::create(directory, description)
                .map_err(Error::file("write in", &path))?;
            let buffering =
                Buffering { capacity: SAMPLE_BUFFER, rate: None, on_full: OnFull::Drop };
            Output::start(sink, &path, buffering, &machine)
        });
        let (flight, sample_output) = (flight.transpose()?, sample_output.transpose()?);
        let with_code = recording.clone().filter(|it| it.plan.format == Format::Perf);
        let copies_files = flight.is_some()
            || sample_output.is_some()
            || with_code.as_ref().is_some_and(|it| it.output.may_be_waited_for());
        let host_files = machine.shares.first().filter(|_| copies_files).map(|share| {
            HostFiles::start(&machine).map_err(Error::file("start a thread for", share))
        });
        let (host_files, history) = (host_files.transpose()?, flight.as_ref().map(Flight::history));
        let catalogue =
            Catalogue::new(&machine, host_files, history, with_code, sample_output.clone());
        Ok(Arc::new(Self {
            catalogue: catalogue.into(),
            machine,
            recording,
            flight,
            samplers,
            tracers,
            sample_output,
            generation: 1.into(),
            reboots: 0.into(),
            has_outlived_kernel: false.into(),
            phase: (phase as u8).into(),
            is_discarded: false.into(),
            failure: Mutex::default(),
            seen_running: Mutex::default(),
        }))
    }

    /// Every vCPU must then be made to [refresh](crate::Observer::refresh) its observer.
    pub fn set_phase(&self, phase: Phase) {
        self.phase.store(phase as u8, SeqCst);
        self.generation.fetch_add(1, SeqCst);
    }

    pub(crate) fn covers(&self, from_boot: bool) -> bool {
        (from_boot || self.phase.load(SeqCst) == Phase::During as u8)
            && !self.has_outlived_kernel.load(SeqCst)
    }

    /// Hears that the guest has started another kernel, or the same at another address.
    pub(crate) fn note_reboot(&self) {
        let has_kernel = |it: &Arc<Recording>| it.plan.format == Format::Perf && it.config.kernel;
        if self.sample_output.is_some() || self.recording.as_ref().is_some_and(has_kernel) {
            self.has_outlived_kernel.store(true, SeqCst);
            self.fail(Error::Rebooted);
        }
        self.reboots.fetch_add(1, SeqCst);
        self.generation.fetch_add(1, SeqCst);
    }

    /// Says that the command could not be started, so that its recordings replace no earlier ones.
    pub fn discard(&self) {
        self.is_discarded.store(true, SeqCst);
    }

    /// That of a recording that began with the boot, or with the command.
    fn ending(&self, from_boot: bool) -> Ending {
        let has_begun = from_boot || self.phase.load(SeqCst) != Phase::Before as u8;
        if has_begun && !self.is_discarded.load(SeqCst) {
            Ending::Complete
        } else {
            Ending::Discarded
        }
    }

    /// Writes the flight recorder's rings out, unless it has written those of a crash.
    pub fn dump(&self) -> Result<(), Error> {
        self.flight.iter().try_for_each(|flight| flight.dump(&self.catalogue, self.ending(true)))
    }

    /// Writes out what a crash has left. Is to be called several times a second, by no vCPU.
    /// Says whether a recording has reached its limit or failed, so that it is time to finish.
    pub fn tend(&self) -> bool {
        if self.flight.as_ref().is_some_and(Flight::is_due) {
            self.dump().unwrap_or_else(|error| self.fail(error));
        }
        if self.has_outlived_kernel.load(SeqCst) || self.outputs().any(Output::has_failed) {
            return true;
        }
        self.recording.as_ref().is_some_and(|it| {
            let is_running = it.began.load(Relaxed) != u64::MAX;
            let age = is_running
                .then(|| self.seen_running.lock().get_or_insert_with(Instant::now).elapsed());
            let is_late = age
                .zip(it.plan.duration)
                .is_some_and(|(age, limit)| age.saturating_sub(limit) > IDLE_GRACE);
            is_late || it.is_over.load(Relaxed)
        })
    }

    fn fail(&self, error: Error) {
        self.failure.lock().get_or_insert(error);
    }

    /// If the flight recorder has caught a crash: the functions that were running, innermost last.
    pub fn last_functions(&self) -> Option<Vec<String>> {
        let flight = self.flight.as_ref()?;
        let stack = report::last_functions(&flight.plan.path, flight.crashed()?).ok()?;
        // The host's PT shows a crash only some instructions after it began.
        Some(stack.into_iter().take_while(|it| !CRASH_FUNCTIONS.contains(&it.as_str())).collect())
    }

    fn outputs(&self) -> impl Iterator<Item = &Output> {
        self.recording.iter().map(|it| &it.output).chain(&self.sample_output)
    }

    /// Says that the run is ending, so that no vCPU waits for a limit on the rate.
    pub fn hurry(&self) {
        self.outputs().for_each(Output::hurry);
    }

    /// Completes every file. The observers should have [finished](crate::Observer::finish).
    pub fn finish(&self) -> Result<(), Error> {
        self.dump().unwrap_or_else(|error| self.fail(error));
        let recording = self.recording.iter().map(|it| (&it.output, it.plan.from_boot));
        let samples_from_boot = self.samplers.iter().any(|it| it.plan.from_boot);
        for (output, from_boot) in
            recording.chain(self.sample_output.iter().zip([samples_from_boot]))
        {
            output.close(self.ending(from_boot)).unwrap_or_else(|error| self.fail(error));
        }
        self.failure.lock().take().map_or(Ok(()), Err)
    }

    /// The figures so far.
    pub fn sampler_stats(&self) -> Vec<SamplerStats> {
        let stats = |it: &Sampler| SamplerStats {
            event: it.plan.name.clone(),
            samples: it.samples.load(Relaxed),
            lost: it.lost.load(Relaxed),
            tracer: it.tracer,
        };
        self.samplers.iter().map(stats).collect()
    }
}

fn destination(plan: &Plan, path: &Path) -> Arc<dyn Destination> {
    match &plan.client {
        Some(client) => client.clone(),
        None => Arc::new(LocalDestination::new(path)),
    }
}

fn start_recording(
    directory: Directory,
    plan: RecordPlan,
    machine: &Machine,
) -> Result<Arc<Recording>, Error> {
    let (path, config) =
        (directory.path.clone(), plan.settings.config(machine.clock, RECORDING_PSB_PERIOD));
    let (buffering, failed) = (plan.buffering(), Error::file("write in", &path));
    let output = match plan.format {
        Format::Perf => {
            let mut description = Description::new(machine, Some(config), Vec::new());
            description.omits_unused_symbols |= plan.max_size.is_some();
            let sink = PerfDirectory::create(directory, description);
            Output::start(sink.map_err(failed)?, &path, buffering, machine)
        }
        format => {
            let sink = Streams::create(
                directory,
                machine.cpus,
                if format == Format::Raw { "pt" } else { "txt" },
            );
            Output::start(sink.map_err(failed)?, &path, buffering, machine)
        }
    }?;
    Ok(recording(plan, output, machine))
}

fn recording(mut plan: RecordPlan, output: Output, machine: &Machine) -> Arc<Recording> {
    let config = plan.settings.config(machine.clock, RECORDING_PSB_PERIOD);
    let reserve = plan.max_size.map(|size| size / Recording::RESERVE / u64::from(machine.cpus));
    plan.watermark = plan.watermark.min(reserve.map_or(usize::MAX, |it| it as usize));
    let duration =
        plan.duration.map_or(u64::MAX, |it| (it.as_secs_f64() * machine.tsc_hz as f64) as u64);
    let (trace_size, size, is_over) = Default::default();
    let (patience, began) = (machine.tsc_hz / 10, u64::MAX.into());
    Arc::new(Recording {
        plan,
        config,
        output,
        patience,
        duration,
        began,
        trace_size,
        size,
        is_over,
    })
}

/// Samplers with equal settings share a ring, which is as large as the largest needs.
fn share_tracers(plans: &[SamplePlan], clock: Clock) -> (Vec<Sampler>, Vec<(Config, usize)>) {
    let mut tracers: Vec<(Config, usize)> = Vec::new();
    let mut sampler = |plan: &SamplePlan| {
        let tracer = (plan.size > 0).then(|| {
            let config = plan.settings.config(clock, SAMPLE_PSB_PERIOD);
            let tracer = tracers.iter().position(|it| it.0 == config).unwrap_or(tracers.len());
            tracers.resize(tracers.len().max(tracer + 1), (config, 0));
            tracers[tracer].1 = tracers[tracer].1.max(plan.size);
            tracer
        });
        Sampler { plan: plan.clone(), tracer, samples: 0.into(), lost: 0.into() }
    };
    (plans.iter().map(&mut sampler).collect(), tracers)
}
