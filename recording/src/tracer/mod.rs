//! One vCPU's tracer: it passes flow to the session's consumers, and keeps the sideband up to date.
//!
//! `refresh` starts and stops the consumers. The software CPU reports `code_pages` and `probes`
//! directly. With the host's PT, `host_source` derives both from the flow.

mod cgroup_filter;
mod code_capture;
mod code_pages;
mod current_task;
mod host_source;
mod probes;
mod refresh;
mod return_probes;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use flow::{Batch, Demand, Event, TraceContext};
use introspect::{Linux, Task};
use pt::encoder::Config;
use x86::{PAGE_SIZE, VcpuState};

use self::cgroup_filter::CgroupFilter;
use self::code_capture::CodeCapture;
use self::current_task::CurrentTask;
use self::probes::Probe;
use self::return_probes::{ReturnProbe, ReturnProbes};
use crate::TraceSession;
use crate::consumers::flight_recorder::FrozenAt;
use crate::consumers::recorder::Recorder;
use crate::consumers::ring::TraceRing;
use crate::output::{Item, Sample};

/// What a tracer asks of the accelerator that runs its vCPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VcpuRequests {
    /// [`VcpuTracer::on_code_page`] is to be called for every page of code before it runs.
    pub code: bool,
    /// [`VcpuTracer::probe`] is to be called before the instruction at each of these addresses.
    pub probes: Vec<u64>,
    /// The host's PT cannot provide this trace, so the vCPU must run on the software CPU.
    pub software_cpu: bool,
    /// The host's PT can be used only if it does not defer TIPs.
    pub tips_in_order: bool,
    /// Whether each sampler is running.
    pub samplers: Vec<bool>,
}

/// The per-vCPU part of a [`TraceSession`].
pub struct VcpuTracer {
    session: Arc<TraceSession>,
    cpu: u8,
    /// The session's generation at the last refresh, or 0 to force another.
    generation: u64,
    demand: Demand,
    follows_tasks: bool,
    recorder: Option<Recorder>,
    /// The samplers' rings. Each exists while a sampler that uses it runs.
    rings: Vec<Option<TraceRing>>,
    /// `None` before the search, and `Some(None)` if it found no kernel.
    linux: Option<Option<Arc<Linux>>>,
    /// The session's reboot count when `linux` was found.
    reboots: u64,
    /// Ring 0 code has run in the lower half, which may mean a reboot.
    has_left_kernel: bool,
    current: CurrentTask,
    /// The pid and the CR3 with which user code last ran.
    last_user_context: (u32, u64),
    cgroup: Option<CgroupFilter>,
    /// The task last recorded for this vCPU, and whether it may have switched since.
    recorded_task: Option<Task>,
    has_switched: bool,
    /// The running consumers' configurations, and whether any traces the current context.
    configs: Vec<Config>,
    is_traced: bool,
    /// The TSC of the last [`Self::write_psb`].
    last_sync_tsc: u64,
    /// Present while flow comes from the host's PT.
    code_capture: Option<CodeCapture>,
    return_probes: ReturnProbes,
    probes: Vec<(u64, Probe)>,
}

impl VcpuTracer {
    /// Creates an idle tracer, which its first refresh starts.
    pub fn new(session: Arc<TraceSession>, cpu: u8) -> Self {
        let cgroup =
            session.consumers.recording.as_ref().and_then(|it| it.options.cgroup.as_deref());
        Self {
            cgroup: cgroup.map(CgroupFilter::new),
            rings: session.consumers.samplers.rings.iter().map(|_| None).collect(),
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
            last_user_context: (0, 0),
            recorded_task: None,
            has_switched: true,
            configs: Vec::new(),
            is_traced: false,
            last_sync_tsc: 0,
            code_capture: None,
            return_probes: ReturnProbes::default(),
            probes: Vec::new(),
        }
    }

    /// What the consumers want of the source of flow.
    #[inline]
    pub fn demand(&self) -> Demand {
        self.demand
    }

    /// Passes a batch of flow to the consumers.
    #[inline]
    pub fn flow(&mut self, mut batch: Batch<'_>) {
        if self.demand.is_off() {
            return;
        }
        while self.code_capture.is_some()
            && let Some((index, probe)) = self.return_probes.first_hit(batch.branches)
        {
            let (before, after) = batch.branches.split_at(index + 1);
            self.dispatch(Batch {
                branches: before,
                end: Event::At(before[index].address()),
                ..batch
            });
            batch.branches = after;
            match probe {
                ReturnProbe::Crash => self.crash(),
                ReturnProbe::Patch => {
                    if self.session.sideband.lock().rescan_kernel(batch.tsc) {
                        self.write_psb(batch.tsc);
                    }
                }
            }
        }
        self.dispatch(batch);
    }

