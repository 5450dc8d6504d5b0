//! Connects a vCPU to the trace sessions of its VM.

use std::sync::Arc;

use flow::{Batch, Branch, Demand, Event, MappedCode};
use pt::host::TipOrder;
use recording::{VcpuRequests, VcpuTracer};
use x86::VcpuState;

use super::triggers::Triggers;
use super::{ActiveTrace, TraceManager, Tracepoint};
use crate::error::Error;

/// A vCPU's part in one session.
struct Attachment {
    trace: Arc<ActiveTrace>,
    tracer: VcpuTracer,
    triggers: Triggers,
    requests: VcpuRequests,
    /// The number of the vCPU's gaps, while there is a tracepoint on them.
    gaps: u64,
}

/// What the software CPU must report again, after a change in the tracers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Update {
    None,
    /// A tracer has been refreshed, and must see each page of user code again.
    UserCode,
    /// Its requests have changed too, so it must see every page again.
    AllCode,
}

/// What the software CPU is to be told.
pub struct CodeRequest {
    /// Each page of code is to be reported before it runs.
    pub reports_pages: bool,
    /// The kernel's pages that have been reported need not be again.
    pub keeps_kernel_pages: bool,
}

/// One vCPU's tracers. Without a session it demands no flow.
pub struct VcpuTracing {
    manager: Arc<TraceManager>,
    vcpu: u8,
    /// The manager's generation that the attachments match.
    generation: u64,
    attachments: Vec<Attachment>,
    update: Update,
    /// The guest runs a guest of its own, whose memory the tracers cannot read.
    is_nested: bool,
    /// The branches that led to that VM entry, until the VM exit.
    before_entry: Option<Vec<Branch>>,
}

impl VcpuTracing {
    pub fn new(vcpu: u8, manager: Arc<TraceManager>) -> Self {
        let (attachments, update) = (Vec::new(), Update::None);
        Self {
            manager,
            vcpu,
            generation: 0,
            attachments,
            update,
            is_nested: false,
            before_entry: None,
        }
    }

    /// Whether the vCPU is to leave the guest, and to call [`handle_requests`](Self::handle_requests).
    #[inline]
    pub fn has_requests(&self) -> bool {
        let is_due = |it: &Attachment| it.tracer.needs_refresh() || it.triggers.is_due();
        (self.generation != self.manager.generation() || self.attachments.iter().any(is_due))
            && !self.is_nested
    }

    /// Takes samples, and starts and stops tracers. All flow must have been delivered. Says whether the
    /// sessions have changed, which the vCPU must then [`acknowledge`](Self::acknowledge).
    pub fn handle_requests(&mut self, state: &VcpuState, tsc: u64) -> Result<bool, Error> {
        let generation = self.manager.generation();
        self.before_entry = None;
        let is_new = std::mem::replace(&mut self.generation, generation) != generation;
        if is_new {
            self.attach_to_active_sessions();
        }
        for mut attachment in std::mem::take(&mut self.attachments) {
            match attachment.handle_requests(&self.manager, self.vcpu, state, tsc) {
                Ok(update) => {
                    self.update = self.update.max(update);
                    self.attachments.push(attachment);
                }
                Err(error) if attachment.trace.is_from_command_line => return Err(error),
                Err(error) => {
                    self.manager.fail(&attachment.trace, error);
                    self.update = Update::AllCode;
                }
            }
        }
        Ok(is_new)
    }

    /// Lets the request that has changed the sessions go on.
    pub fn acknowledge(&self, state: &VcpuState) {
        self.manager.note_state(self.vcpu, state);
        self.manager.acknowledge(self.vcpu, self.generation);
    }

    fn attach_to_active_sessions(&mut self) {
        let active = self.manager.active();
        let has_ended = |old: &mut Attachment| !active.iter().any(|it| Arc::ptr_eq(it, &old.trace));
        self.attachments.extract_if(.., has_ended).for_each(|mut it| it.tracer.finish());
        for trace in active {
            if !self.attachments.iter().any(|it| Arc::ptr_eq(&trace, &it.trace)) {
                let tracer = VcpuTracer::new(trace.session.clone(), self.vcpu);
                let (triggers, requests, gaps) = Default::default();
                self.attachments.push(Attachment { trace, tracer, triggers, requests, gaps });
            }
        }
        self.update = Update::AllCode;
    }

    /// Present if a tracer has been refreshed since the last call. The probes may have changed then, too.
    pub fn take_code_request(&mut self) -> Option<CodeRequest> {
        let update = std::mem::replace(&mut self.update, Update::None);
        (update != Update::None).then(|| CodeRequest {
            reports_pages: self.requests().any(|it| it.code),
            keeps_kernel_pages: update == Update::UserCode,
        })
    }

