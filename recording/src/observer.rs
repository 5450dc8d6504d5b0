//! One vCPU's observer: it hands flow to every consumer on the host, and takes samples.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use pt::encoder::Config;
use pt::flow::{Batch, Demand, Event, Place};
use sync::lock;
use x86::{PAGE_SIZE, VcpuState};

use crate::flight::CRASH_FUNCTIONS;
use crate::guest::{Linux, Task};
use crate::landmarks::{Landmark, Landmarks};
use crate::output::{Item, Sample};
use crate::plan::Format;
use crate::prospector::Prospector;
use crate::recorder::Recorder;
use crate::ring::Ring;
use crate::{Error, Observatory};

/// Added to the page number of its CR3, this is the pid of a process whose own is not known.
const UNKNOWN_PIDS: u32 = 1 << 30;

/// What an observer needs of whatever runs its vCPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wishes {
    /// [`Observer::runs_code`] is to be called for every page of code before it runs.
    pub code: bool,
    /// [`Observer::probe`] is to be called before the instruction at each of these addresses.
    pub probes: Vec<u64>,
    /// The host's PT will not do as the source.
    pub software_cpu: bool,
    /// Whether each sampler is running.
    pub samplers: Vec<bool>,
}

/// The host's consumers, as one vCPU sees them.
pub struct Observer {
    shared: Arc<Observatory>,
    cpu: u8,
    /// That of the observatory at the last refresh, or 0 if another is needed all the same.
    generation: u64,
    demand: Demand,
    follows_tasks: bool,
    recorder: Option<Recorder>,
    /// One for each of the observatory's tracers, while any of its samplers runs.
    rings: Vec<Option<Ring>>,
    /// Absent until it has been looked for.
    linux: Option<Option<Arc<Linux>>>,
    task: Task,
    /// The address of the task's structure, where that was read, and its last user CR3.
    task_address: u64,
    task_slot: Option<u64>,
    user_cr3: u64,
    /// When decoders were last made to catch up.
    synchronised: u64,
    /// Present while flow comes from the host's PT.
    prospector: Option<Prospector>,
    landmarks: Landmarks,
    /// Each probe's address, with its sampler and the entries until its next sample, or else a crash.
    probes: Vec<(u64, Option<(usize, u64)>)>,
}

impl Observer {
    /// It needs a refresh before it does anything.
    pub fn new(shared: Arc<Observatory>, cpu: u8) -> Self {
        Self {
            rings: shared.tracers.iter().map(|_| None).collect(),
            shared,
            cpu,
            generation: 0,
            demand: Demand::OFF,
            follows_tasks: false,
            recorder: None,
            linux: None,
            task: Task::default(),
            task_address: 0,
            task_slot: None,
            user_cr3: 0,
            synchronised: 0,
            prospector: None,
            landmarks: Landmarks::default(),
            probes: Vec::new(),
        }
    }

    /// Whether the vCPU is to stop for a refresh before its next instruction.
    #[inline]
    pub fn needs_refresh(&self) -> bool {
        self.generation != self.shared.generation.load(Relaxed)
    }

