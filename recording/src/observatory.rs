//! What the observers of a machine's vCPUs share.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pt::encoder::{Clock, Config};
use pt::ledger::Ledger;
use serde::Serialize;
use sync::lock;

use crate::catalogue::Catalogue;
use crate::flight::{CRASH_FUNCTIONS, Flight};
use crate::guest::{KnownKernel, Ram};
use crate::output::{Directory, Output, Streams};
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
    phase: AtomicU8,
    failure: Mutex<Option<Error>>,
    /// When a recording was first seen to be under way.
    seen_running: Mutex<Option<Instant>>,
}

impl Observatory {
    /// Creates the files, so that a bad path costs no run.
    pub fn new(plan: Plan, machine: Machine, phase: Phase) -> Result<Arc<Self>, Error> {
        let recording =
            plan.record.clone().map(|plan| start_recording(plan, &machine)).transpose()?;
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
        let output = Output::start(client, &plan.path, plan.buffer, plan.rate, &machine)?;
        Self::with(Some(recording(plan, output, &machine)), Plan::default(), machine, phase)
    }

    fn with(
        recording: Option<Arc<Recording>>,
        plan: Plan,
        machine: Machine,
        phase: Phase,
    ) -> Result<Arc<Self>, Error> {
        let flight = plan.flight.map(|plan| {
            let config =
                plan.settings.config(machine.clock, (plan.size / 16).min(RECORDING_PSB_PERIOD));
            Flight::new(plan, config, Description::new(&machine, Some(config), Vec::new()))
        });
        let (samplers, tracers) = share_tracers(&plan.samplers, machine.clock);
        let sample_output = (!samplers.is_empty()).then(|| {
            let directory = Directory::make(&plan.sample_file)?;
            let path = directory.path.clone();
            let description =
                Description::new(&machine, tracers.first().map(|it| it.0), plan.samplers);
            let sink = PerfDirectory::create(directory, description)
                .map_err(Error::file("write in", &path))?;
            Output::start(sink, &path, SAMPLE_BUFFER, None, &machine)
        });
        let (flight, sample_output) = (flight.transpose()?, sample_output.transpose()?);
        let with_code =
            recording.iter().filter(|it| it.plan.format == Format::Perf).map(|it| &it.output);
        let outputs = with_code.chain(&sample_output).cloned().collect();
        Ok(Arc::new(Self {
            catalogue: Catalogue::new(&machine, flight.is_some(), outputs).into(),
            machine,
            recording,
            flight,
            samplers,
            tracers,
            sample_output,
            generation: 1.into(),
            phase: (phase as u8).into(),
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
        from_boot || self.phase.load(SeqCst) == Phase::During as u8
    }

    /// Writes the flight recorder's rings out, unless it has written those of a crash.
    pub fn dump(&self) -> Result<(), Error> {
        self.flight.iter().try_for_each(|flight| flight.dump(&self.catalogue))
    }

    /// Writes out what a crash has left. Is to be called several times a second, by no vCPU.
    /// Says whether a recording has reached its limit or failed, so that it is time to finish.
    pub fn tend(&self) -> bool {
        if self.flight.as_ref().is_some_and(Flight::is_due) {
            self.dump().unwrap_or_else(|error| self.fail(error));
        }
        self.recording.as_ref().is_some_and(|it| {
            let is_running = it.began.load(Relaxed) != u64::MAX;
            let age = is_running
                .then(|| lock(&self.seen_running).get_or_insert_with(Instant::now).elapsed());
            let is_late = age
                .zip(it.plan.duration)
                .is_some_and(|(age, limit)| age.saturating_sub(limit) > IDLE_GRACE);
            is_late || it.is_over.load(Relaxed) || it.output.has_failed()
        })
    }

    fn fail(&self, error: Error) {
        lock(&self.failure).get_or_insert(error);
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
        self.outputs().filter_map(|output| output.close().err()).for_each(|error| self.fail(error));
        lock(&self.failure).take().map_or(Ok(()), Err)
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

fn start_recording(plan: RecordPlan, machine: &Machine) -> Result<Arc<Recording>, Error> {
    let directory = Directory::make(&plan.path)?;
    let (path, config) =
        (directory.path.clone(), plan.settings.config(machine.clock, RECORDING_PSB_PERIOD));
    let (buffer, rate, failed) = (plan.buffer, plan.rate, Error::file("write in", &path));
    let output = match plan.format {
        Format::Perf => {
            let sink = PerfDirectory::create(
                directory,
                Description::new(machine, Some(config), Vec::new()),
            );
            Output::start(sink.map_err(failed)?, &path, buffer, rate, machine)
        }
        format => {
            let sink = Streams::create(
                directory,
                machine.cpus,
                if format == Format::Raw { "pt" } else { "txt" },
            );
            Output::start(sink.map_err(failed)?, &path, buffer, rate, machine)
        }
    }?;
    Ok(recording(plan, output, machine))
}

fn recording(mut plan: RecordPlan, output: Output, machine: &Machine) -> Arc<Recording> {
    let config = plan.settings.config(machine.clock, RECORDING_PSB_PERIOD);
    plan.watermark =
        plan.watermark.min(plan.max_size.map_or(usize::MAX, |size| size as usize / 16));
    let duration =
        plan.duration.map_or(u64::MAX, |it| (it.as_secs_f64() * machine.tsc_hz as f64) as u64);
    let (size, is_over) = Default::default();
    let (patience, began) = (machine.tsc_hz / 10, u64::MAX.into());
    Arc::new(Recording { plan, config, output, patience, duration, began, size, is_over })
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
