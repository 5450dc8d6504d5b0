//! One vCPU's observer: it hands flow to every consumer on the host, and takes samples.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use flow::{Batch, Demand, Event, TraceContext};
use pt::encoder::Config;
use x86::{Gpr, PAGE_SIZE, VcpuState};

use crate::guest::{KERNEL_MAP, Linux, Task, is_kernel_address};
use crate::landmarks::{Landmark, Landmarks};
use crate::output::{Item, Sample};
use crate::plan::Format;
use crate::probes::{self, Probe};
use crate::prospector::Prospector;
use crate::recorder::Recorder;
use crate::ring::Ring;
use crate::tasks::CurrentTask;
use crate::{Error, Observatory};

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
    /// How many reboots that has seen, and whether there may have been another since.
    reboots: u64,
    has_left_kernel: bool,
    current: CurrentTask,
    /// The task that the catalogue has for this vCPU, and whether another may run by now.
    noted: Option<Task>,
    has_switched: bool,
    /// Those of the consumers, and whether any traces where the vCPU is.
    configs: Vec<Config>,
    is_traced: bool,
    /// When decoders were last made to catch up.
    synchronised: u64,
    /// Present while flow comes from the host's PT.
    prospector: Option<Prospector>,
    landmarks: Landmarks,
    probes: Vec<(u64, Probe)>,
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
            reboots: 0,
            has_left_kernel: false,
            current: CurrentTask::default(),
            noted: None,
            has_switched: true,
            configs: Vec::new(),
            is_traced: false,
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
        let (shared, place, cpu) = (self.shared.clone(), TraceContext::of(state), self.cpu);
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
            flight.rings[usize::from(cpu)].lock().get_or_insert_with(start);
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
        let software_cpu = has_functions
            || format == Some(Format::Branches)
            || !configs.iter().all(pt::host::can_serve);
        self.configs = configs;
        if code {
            self.find_linux(state);
            self.follow_task(Some(&place), tsc);
        }
        self.generation = generation;
        if let Some(linux) = &self.linux {
            self.probes = probes::place(&shared, linux.as_deref(), code, &samplers, &self.probes)?;
        }
        Ok(Wishes {
            code,
            probes: self.probes.iter().map(|probe| probe.0).collect(),
            software_cpu,
            samplers,
        })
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
                    if self.shared.catalogue.lock().review_kernel(batch.tsc) {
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
            let before = self.current.task.pid;
            self.follow_task(batch.end.destination(), batch.tsc);
            if let Some(prospector) = &mut self.prospector {
                prospector.flow(
                    &batch,
                    [before, self.current.task.pid],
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
        self.current = CurrentTask::default();
        self.follow_task(Some(&TraceContext::of(state)), tsc);
        if let Some(prospector) = &mut self.prospector {
            prospector.resume(
                state,
                self.current.task.pid,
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
        // A kernel starts in the lower half, as does each further processor.
        if state.cpl() == 0 && !is_kernel_address(page) {
            self.has_left_kernel = true;
        } else if page >= KERNEL_MAP
            && std::mem::take(&mut self.has_left_kernel)
            && self.shared.catalogue.lock().check_kernel(state, tsc)
        {
            self.shared.note_reboot();
        }
        if self.shared.has_outlived_kernel.load(Relaxed) {
            return self.recorder.take().into_iter().for_each(Recorder::finish);
        }
        self.find_linux(state);
        // The kernel's pages are not announced again in an address space that is traced.
        let may_be_traced = |it: &Config| if state.cpl() == 0 { it.kernel } else { it.user };
        if !self.configs.iter().any(may_be_traced) || state.cpl() != 0 && !self.is_traced {
            return;
        }
        let since = self.note_code(state, page, tsc);
        if since.is_some_and(|since| since > self.synchronised || since == tsc) {
            self.synchronise(tsc);
        }
    }

    fn note_code(&self, state: &VcpuState, page: u64, tsc: u64) -> Option<u64> {
        let mut catalogue = self.shared.catalogue.lock();
        let since = catalogue.note_code(state, self.current.process(), page, tsc);
        if catalogue.take_forgotten() {
            self.shared.generation.fetch_add(1, SeqCst);
        }
        since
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
                (_, Probe::Crash) => self.crash(),
                (_, Probe::Switch) => self.switch_to(state[Gpr::Rsi], tsc),
                (_, Probe::Comm) => self.rename(state[Gpr::Rdi], state[Gpr::Rsi] as u8 != 0, tsc),
                (_, Probe::Exit) => self.exit(state[Gpr::Rdi], tsc),
                (_, Probe::Sample { left: left @ 2.., .. }) => *left -= 1,
                (_, Probe::Sample { sampler, left }) => {
                    let sampler = *sampler;
                    *left = self.shared.samplers[sampler].plan.period;
                    self.sample(sampler, 1, state, tsc);
                }
            }
        }
    }

    fn switch_to(&mut self, task: u64, tsc: u64) {
        self.update_task(|current, linux| current.switch(linux, task));
        if self.is_traced && self.note_task(tsc) {
            self.synchronise(tsc);
        }
    }

    fn rename(&mut self, task: u64, is_exec: bool, tsc: u64) {
        let Some(task) = self.linux().and_then(|linux| linux.task(task)) else { return };
        self.shared.catalogue.lock().note_comm(task, is_exec, self.is_traced, tsc);
        // A thread that calls exec takes the number of its process.
        self.update_task(CurrentTask::read);
        if self.is_traced {
            self.note_task(tsc);
            self.synchronise(tsc);
        }
    }

    fn exit(&self, task: u64, tsc: u64) {
        if let Some(task) =
            self.linux().filter(|it| it.has_exited(task)).and_then(|it| it.task(task))
        {
            self.shared.catalogue.lock().forget(Some(task.pid), tsc);
        }
    }

    /// Has the flight recorder keep what led up to this vCPU's crash.
    pub fn crash(&self) {
        self.shared.flight.iter().for_each(|it| it.freeze(&self.shared.catalogue, self.cpu));
    }

    /// Takes a sample, of which so many are `due`; the others are lost. All flow must have been delivered.
    pub fn sample(&mut self, sampler: usize, due: u64, state: &VcpuState, tsc: u64) {
        let (shared, place, cpu) = (self.shared.clone(), TraceContext::of(state), self.cpu);
        let (Some(output), Some(own)) = (&shared.sample_output, shared.samplers.get(sampler))
        else {
            return;
        };
        self.find_linux(state);
        self.follow_task(Some(&place), tsc);
        // With no trace, nothing else would name the task, or the file at the address.
        self.has_switched = true;
        self.note_task(tsc);
        self.note_code(state, place.ip & !(PAGE_SIZE - 1), tsc.saturating_sub(8));
        let linux = self.linux().filter(|_| place.cpl == 0);
        let call_chain = linux.map(|linux| linux.call_chain(state)).unwrap_or_default();
        let ring = own.tracer.and_then(|tracer| self.rings[tracer].as_mut());
        let trace = ring.map(|ring| ring.newest(own.plan.size, tsc)).unwrap_or_default();
        let (task, TraceContext { ip, cr3, cpl, .. }) = (self.current.task.clone(), place);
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
            flight.rings[usize::from(self.cpu)].lock().iter_mut().for_each(act);
        }
    }

    fn linux(&self) -> Option<&Linux> {
        self.linux.as_ref()?.as_deref()
    }

    fn find_linux(&mut self, state: &VcpuState) {
        let reboots = self.shared.reboots.load(SeqCst);
        if std::mem::replace(&mut self.reboots, reboots) != reboots {
            (self.linux, self.current, self.noted, self.probes) = Default::default();
        }
        if self.linux.is_none() {
            self.linux = self.shared.catalogue.lock().linux(state).cloned();
            self.generation = if self.linux.is_some() { 0 } else { self.generation };
            self.landmarks = self.linux().map(Landmarks::of).unwrap_or_default();
        }
    }

    /// Notes the running task if it has changed, as it may have with the vCPU at a new `place`. One
    /// that runs no traced code is left out.
    #[inline]
    fn follow_task(&mut self, place: Option<&TraceContext>, tsc: u64) {
        let cpu = self.cpu;
        self.update_task(|current, linux| current.poll(linux, cpu, place));
        if let Some(place) = place {
            self.is_traced = self.configs.iter().any(|config| config.traces(place));
        }
        if self.is_traced {
            self.note_task(tsc);
        }
    }

    /// `update` says whether the task has changed.
    #[inline]
    fn update_task(&mut self, update: impl FnOnce(&mut CurrentTask, Option<&Linux>) -> bool) {
        // By the time that the host's PT gives flow, another task may be running.
        let linux = self.linux.iter().flatten().next().filter(|_| self.prospector.is_none());
        let pid = self.current.task.pid;
        if update(&mut self.current, linux.map(|it| &**it)) {
            self.has_switched = true;
            // The pages of a child of vfork are new to it, though no CR3 has changed.
            if self.current.task.pid != pid && self.follows_tasks && self.prospector.is_none() {
                self.generation = 0;
            }
        }
    }

    /// Says whether the task was news.
    #[inline]
    fn note_task(&mut self, tsc: u64) -> bool {
        if !self.has_switched {
            return false;
        }
        // Another vCPU may have renamed it since the switch.
        self.update_task(CurrentTask::read);
        self.has_switched = false;
        let is_news = self.noted.as_ref() != Some(&self.current.task);
        if is_news {
            self.noted = Some(self.current.task.clone());
            self.shared.catalogue.lock().note_task(self.cpu, self.current.task.clone(), tsc);
        }
        is_news
    }
}