    /// Starts and stops consumers. All flow must have been delivered. Afterwards every page of user
    /// code counts as new, and if the wishes have changed, every page.
    pub fn refresh(&mut self, state: &VcpuState, tsc: u64) -> Result<Wishes, Error> {
        let (shared, place, cpu) = (self.shared.clone(), Place::of(state), self.cpu);
        let generation = shared.generation.load(SeqCst);
        let account = |sink| shared.machine.ledger.account(cpu, sink);
        let recording = shared
            .recording
            .as_ref()
            .filter(|it| shared.covers(it.plan.from_boot) && !it.is_over.load(Relaxed));
        match recording {
            Some(it) if self.recorder.is_none() => {
                self.recorder =
                    Some(Recorder::start(it.clone(), cpu, account("record"), place, tsc));
            }
            Some(_) => {}
            None => self.recorder.take().into_iter().for_each(Recorder::finish),
        }
        if let Some(flight) = &shared.flight {
            let start = || {
                Ring::new(flight.config, flight.plan.size, account("flight_recorder"), place, tsc)
            };
            lock(&flight.rings[usize::from(cpu)]).get_or_insert_with(start);
        }
        let samplers: Vec<_> =
            shared.samplers.iter().map(|it| shared.covers(it.plan.from_boot)).collect();
        let running = || shared.samplers.iter().zip(&samplers).filter(|it| *it.1).map(|it| it.0);
        for (tracer, (ring, &(config, size))) in
            self.rings.iter_mut().zip(&shared.tracers).enumerate()
        {
            if running().any(|sampler| sampler.tracer == Some(tracer)) {
                ring.get_or_insert_with(|| Ring::new(config, size, account("sample"), place, tsc));
            } else {
                *ring = None;
            }
        }

        let rings = self
            .rings
            .iter()
            .flatten()
            .map(Ring::config)
            .chain(shared.flight.iter().map(|it| &it.config));
        let configs: Vec<Config> = rings.chain(recording.map(|it| &it.config)).copied().collect();
        self.demand =
            configs.iter().fold(Demand::OFF, |demand, it| demand.and(Demand::new(it.detail())));
        let format = recording.map(|it| it.plan.format);
        let has_functions = running().any(|sampler| sampler.plan.function.is_some());
        // A function's address is known only once the kernel's code is seen to run.
        let code =
            format == Some(Format::Perf) || configs.len() > format.iter().len() || has_functions;
        self.follows_tasks = code;
        if code {
            self.find_linux(state);
            self.follow_task(Some(&place), tsc);
        }
        self.generation = generation;
        self.place_probes(&samplers)?;
        let software_cpu = has_functions
            || format == Some(Format::Branches)
            || !configs.iter().all(pt::host::can_serve);
        Ok(Wishes {
            code,
            probes: self.probes.iter().map(|probe| probe.0).collect(),
            software_cpu,
            samplers,
        })
    }

    fn place_probes(&mut self, running: &[bool]) -> Result<(), Error> {
        let Some(linux) = &self.linux else { return Ok(()) };
        let symbol = |name: &str| linux.as_ref()?.symbol(name);
        let old = std::mem::take(&mut self.probes);
        if self.shared.flight.is_some() {
            self.probes
                .extend(CRASH_FUNCTIONS.into_iter().filter_map(|name| Some((symbol(name)?, None))));
        }
        for (index, sampler) in self.shared.samplers.iter().enumerate().filter(|it| running[it.0]) {
            if let Some(name) = &sampler.plan.function {
                let address = symbol(name).ok_or_else(|| Error::NoSymbol(name.clone()))?;
                let counting = old.iter().find_map(|probe| probe.1.filter(|it| it.0 == index));
                self.probes.push((address, counting.or(Some((index, sampler.plan.period)))));
            }
        }
        Ok(())
    }

    /// What the consumers want of the source of flow.
    #[inline]
    pub fn demand(&self) -> Demand {
        self.demand
    }

    /// Takes a batch.
    #[inline]
    pub fn flow(&mut self, mut batch: Batch<'_>) {
        if self.demand.is_off() {
            return;
        }
        while self.prospector.is_some()
            && let Some((index, landmark)) = self.landmarks.first_in(batch.branches)
        {
            let (before, after) = batch.branches.split_at(index + 1);
            self.pass_on(Batch {
                branches: before,
                end: Event::At(before[index].address()),
                ..batch
            });
            batch.branches = after;
            match landmark {
                Landmark::Crash => self.crash(),
                Landmark::Patch => {
                    if lock(&self.shared.catalogue).review_kernel(batch.tsc) {
                        self.synchronise(batch.tsc);
                    }
                }
            }
        }
        self.pass_on(batch);
    }