    /// The addresses at which the tracers want [`VcpuTracer::probe`] called.
    pub fn probes(&self) -> impl Iterator<Item = u64> {
        self.requests().flat_map(|it| &it.probes).copied()
    }

    fn requests(&self) -> impl Iterator<Item = &VcpuRequests> {
        self.attachments.iter().map(|it| &it.requests)
    }

    /// Whether a session needs more than the `host`'s PT, if there is one, can give. Sessions that
    /// need the guest's code may use it only with `records_code`.
    pub fn needs_software_cpu(&self, host: Option<TipOrder>, records_code: bool) -> bool {
        let is_deferred = host == Some(TipOrder::Deferred);
        let needs = |it: &VcpuRequests| {
            it.software_cpu || it.code && !records_code || it.tips_in_order && is_deferred
        };
        self.requests().any(needs) || host.is_none() && !self.demand().is_off()
    }

    /// Empty while a nested guest runs, since its addresses could match a probe's.
    pub fn tracers(&mut self) -> impl Iterator<Item = &mut VcpuTracer> {
        self.attachments.iter_mut().filter(|_| !self.is_nested).map(|it| &mut it.tracer)
    }

    /// Says whether the next batch ends in a nested guest.
    pub fn set_nested(&mut self, is_nested: bool) {
        // If no flow came at the last VM exit, none was wanted.
        self.before_entry.take_if(|_| !self.is_nested);
        self.is_nested = is_nested;
    }

    pub fn crash(&self) {
        self.attachments.iter().for_each(|it| it.tracer.crash());
    }

    pub fn on_code_page(&mut self, state: &VcpuState, code: MappedCode, tsc: u64) {
        for it in self.attachments.iter_mut().filter(|it| it.requests.code && !self.is_nested) {
            it.tracer.on_code_page(state, code, tsc);
        }
    }

    pub fn knows_code(&self, state: &VcpuState, code: MappedCode) -> bool {
        let knows = |it: &Attachment| !it.requests.code || it.tracer.knows_code(state, code);
        !self.is_nested && self.attachments.iter().all(knows)
    }

    #[inline]
    pub fn hit(&mut self, point: Tracepoint) {
        self.attachments.iter_mut().for_each(|it| it.triggers.hit(point));
    }

    #[inline]
    pub fn demand(&self) -> Demand {
        self.attachments.iter().fold(Demand::OFF, |demand, it| demand.and(it.tracer.demand()))
    }

    #[inline]
    pub fn flow(&mut self, batch: Batch<'_>) {
        // To the tracers, a VM entry is a jump straight to where the VM exit leads.
        if self.is_nested {
            self.before_entry.get_or_insert_with(|| batch.branches.into());
        } else if let Some(branches) = self.before_entry.take()
            && let Some(&to) = batch.end.destination()
        {
            self.deliver(Batch { branches: &branches, end: Event::FarJump(to), tsc: batch.tsc });
        } else {
            self.deliver(batch);
        }
    }

    #[inline]
    fn deliver(&mut self, batch: Batch<'_>) {
        self.tracers().for_each(|tracer| tracer.flow(batch));
        for it in self.attachments.iter_mut().filter(|it| it.triggers.is_enabled(Tracepoint::Loss))
        {
            let before = std::mem::replace(&mut it.gaps, self.manager.ledger().gaps(self.vcpu));
            (before..it.gaps).for_each(|_| it.triggers.hit(Tracepoint::Loss));
        }
    }

    /// Passes on the last of the trace, at the end of the run.
    pub fn finish(&mut self) {
        self.attachments.iter_mut().for_each(|it| it.tracer.finish());
    }
}

impl Attachment {
    fn handle_requests(
        &mut self,
        manager: &TraceManager,
        vcpu: u8,
        state: &VcpuState,
        tsc: u64,
    ) -> Result<Update, Error> {
        let Self { trace, tracer, triggers, .. } = self;
        triggers.take_due().for_each(|(sampler, due)| tracer.sample(sampler, due, state, tsc));
        if !tracer.needs_refresh() {
            return Ok(Update::None);
        }
        let requests = tracer.refresh(state, tsc)?;
        if requests == self.requests {
            return Ok(Update::UserCode);
        }
        triggers.set_running(
            &trace.triggers,
            &requests.samplers,
            manager.kicker_for_events(),
            vcpu,
        )?;
        (self.requests, self.gaps) = (requests, manager.ledger().gaps(vcpu));
        Ok(Update::AllCode)
    }
}