    #[inline]
    fn dispatch(&mut self, batch: Batch<'_>) {
        if let Some(recorder) = &mut self.recorder {
            recorder.flow(batch);
            if recorder.is_over() {
                self.generation = 0;
            }
        }
        self.for_each_ring(|ring| ring.flow(batch));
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

    /// Emits a timestamp in every consumer, at which decoders apply the sideband so far.
    fn write_psb(&mut self, tsc: u64) {
        self.last_sync_tsc = tsc;
        self.recorder.iter_mut().for_each(|recorder| recorder.write_psb(tsc));
        self.for_each_ring(|ring| ring.write_psb(tsc));
    }

    /// Freezes the flight recorder, because this vCPU has crashed.
    pub fn crash(&self) {
        self.session.on_crash(FrozenAt::Kernel { cpu: self.cpu });
    }

    /// Takes one sample, and counts the rest of those `due` as lost. All flow must have been
    /// delivered.
    pub fn sample(&mut self, sampler: usize, due: u64, state: &VcpuState, tsc: u64) {
        let (session, context, cpu) = (self.session.clone(), TraceContext::of(state), self.cpu);
        let (Some(output), Some(source)) =
            (&session.consumers.sample_output, session.consumers.samplers.list.get(sampler))
        else {
            return;
        };
        self.find_linux(state);
        self.follow_task(Some(&context), tsc);
        // Record the task and the code at the IP, which a sample without trace would lack.
        self.has_switched = true;
        self.record_task(tsc);
        self.record_code(state, context.ip & !(PAGE_SIZE - 1), tsc.saturating_sub(8));
        let linux = self.linux().filter(|_| context.cpl == 0);
        let call_chain = linux.map(|linux| linux.call_chain(state)).unwrap_or_default();
        let ring = source.ring.and_then(|ring| self.rings[ring].as_mut());
        let trace = ring.map(|ring| ring.snapshot(source.options.size, tsc)).unwrap_or_default();
        let (task, TraceContext { ip, cr3, cpl, .. }) = (self.current.task.clone(), context);
        let sample =
            Sample { sampler, cpu, tsc, task, ip, cr3, in_kernel: cpl == 0, call_chain, trace };
        let item = Item::Sample(sample.into());
        let taken = u64::from(output.has_room_for(&item));
        if taken > 0 {
            output.push(item);
        }
        source.samples.fetch_add(taken, Relaxed);
        if let Some(count @ 1..) = due.checked_sub(taken) {
            source.lost.fetch_add(count, Relaxed);
            output.push(Item::LostSamples { sampler, cpu, tsc, count });
        }
    }

    /// Flushes the remaining trace. All flow must have been delivered.
    pub fn finish(&mut self) {
        self.finish_recorder();
        self.for_each_ring(TraceRing::update_ledger);
    }

    fn finish_recorder(&mut self) {
        if let Some(recorder) = self.recorder.take() {
            recorder.finish();
        }
    }

    #[inline]
    fn for_each_ring(&mut self, mut action: impl FnMut(&mut TraceRing)) {
        self.rings.iter_mut().flatten().for_each(&mut action);
        if let Some(flight) = &self.session.consumers.flight {
            flight.rings[usize::from(self.cpu)].lock().iter_mut().for_each(action);
        }
    }

    fn linux(&self) -> Option<&Linux> {
        self.linux.as_ref()?.as_deref()
    }

    fn find_linux(&mut self, state: &VcpuState) {
        let reboots = self.session.reboots.load(SeqCst);
        if std::mem::replace(&mut self.reboots, reboots) != reboots {
            (self.linux, self.current, self.recorded_task, self.probes) = Default::default();
        }
        if self.linux.is_none() {
            self.linux = self.session.sideband.lock().linux(state).cloned();
            self.generation = if self.linux.is_some() { 0 } else { self.generation };
            self.return_probes = self.linux().map(ReturnProbes::of).unwrap_or_default();
        }
    }

    /// Checks for a task switch, and records the task if the vCPU's context is traced.
    #[inline]
    fn follow_task(&mut self, context: Option<&TraceContext>, tsc: u64) {
        let cpu = self.cpu;
        self.update_task(|current, linux| current.poll(linux, cpu, context));
        if let Some(context) = context {
            self.follow_context(context, tsc);
            if context.cpl != 0 {
                self.note_user_context(context.cr3);
            }
        }
        if self.is_traced {
            self.record_task(tsc);
        }
    }

    /// Decides whether the current task is traced in `context`, where the flow so far has ended.
    #[inline]
    fn follow_context(&mut self, context: &TraceContext, tsc: u64) {
        self.is_traced = self.configs.iter().any(|config| config.traces(context));
        let Some(cgroup) = &mut self.cgroup else { return };
        let linux = self.linux.iter().flatten().next().map(|it| &**it);
        // The code of a process that has just entered the cgroup must be reported again.
        if cgroup.update(linux, self.current.process().task) && cgroup.matches {
            self.generation = 0;
        }
        self.is_traced &= cgroup.matches;
        self.recorder.iter_mut().for_each(|it| it.set_enabled(cgroup.matches, *context, tsc));
    }

    /// `update` says whether the task has changed.
    #[inline]
    fn update_task(&mut self, update: impl FnOnce(&mut CurrentTask, Option<&Linux>) -> bool) {
        // Flow from the host's PT is late, so the kernel's current task may be a different one.
        let linux = self.linux.iter().flatten().next().filter(|_| self.code_capture.is_none());
        self.has_switched |= update(&mut self.current, linux.map(|it| &**it));
    }

    /// Records the current task if it has changed, and says whether it has.
    #[inline]
    fn record_task(&mut self, tsc: u64) -> bool {
        if !self.has_switched {
            return false;
        }
        // Another vCPU may have renamed it since the switch.
        self.update_task(CurrentTask::read);
        self.has_switched = false;
        let is_new = self.recorded_task.as_ref() != Some(&self.current.task);
        if is_new {
            self.recorded_task = Some(self.current.task.clone());
            self.session.sideband.lock().record_task(self.cpu, self.current.task.clone(), tsc);
        }
        is_new
    }
}