    #[inline]
    fn pass_on(&mut self, batch: Batch<'_>) {
        if let Some(recorder) = &mut self.recorder {
            recorder.flow(batch);
            if recorder.is_over() {
                self.generation = 0;
            }
        }
        self.each_ring(|ring| ring.flow(batch));
        if self.follows_tasks {
            let before = self.task.pid;
            self.follow_task(batch.end.destination(), batch.tsc);
            if let Some(prospector) = &mut self.prospector {
                prospector.flow(
                    &batch,
                    [before, self.task.pid],
                    &*self.shared.machine.ram,
                    &self.shared.catalogue,
                );
            }
        }
    }

    /// Must be called whenever the host's PT starts to give flow, for a vCPU in `state`.
    pub fn start_host_source(&mut self, state: &VcpuState, tsc: u64) {
        if !self.follows_tasks {
            return;
        }
        self.find_linux(state);
        self.prospector.get_or_insert_with(|| Prospector::new(tsc));
        self.task_slot = None;
        self.follow_task(Some(&Place::of(state)), tsc);
        if let Some(prospector) = &mut self.prospector {
            prospector.resume(
                state,
                self.task.pid,
                &*self.shared.machine.ram,
                &self.shared.catalogue,
            );
        }
    }

    /// Must be called whenever the host's PT has given all flow up to `tsc`, where the vCPU waits.
    pub fn host_source_is_drained(&mut self, tsc: u64) {
        self.landmarks.await_all();
        self.prospector.iter_mut().for_each(|it| it.catch_up(tsc, &self.shared.catalogue));
    }

    /// Must be called when flow starts to come from another source.
    pub fn change_source(&mut self) {
        self.prospector = None;
        self.recorder.iter_mut().for_each(Recorder::change_source);
        self.each_ring(Ring::change_source);
    }

    /// Hears that code in `page` is about to run. All flow must have been delivered.
    pub fn runs_code(&mut self, state: &VcpuState, page: u64, tsc: u64) {
        self.find_linux(state);
        let since = lock(&self.shared.catalogue).note_code(state, self.task.pid, page, tsc);
        if since.is_some_and(|since| since > self.synchronised || since == tsc) {
            self.synchronise(tsc);
        }
    }

    /// Makes decoders catch up with what has been noted.
    fn synchronise(&mut self, tsc: u64) {
        self.synchronised = tsc;
        self.recorder.iter_mut().for_each(|recorder| recorder.synchronise(tsc));
        self.each_ring(|ring| ring.synchronise(tsc));
    }

    /// Hears that the instruction at a probe is about to run. All flow must have been delivered.
    pub fn probe(&mut self, state: &VcpuState, tsc: u64) {
        for index in 0..self.probes.len() {
            match &mut self.probes[index] {
                (address, _) if *address != state.rip => {}
                (_, None) => self.crash(),
                (_, Some((_, left @ 2..))) => *left -= 1,
                (_, Some((sampler, left))) => {
                    let sampler = *sampler;
                    *left = self.shared.samplers[sampler].plan.period;
                    self.sample(sampler, 1, state, tsc);
                }
            }
        }
    }

    /// Has the flight recorder keep what led up to this vCPU's crash.
    pub fn crash(&self) {
        self.shared.flight.iter().for_each(|it| it.freeze(&self.shared.catalogue, self.cpu));
    }

