//! One vCPU's tracer: it hands flow to every consumer on the host, and takes samples.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use flow::{Batch, Demand, Event, TraceContext};
use introspect::{KERNEL_MAP, Linux, Task, is_kernel_address};
use pt::encoder::Config;
use pt::host::TipOrder;
use x86::{Gpr, PAGE_SIZE, VcpuState};

use crate::code_capture::CodeCapture;
use crate::options::Format;
use crate::output::{Item, Sample};
use crate::probes::{self, Probe};
use crate::recorder::Recorder;
use crate::return_probes::{ReturnProbe, ReturnProbes};
use crate::ring::Ring;
use crate::tasks::CurrentTask;
use crate::{Error, TraceSession};

/// What a tracer needs of whatever runs its vCPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VcpuRequests {
    /// [`VcpuTracer::runs_code`] is to be called for every page of code before it runs.
    pub code: bool,
    /// [`VcpuTracer::probe`] is to be called before the instruction at each of these addresses.
    pub probes: Vec<u64>,
    /// The host's PT will not do as the source.
    pub software_cpu: bool,
    /// It will do only if it does not defer TIPs.
    pub tips_in_order: bool,
    /// Whether each sampler is running.
    pub samplers: Vec<bool>,
}

/// The host's consumers, as one vCPU sees them.
pub struct VcpuTracer {
    session: Arc<TraceSession>,
    cpu: u8,
    /// That of the session at the last refresh, or 0 if another is needed all the same.
    generation: u64,
    demand: Demand,
    follows_tasks: bool,
    recorder: Option<Recorder>,
    /// One for each of the session's tracers, while any of its samplers runs.
    rings: Vec<Option<Ring>>,
    /// Absent until it has been looked for.
    linux: Option<Option<Arc<Linux>>>,
    /// How many reboots that has seen, and whether there may have been another since.
    reboots: u64,
    has_left_kernel: bool,
    current: CurrentTask,
    /// The task that the sideband has for this vCPU, and whether another may run by now.
    noted: Option<Task>,
    has_switched: bool,
    /// Those of the consumers, and whether any traces where the vCPU is.
    configs: Vec<Config>,
    is_traced: bool,
    /// When decoders were last made to catch up.
    synchronised: u64,
    /// Present while flow comes from the host's PT.
    code_capture: Option<CodeCapture>,
    return_probes: ReturnProbes,
    probes: Vec<(u64, Probe)>,
}

impl VcpuTracer {
    /// It needs a refresh before it does anything.
    pub fn new(session: Arc<TraceSession>, cpu: u8) -> Self {
        Self {
            rings: session.sinks.samplers.rings.iter().map(|_| None).collect(),
            session,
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
            code_capture: None,
            return_probes: ReturnProbes::default(),
            probes: Vec::new(),
        }
    }

    /// Whether the vCPU is to stop for a refresh before its next instruction.
    #[inline]
    pub fn needs_refresh(&self) -> bool {
        self.generation != self.session.generation.load(Relaxed)
    }

