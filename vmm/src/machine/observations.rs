//! What the host observes of a machine. Observations may start and stop while it runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use recording::{
    ClientDestination, FlightPlan, Observatory, Phase, Plan, RecordPlan, SamplePlan, SamplerStats,
};
use serde::Serialize;

use super::placement::Placement;
use super::triggers::Trigger;
use crate::error::Error;
use crate::text;
use crate::wait::wait_until;

/// How long a vCPU may take to notice a change. It takes longer only when it is stuck in a write to the host.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Record,
    Sample,
    FlightRecorder,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Record, Self::Sample, Self::FlightRecorder];

    /// As in its flag and its routes.
    pub fn name(self) -> &'static str {
        ["record", "sample", "flight-recorder"][self as usize]
    }
}

/// What one flag or one request asks for.
pub enum Order {
    Record(RecordPlan),
    /// A recording for a client, which first gets the bytes.
    Stream(RecordPlan, std::os::unix::net::UnixStream, &'static [u8]),
    Sample(PathBuf, Vec<(SamplePlan, Trigger)>),
    FlightRecorder(FlightPlan),
}

impl Order {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Record(_) | Self::Stream(..) => Kind::Record,
            Self::Sample(..) => Kind::Sample,
            Self::FlightRecorder(_) => Kind::FlightRecorder,
        }
    }

    pub fn file(&self) -> Option<PathBuf> {
        let (Self::Record(RecordPlan { path, .. })
        | Self::Sample(path, _)
        | Self::FlightRecorder(FlightPlan { path, .. })) = self
        else {
            return None;
        };
        std::path::absolute(path).ok().map(|path| path.components().collect())
    }
}

pub struct Observation {
    pub kind: Kind,
    /// Absent for a stream.
    pub file: Option<PathBuf>,
    pub observatory: Arc<Observatory>,
    pub triggers: Vec<Trigger>,
    /// The command line asked for it, so it follows the command, and its failure is the run's.
    pub is_vital: bool,
    /// Why a vCPU has left it.
    pub failure: Mutex<Option<Error>>,
}

/// What is left of those that have ended.
#[derive(Default)]
struct Past {
    last_samplers: Vec<SamplerStats>,
    /// Taken and lost.
    samples: [u64; 2],
    vital_failure: Option<Error>,
    last_failure: Option<String>,
}

pub struct Observations {
    machine: recording::Machine,
    placement: Arc<Placement>,
    uses_kvm: bool,
    running: Mutex<Vec<Arc<Observation>>>,
    /// Changes with that list. Each vCPU says which it has caught up with.
    generation: AtomicU64,
    followed: Vec<AtomicU64>,
    /// Held for a whole start or stop.
    changing: Mutex<()>,
    past: Mutex<Past>,
}

impl Observations {
    pub fn new(machine: recording::Machine, placement: Arc<Placement>, uses_kvm: bool) -> Self {
        let followed = (0..machine.cpus).map(|_| 0.into()).collect();
        let (running, generation, changing, past) = Default::default();
        Self { machine, placement, uses_kvm, running, generation, followed, changing, past }
    }

    #[inline]
    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    /// A vCPU has the observers that it should have in `generation`.
    pub(super) fn acknowledge(&self, vcpu: u8, generation: u64) {
        self.followed[usize::from(vcpu)].store(generation, SeqCst);
    }

    pub fn running(&self) -> Vec<Arc<Observation>> {
        self.running.lock().clone()
    }

    /// Adds one from the command line, before any vCPU runs.
    pub(super) fn add_vital(&self, order: Order, phase: Phase) -> Result<(), Error> {
        let observation = self.prepare(order, None, phase, true)?;
        self.running.lock().push(observation);
        self.generation.fetch_add(1, SeqCst);
        Ok(())
    }

    /// Once this returns, no vCPU runs an instruction that the observation misses. A `client` makes its files.
    pub fn start(&self, order: Order, client: Option<ClientDestination>) -> Result<(), Error> {
        let _alone = self.changing.lock();
        for other in self.running() {
            if other.kind == order.kind() && other.kind != Kind::Sample {
                return Err(Error::Conflict("one is running already; stop that first"));
            } else if other.file.is_some() && other.file == order.file() {
                return Err(Error::Conflict(
                    "that file is being written; name another, or stop its writer",
                ));
            }
        }
        let observation = self.prepare(order, client, Phase::During, false)?;
        self.running.lock().push(observation.clone());
        self.announce();
        if observation.failure.lock().is_some() {
            return self.end(&observation);
        }
        tracing::info!(
            kind = observation.kind.name(),
            file = observation.file_name(),
            "tracing started"
        );
        Ok(())
    }

    /// Completes the files of those of this kind, and gives them.
    pub fn stop(&self, kind: Kind) -> Result<Vec<Arc<Observation>>, Error> {
        let _alone = self.changing.lock();
        let stopped: Vec<_> = self.running().into_iter().filter(|it| it.kind == kind).collect();
        let results: Vec<_> = stopped.iter().map(|it| self.end(it)).collect();
        results.into_iter().collect::<Result<(), _>>().map(|()| stopped)
    }