    /// Takes a sample, of which so many are `due`; the others are lost. All flow must have been delivered.
    pub fn sample(&mut self, sampler: usize, due: u64, state: &VcpuState, tsc: u64) {
        let (shared, place, cpu) = (self.shared.clone(), Place::of(state), self.cpu);
        let (Some(output), Some(own)) = (&shared.sample_output, shared.samplers.get(sampler))
        else {
            return;
        };
        self.find_linux(state);
        self.follow_task(Some(&place), tsc);
        // With no trace, nothing else would name the file at the address.
        lock(&shared.catalogue).note_code(
            state,
            self.task.pid,
            place.ip & !(PAGE_SIZE - 1),
            tsc.saturating_sub(8),
        );
        let linux = self.linux.iter().flatten().next().filter(|_| place.cpl == 0);
        let call_chain = linux.map(|linux| linux.call_chain(state)).unwrap_or_default();
        let ring = own.tracer.and_then(|tracer| self.rings[tracer].as_mut());
        let trace = ring.map(|ring| ring.newest(own.plan.size, tsc)).unwrap_or_default();
        let (task, Place { ip, cr3, cpl, .. }) = (self.task.clone(), place);
        let sample =
            Sample { sampler, cpu, tsc, task, ip, cr3, in_kernel: cpl == 0, call_chain, trace };
        let item = Item::Sample(sample.into());
        let taken = u64::from(output.takes(&item));
        if taken > 0 {
            output.push(item);
        }
        own.samples.fetch_add(taken, Relaxed);
        if let Some(count @ 1..) = due.checked_sub(taken) {
            own.lost.fetch_add(count, Relaxed);
            output.push(Item::LostSamples { sampler, cpu, tsc, count });
        }
    }

    /// Passes on the last of the trace. All flow must have been delivered.
    pub fn finish(&mut self) {
        self.recorder.take().into_iter().for_each(Recorder::finish);
        self.each_ring(Ring::post);
    }

    #[inline]
    fn each_ring(&mut self, mut act: impl FnMut(&mut Ring)) {
        self.rings.iter_mut().flatten().for_each(&mut act);
        if let Some(flight) = &self.shared.flight {
            lock(&flight.rings[usize::from(self.cpu)]).iter_mut().for_each(act);
        }
    }

    fn find_linux(&mut self, state: &VcpuState) {
        if self.linux.is_none() {
            self.linux = lock(&self.shared.catalogue).linux(state).cloned();
            self.generation = if self.linux.is_some() { 0 } else { self.generation };
            self.landmarks =
                self.linux.iter().flatten().next().map(|it| Landmarks::of(it)).unwrap_or_default();
        }
    }

    /// Notes the running task if it has changed, as it may have with the vCPU at a new `place`.
    #[inline]
    fn follow_task(&mut self, place: Option<&Place>, tsc: u64) {
        let user_cr3 =
            place.filter(|place| place.cpl != 0).map_or(self.user_cr3, |place| place.cr3);
        let address = self.running_task().unwrap_or(0);
        // The slot moves while Linux boots, before any user code has run.
        let is_settled = self.task_slot.is_some() && self.user_cr3 != 0 || place.is_none();
        if (address, user_cr3) != (self.task_address, self.user_cr3) || !is_settled {
            self.user_cr3 = user_cr3;
            self.identify_task(tsc);
        }
    }

    #[inline]
    fn running_task(&self) -> Option<u64> {
        let mut word = [0; 8];
        self.shared.machine.ram.read(self.task_slot?, &mut word).map(|()| u64::from_le_bytes(word))
    }

    fn identify_task(&mut self, tsc: u64) {
        // By the time that the host's PT gives flow, another task may be running.
        let linux = self.linux.iter().flatten().next().filter(|_| self.prospector.is_none());
        self.task_slot = linux.and_then(|linux| linux.current_task_slot(self.cpu));
        self.task_address = self.running_task().unwrap_or(0);
        let task = linux.and_then(|linux| linux.task(self.task_address)).unwrap_or_else(|| {
            let pid = UNKNOWN_PIDS | (self.user_cr3 / PAGE_SIZE) as u32;
            Task { pid, tid: pid, name: format!("cr3-{:x}", self.user_cr3).into() }
        });
        if task != self.task {
            // The pages of a child of vfork are new to it, though no CR3 has changed.
            if task.pid != self.task.pid && self.follows_tasks && self.prospector.is_none() {
                self.generation = 0;
            }
            self.task = task.clone();
            lock(&self.shared.catalogue).note_task(self.cpu, task, tsc);
        }
    }
}
