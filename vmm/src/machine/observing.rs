//! Connects a vCPU to the host's recorders and samplers.

use std::sync::Arc;

use cpu::Cpu;
use flow::{Batch, Branch, Demand, Event};
use recording::{Observer, Wishes};
use x86::VcpuState;

use super::board::Board;
use super::observations::{Observation, Observations};
use super::trial::Lookout;
use super::triggers::{Tracepoint, Triggers};
use crate::error::Error;

/// A vCPU's part in one observation.
struct Post {
    observation: Arc<Observation>,
    observer: Observer,
    triggers: Triggers,
    wishes: Wishes,
    /// The vCPU's gaps, while there is a tracepoint on them.
    gaps: u64,
}

/// With no observation, it asks for nothing.
pub struct Observing {
    all: Arc<Observations>,
    /// That of the list from which the posts come.
    generation: u64,
    posts: Vec<Post>,
    /// The software CPU has yet to hear of a refresh, and whether that changed the wishes.
    untold: Option<bool>,
    vcpu: u8,
    records_with_host_pt: bool,
    /// The guest runs a guest of its own, whose memory the observers cannot read.
    is_nested: bool,
    /// The branches that led to that, until it exits.
    before_entry: Option<Vec<Branch>>,
}

impl Observing {
    pub fn new(vcpu: u8, board: &Board) -> Self {
        Self {
            all: board.observations.clone(),
            generation: 0,
            posts: Vec::new(),
            untold: None,
            is_nested: false,
            before_entry: None,
            vcpu,
            records_with_host_pt: board.records_with_host_pt,
        }
    }

    /// Whether the vCPU is to stop, and to call [`attend`](Self::attend).
    #[inline]
    pub fn needs_attention(&self) -> bool {
        let is_due = |it: &Post| it.observer.needs_refresh() || it.triggers.is_due();
        (self.generation != self.all.generation() || self.posts.iter().any(is_due))
            && !self.is_nested
    }

    /// Hears whether the next batch ends in a nested guest.
    pub fn expect_nested(&mut self, is_nested: bool) {
        // If no flow came at the last exit, none was wanted.
        self.before_entry.take_if(|_| !self.is_nested);
        self.is_nested = is_nested;
    }

    /// Takes samples, and starts and stops consumers. All flow must have been delivered.
    pub fn attend(&mut self, board: &Board, state: &VcpuState, tsc: u64) -> Result<(), Error> {
        let generation = self.all.generation();
        self.before_entry = None;
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.follow_list();
        }
        for mut post in std::mem::take(&mut self.posts) {
            match post.attend(board, self.vcpu, state, tsc) {
                Ok(has_changed) => {
                    self.untold = self.untold.max(has_changed);
                    self.posts.push(post);
                }
                Err(error) if post.observation.is_vital => return Err(error),
                Err(error) => {
                    post.observation.failure.lock().get_or_insert(error);
                    self.untold = Some(true);
                }
            }
        }
        self.all.acknowledge(self.vcpu, generation);
        Ok(())
    }

    fn follow_list(&mut self) {
        let running = self.all.running();
        let has_ended =
            |post: &mut Post| !running.iter().any(|it| Arc::ptr_eq(it, &post.observation));
        self.posts.extract_if(.., has_ended).for_each(|mut post| post.observer.finish());
        for observation in running {
            if !self.posts.iter().any(|post| Arc::ptr_eq(&observation, &post.observation)) {
                let observer = Observer::new(observation.observatory.clone(), self.vcpu);
                let (triggers, wishes, gaps) = Default::default();
                self.posts.push(Post { observation, observer, triggers, wishes, gaps });
            }
        }
        self.untold = Some(true);
    }

    /// Passes on the last of the trace, at the end of the run.
    pub fn finish(&mut self) {
        self.posts.iter_mut().for_each(|post| post.observer.finish());
    }

    /// Tells the software CPU what is wanted. A `lookout` has probes of its own.
    pub fn instruct(&mut self, cpu: &mut Cpu, lookout: Option<&mut Lookout>) {
        let wishes = || self.posts.iter().map(|post| &post.wishes);
        let probes = || wishes().flat_map(|it| it.probes.clone()).collect::<Vec<_>>();
        match lookout {
            Some(it) if it.has_news() || self.untold.is_some() => it.set_probes(cpu, &probes()),
            None if self.untold.is_some() => cpu.set_probes(probes()),
            _ => {}
        }
        if let Some(has_changed) = self.untold.take() {
            cpu.report_code_pages(wishes().any(|it| it.code), !has_changed);
        }
    }

    /// Whether the host's PT will not do as the source.
    pub fn needs_software_cpu(&self) -> bool {
        let needs = |it: &Wishes| it.software_cpu || it.code && !self.records_with_host_pt;
        self.posts.iter().any(|post| needs(&post.wishes))
    }

    /// None while a nested guest runs, whose addresses may be those of probes.
    pub fn observers(&mut self) -> impl Iterator<Item = &mut Observer> {
        self.posts.iter_mut().filter(|_| !self.is_nested).map(|post| &mut post.observer)
    }

    pub fn crash(&self) {
        self.posts.iter().for_each(|post| post.observer.crash());
    }

    pub fn runs_code(&mut self, state: &VcpuState, page: u64, tsc: u64) {
        for post in self.posts.iter_mut().filter(|post| post.wishes.code && !self.is_nested) {
            post.observer.runs_code(state, page, tsc);
        }
    }

    #[inline]
    pub fn hit(&mut self, point: Tracepoint) {
        self.posts.iter_mut().for_each(|post| post.triggers.hit(point));
    }

    #[inline]
    pub fn demand(&self) -> Demand {
        self.posts.iter().fold(Demand::OFF, |demand, post| demand.and(post.observer.demand()))
    }

    #[inline]
    pub fn flow(&mut self, batch: Batch<'_>, board: &Board) {
        // To the observers, a VM entry is a jump straight to where the exit leads.
        if self.is_nested {
            self.before_entry.get_or_insert_with(|| batch.branches.into());
        } else if let Some(branches) = self.before_entry.take()
            && let Some(&to) = batch.end.destination()
        {
            self.pass_on(
                Batch { branches: &branches, end: Event::FarJump(to), tsc: batch.tsc },
                board,
            );
        } else {
            self.pass_on(batch, board);
        }
    }

    #[inline]
    fn pass_on(&mut self, batch: Batch<'_>, board: &Board) {
        self.observers().for_each(|observer| observer.flow(batch));
        for post in self.posts.iter_mut().filter(|it| it.triggers.is_enabled(Tracepoint::Loss)) {
            let before = std::mem::replace(&mut post.gaps, board.ledger.gaps(self.vcpu));
            (before..post.gaps).for_each(|_| post.triggers.hit(Tracepoint::Loss));
        }
    }
}

impl Post {
    /// If there was a refresh, says whether it changed the wishes.
    fn attend(
        &mut self,
        board: &Board,
        vcpu: u8,
        state: &VcpuState,
        tsc: u64,
    ) -> Result<Option<bool>, Error> {
        self.triggers
            .take_due()
            .for_each(|(sampler, due)| self.observer.sample(sampler, due, state, tsc));
        if !self.observer.needs_refresh() {
            return Ok(None);
        }
        let wishes = self.observer.refresh(state, tsc)?;
        let has_changed = wishes != self.wishes;
        if has_changed {
            self.triggers.keep_running(
                &self.observation.triggers,
                &wishes.samplers,
                board,
                vcpu,
            )?;
            self.gaps = board.ledger.gaps(vcpu);
        }
        self.wishes = wishes;
        Ok(Some(has_changed))
    }
}