    /// Starts and stops consumers. All flow must have been delivered. Afterwards every page of user
    /// code counts as new, and if the requests have changed, every page.
    pub fn refresh(&mut self, state: &VcpuState, tsc: u64) -> Result<VcpuRequests, Error> {
        let (session, place, cpu) = (self.session.clone(), TraceContext::of(state), self.cpu);
        let generation = session.generation.load(SeqCst);
        let account = |sink| session.vm.ledger.account(cpu, sink);
        let recording = session
            .sinks
            .recording
            .as_ref()
            .filter(|it| session.covers(it.options.from_boot) && !it.is_over());
        match recording {
            Some(it) if self.recorder.is_none() => {
                self.recorder =
                    Some(Recorder::start(it.clone(), cpu, account("record"), place, tsc));
            }
            Some(_) => {}
            None => self.recorder.take().into_iter().for_each(Recorder::finish),
        }
        if let Some(flight) = &session.sinks.flight {
            let start = || {
                Ring::new(
                    flight.config,
                    flight.options.size,
                    account("flight_recorder"),
                    place,
                    tsc,
                )
            };
            flight.rings[usize::from(cpu)].lock().get_or_insert_with(start);
        }
        let samplers: Vec<_> = session
            .sinks
            .samplers
            .list
            .iter()
            .map(|it| session.covers(it.options.from_boot))
            .collect();
        let running =
            || session.sinks.samplers.list.iter().zip(&samplers).filter(|it| *it.1).map(|it| it.0);
        for (index, (ring, &(config, size))) in
            self.rings.iter_mut().zip(&session.sinks.samplers.rings).enumerate()
        {
            if running().any(|sampler| sampler.ring == Some(index)) {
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
            .chain(session.sinks.flight.iter().map(|it| &it.config));
        let configs: Vec<Config> = rings.chain(recording.map(|it| &it.config)).copied().collect();
        self.demand =
            configs.iter().fold(Demand::OFF, |demand, it| demand.and(Demand::new(it.detail())));
        let format = recording.map(|it| it.options.format);
        let has_functions = running().any(|sampler| sampler.options.function.is_some());
        // A function's address is known only once the kernel's code is seen to run.
        let code =
            format == Some(Format::Perf) || configs.len() > format.iter().len() || has_functions;
        self.follows_tasks = code;
        let software_cpu = has_functions
            || format == Some(Format::Branches)
            || !configs.iter().all(pt::host::can_serve);
        // Code is found, and crashes are seen, by where the branches lead and when.
        let tips_in_order = code || !configs.iter().all(|it| TipOrder::Deferred.can_serve(it));
        self.configs = configs;
        if code {
            self.find_linux(state);
            self.follow_task(Some(&place), tsc);
        }
        self.generation = generation;
        if let Some(linux) = &self.linux {
            self.probes = probes::place(&session, linux.as_deref(), code, &samplers, &self.probes)?;
        }
        Ok(VcpuRequests {
            code,
            probes: self.probes.iter().map(|probe| probe.0).collect(),
            software_cpu,
            tips_in_order,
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
        while self.code_capture.is_some()
            && let Some((index, probe)) = self.return_probes.first_in(batch.branches)
        {
            let (before, after) = batch.branches.split_at(index + 1);
            self.pass_on(Batch {
                branches: before,
                end: Event::At(before[index].address()),
                ..batch
            });
            batch.branches = after;
            match probe {
                ReturnProbe::Crash => self.crash(),
                ReturnProbe::Patch => {
                    if self.session.sideband.lock().review_kernel(batch.tsc) {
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
            if let Some(code_capture) = &mut self.code_capture {
                code_capture.flow(
                    &batch,
                    [before, self.current.task.pid],
                    &*self.session.vm.ram,
                    &self.session.sideband,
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
        self.code_capture.get_or_insert_with(|| CodeCapture::new(tsc));
        self.current = CurrentTask::default();
        self.follow_task(Some(&TraceContext::of(state)), tsc);
        if let Some(code_capture) = &mut self.code_capture {
            code_capture.resume(
                state,
                self.current.task.pid,
                &*self.session.vm.ram,
                &self.session.sideband,
            );
        }
    }

    /// Must be called whenever the host's PT has given all flow up to `tsc`, where the vCPU waits.
    pub fn host_source_is_drained(&mut self, tsc: u64) {
        self.return_probes.await_all();
        self.code_capture.iter_mut().for_each(|it| it.catch_up(tsc, &self.session.sideband));
    }

    /// Must be called when flow starts to come from another source.
    pub fn change_source(&mut self) {
        self.code_capture = None;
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
            && self.session.sideband.lock().check_kernel(state, tsc)
        {
            self.session.note_reboot();
        }
        if self.session.has_outlived_kernel.load(Relaxed) {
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
        let mut sideband = self.session.sideband.lock();
        let since = sideband.note_code(state, self.current.process(), page, tsc);
        if sideband.take_forgotten() {
            self.session.generation.fetch_add(1, SeqCst);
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
                    *left = self.session.sinks.samplers.list[sampler].options.period;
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
        self.session.sideband.lock().note_comm(task, is_exec, self.is_traced, tsc);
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
            self.session.sideband.lock().forget(Some(task.pid), tsc);
        }
    }

    /// Has the flight recorder keep what led up to this vCPU's crash.
    pub fn crash(&self) {
        self.session.note_crash(self.cpu);
    }

    /// Takes a sample, of which so many are `due`; the others are lost. All flow must have been delivered.
    pub fn sample(&mut self, sampler: usize, due: u64, state: &VcpuState, tsc: u64) {
        let (session, place, cpu) = (self.session.clone(), TraceContext::of(state), self.cpu);
        let (Some(output), Some(own)) =
            (&session.sinks.sample_output, session.sinks.samplers.list.get(sampler))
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
        let ring = own.ring.and_then(|ring| self.rings[ring].as_mut());
        let trace = ring.map(|ring| ring.newest(own.options.size, tsc)).unwrap_or_default();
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
        if let Some(flight) = &self.session.sinks.flight {
            flight.rings[usize::from(self.cpu)].lock().iter_mut().for_each(act);
        }
    }

    fn linux(&self) -> Option<&Linux> {
        self.linux.as_ref()?.as_deref()
    }

    fn find_linux(&mut self, state: &VcpuState) {
        let reboots = self.session.reboots.load(SeqCst);
        if std::mem::replace(&mut self.reboots, reboots) != reboots {
            (self.linux, self.current, self.noted, self.probes) = Default::default();
        }
        if self.linux.is_none() {
            self.linux = self.session.sideband.lock().linux(state).cloned();
            self.generation = if self.linux.is_some() { 0 } else { self.generation };
            self.return_probes = self.linux().map(ReturnProbes::of).unwrap_or_default();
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
        let linux = self.linux.iter().flatten().next().filter(|_| self.code_capture.is_none());
        let pid = self.current.task.pid;
        if update(&mut self.current, linux.map(|it| &**it)) {
            self.has_switched = true;
            // The pages of a child of vfork are new to it, though no CR3 has changed.
            if self.current.task.pid != pid && self.follows_tasks && self.code_capture.is_none() {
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
            self.session.sideband.lock().note_task(self.cpu, self.current.task.clone(), tsc);
        }
        is_news
    }
}
