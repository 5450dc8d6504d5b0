//! Connects a vCPU to the host's recorders and samplers.

use std::sync::Arc;

use cpu::Cpu;
use pt::flow::{Batch, Demand};
use recording::{Observatory, Observer, Wishes};
use x86::VcpuState;

use super::board::Board;
use super::trial::Lookout;
use super::triggers::{Tracepoint, Trigger, Triggers};
use crate::error::Error;

/// What the host observes of a machine.
#[derive(Clone)]
pub struct Observation {
    pub observatory: Arc<Observatory>,
    pub triggers: Arc<[Trigger]>,
}

/// With no observation, it asks for nothing.
pub struct Observing {
    pub observer: Option<Observer>,
    pub triggers: Triggers,
    pub wishes: Wishes,
    /// The software CPU has yet to hear of a refresh, and whether that changed the wishes.
    untold: Option<bool>,
    /// The vCPU's gaps, while there is a tracepoint on them.
    gaps: u64,
    vcpu: u8,
}

impl Observing {
    pub fn new(vcpu: u8, board: &Board) -> Self {
        let observer =
            board.observation.as_ref().map(|it| Observer::new(it.observatory.clone(), vcpu));
        Self {
            observer,
            triggers: Triggers::default(),
            wishes: Wishes::default(),
            untold: None,
            gaps: 0,
            vcpu,
        }
    }

    /// Whether the vCPU is to stop, and to call [`attend`](Self::attend).
    #[inline]
    pub fn needs_attention(&self) -> bool {
        self.observer.as_ref().is_some_and(|it| it.needs_refresh() || self.triggers.is_due())
    }

    /// Takes samples, and starts and stops consumers. All flow must have been delivered.
    pub fn attend(&mut self, board: &Board, state: &VcpuState, tsc: u64) -> Result<(), Error> {
        let (Some(observer), Some(observation)) = (&mut self.observer, &board.observation) else {
            return Ok(());
        };
        self.triggers
            .take_due()
            .for_each(|(sampler, due)| observer.sample(sampler, due, state, tsc));
        if observer.needs_refresh() {
            let wishes = observer.refresh(state, tsc)?;
            let has_changed = wishes != self.wishes;
            if has_changed {
                self.triggers.keep_running(
                    &observation.triggers,
                    &wishes.samplers,
                    board,
                    self.vcpu,
                )?;
                self.gaps = board.ledger.gaps(self.vcpu);
            }
            (self.wishes, self.untold) = (wishes, Some(has_changed || self.untold == Some(true)));
        }
        Ok(())
    }

    /// Tells the software CPU what is wanted. A `lookout` has probes of its own.
    pub fn instruct(&mut self, cpu: &mut Cpu, lookout: Option<&mut Lookout>) {
        match lookout {
            Some(it) if it.has_news() || self.untold.is_some() => {
                it.set_probes(cpu, &self.wishes.probes)
            }
            None if self.untold.is_some() => cpu.set_probes(self.wishes.probes.clone()),
            _ => {}
        }
        if let Some(has_changed) = self.untold.take() {
            cpu.announce_code(self.wishes.code, !has_changed);
        }
    }

    #[inline]
    pub fn demand(&self) -> Demand {
        self.observer.as_ref().map_or(Demand::OFF, Observer::demand)
    }

    #[inline]
    pub fn flow(&mut self, batch: Batch<'_>, board: &Board) {
        let Some(observer) = &mut self.observer else { return };
        observer.flow(batch);
        if self.triggers.is_enabled(Tracepoint::Loss) {
            let before = std::mem::replace(&mut self.gaps, board.ledger.gaps(self.vcpu));
            (before..self.gaps).for_each(|_| self.triggers.hit(Tracepoint::Loss));
        }
    }
}