    /// Is to be called several times a second. Ends those that have reached their limit, or failed.
    pub fn tend(&self) {
        let _alone = self.changing.lock();
        for observation in self.running() {
            let is_over = observation.observatory.tend() || observation.failure.lock().is_some();
            if is_over && let Err(error) = self.end(&observation) {
                if observation.is_vital {
                    self.past.lock().vital_failure.get_or_insert(error);
                } else {
                    text::report(&error.with_causes());
                }
            }
        }
    }

    fn prepare(
        &self,
        order: Order,
        client: Option<ClientDestination>,
        phase: Phase,
        is_vital: bool,
    ) -> Result<Arc<Observation>, Error> {
        let (kind, file, machine) = (order.kind(), order.file(), self.machine.clone());
        let mut plan = Plan { client: client.map(Arc::new), ..Plan::default() };
        let mut triggers = Vec::new();
        let observatory = match order {
            Order::Stream(plan, socket, preamble) => {
                Observatory::streaming(plan, socket, preamble, machine, phase)
            }
            Order::Record(record) => {
                Observatory::new(Plan { record: Some(record), ..plan }, machine, phase)
            }
            Order::FlightRecorder(flight) => {
                Observatory::new(Plan { flight: Some(flight), ..plan }, machine, phase)
            }
            Order::Sample(sample_file, samplers) => {
                for (sampler, trigger) in samplers {
                    plan.samplers.push(sampler);
                    triggers.push(trigger.tried(self.uses_kvm)?);
                }
                Observatory::new(Plan { sample_file, ..plan }, machine, phase)
            }
        }?;
        Ok(Arc::new(Observation {
            kind,
            file,
            observatory,
            triggers,
            is_vital,
            failure: Mutex::default(),
        }))
    }

    /// Waits for every vCPU to act on a change of the list.
    fn announce(&self) {
        let generation = self.generation.fetch_add(1, SeqCst) + 1;
        self.placement.kick();
        let has_followed = |it: &AtomicU64| it.load(SeqCst) >= generation;
        wait_until(PATIENCE, || self.followed.iter().all(has_followed));
    }

    fn end(&self, observation: &Arc<Observation>) -> Result<(), Error> {
        observation.observatory.hurry();
        self.running.lock().retain(|it| !Arc::ptr_eq(it, observation));
        self.announce();
        let finished = observation.observatory.finish().map_err(Error::from);
        let result = observation.failure.lock().take().map_or(finished, Err);

        let (mut past, samplers) = (self.past.lock(), observation.observatory.sampler_stats());
        past.samples = sum(past.samples, &samplers);
        if !samplers.is_empty() {
            past.last_samplers = samplers;
        }
        if let Err(error) = &result {
            past.last_failure = Some(error.with_causes());
        }
        tracing::info!(
            kind = observation.kind.name(),
            file = observation.file_name(),
            "tracing stopped"
        );
        result
    }

    /// Tells those that follow the command how far that has come.
    pub fn set_phase(&self, phase: Phase) {
        self.running()
            .iter()
            .filter(|it| it.is_vital)
            .for_each(|it| it.observatory.set_phase(phase));
        self.placement.kick();
    }

    /// Says that the command could not be started, so that the recordings of it replace no earlier ones.
    pub fn discard(&self) {
        self.running().iter().filter(|it| it.is_vital).for_each(|it| it.observatory.discard());
    }

    /// Writes the flight recorder out, and gives its file.
    pub fn dump(&self) -> Result<Arc<Observation>, Error> {
        let flight = self.running().into_iter().find(|it| it.kind == Kind::FlightRecorder);
        let flight =
            flight.ok_or(Error::Conflict("no flight recorder is running; start one first"))?;
        Ok(flight.observatory.dump().map(|()| flight)?)
    }

    /// Says that no vCPU will act on a change any more.
    pub(super) fn release_vcpus(&self) {
        self.followed.iter().for_each(|it| it.store(u64::MAX, SeqCst));
    }

    /// Completes every file at the end of the run, and gives the first failure that is the run's.
    pub(super) fn finish(&self) -> Option<Error> {
        let _alone = self.changing.lock();
        let mut vital_failure = self.past.lock().vital_failure.take();
        for observation in self.running() {
            match observation.observatory.finish().map_err(Error::from) {
                Err(error) if observation.is_vital => _ = vital_failure.get_or_insert(error),
                Err(error) => text::report(&error.with_causes()),
                Ok(()) => {}
            }
        }
        vital_failure
    }

    /// Those of the samplers that run, or else of the last that did.
    pub fn sampler_stats(&self) -> Vec<SamplerStats> {
        Some(self.running_samplers())
            .filter(|it| !it.is_empty())
            .unwrap_or_else(|| self.past.lock().last_samplers.clone())
    }

    /// All the samples of the run: taken and lost.
    pub fn samples(&self) -> [u64; 2] {
        let past = self.past.lock().samples;
        sum(past, &self.running_samplers())
    }

    fn running_samplers(&self) -> Vec<SamplerStats> {
        self.running().iter().flat_map(|it| it.observatory.sampler_stats()).collect()
    }

    pub fn last_failure(&self) -> Option<String> {
        self.past.lock().last_failure.clone()
    }
}

impl Observation {
    pub fn file_name(&self) -> Option<String> {
        self.file.as_ref().map(|path| path.to_string_lossy().into())
    }
}

fn sum(start: [u64; 2], samplers: &[SamplerStats]) -> [u64; 2] {
    samplers.iter().fold(start, |[taken, lost], it| [taken + it.samples, lost + it.lost])
}
