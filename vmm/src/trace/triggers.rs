//! What makes a sample due: the host's perf events on a vCPU's thread, and ptvmm's own tracepoints.

use std::os::fd::AsFd;
use std::sync::Arc;

use perf_host::{Rate, Sampler, Target};

use crate::error::Error;
use crate::host::kick::{KickOnReadable, VcpuKicker};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracepoint {
    /// A port, MMIO or MSR access has exited to ptvmm.
    Exit,
    Msr,
    Pmi,
    Handover,
    /// The ledger has a new gap.
    Loss,
}

impl Tracepoint {
    pub const NAMES: [(&str, Self); 5] = [
        ("exit", Self::Exit),
        ("msr", Self::Msr),
        ("pmi", Self::Pmi),
        ("handover", Self::Handover),
        ("loss", Self::Loss),
    ];
}

#[derive(Clone, Debug)]
pub enum Trigger {
    /// One of the host's events, by its name, which has yet to be [resolved](Self::resolve).
    Named(String, Rate),
    Host(String, Target, Rate),
    /// One of ptvmm's tracepoints, with its period.
    Tracepoint(Tracepoint, u64),
    /// The entry to a function of the guest's kernel, which the tracer probes.
    Function,
}

impl Trigger {
    /// Looks up the host's event, which a vCPU's sandbox forbids, and checks that it opens. On the
    /// software CPU the guest is user code, so permission to sample user code is enough.
    pub fn resolve(self, uses_kvm: bool) -> Result<Self, Error> {
        let Self::Named(name, rate) = self else { return Ok(self) };
        let tried = |target| Sampler::start(target, rate).map(|_| target);
        let target = Target::named(&name).and_then(|target| match tried(target) {
            Err(error)
                if error.errno == Some(libc::EACCES) && !uses_kvm && !target.is_tracepoint() =>
            {
                tried(target.user_only())
            }
            result => result,
        });
        match target {
            Ok(target) => Ok(Self::Host(name, target, rate)),
            Err(error) => Err(Error::Sampler(name, error)),
        }
    }
}

struct Countdown {
    point: Tracepoint,
    period: u64,
    hits: u64,
}

/// The triggers that are running on one vCPU, each with the number of its sampler.
#[derive(Default)]
pub struct Triggers {
    on_host: Vec<(usize, Sampler, Option<KickOnReadable>)>,
    tracepoints: Vec<(usize, Countdown)>,
    /// A bit for each tracepoint that has a user.
    enabled: u8,
    is_due: bool,
}

impl Triggers {
    /// Starts and stops triggers. Must be called on the vCPU's own thread.
    pub fn set_running(
        &mut self,
        all: &[Trigger],
        running: &[bool],
        kicker: Option<&Arc<VcpuKicker>>,
        vcpu: u8,
    ) -> Result<(), Error> {
        self.on_host.retain(|it| running[it.0]);
        self.tracepoints.retain(|it| running[it.0]);
        for (index, trigger) in all.iter().enumerate().filter(|it| running[it.0]) {
            if self.on_host.iter().any(|it| it.0 == index)
                || self.tracepoints.iter().any(|it| it.0 == index)
            {
                continue;
            }
            if let &Trigger::Tracepoint(point, period) = trigger {
                self.tracepoints.push((index, Countdown { point, period, hits: 0 }));
            } else if let &Trigger::Host(ref name, target, rate) = trigger {
                let sampler =
                    Sampler::start(target, rate).map_err(|it| Error::Sampler(name.clone(), it))?;
                let kick = kicker.map(|it| it.kick_when_readable(vcpu, sampler.as_fd()));
                self.on_host.push((index, sampler, kick.transpose()?));
            }
        }
        self.enabled = self.tracepoints.iter().fold(0, |bits, it| bits | 1 << it.1.point as u8);
        Ok(())
    }

    #[inline]
    pub fn is_enabled(&self, point: Tracepoint) -> bool {
        self.enabled >> point as u8 & 1 != 0
    }

    #[inline]
    pub fn hit(&mut self, point: Tracepoint) {
        if self.is_enabled(point) {
            for (_, countdown) in self.tracepoints.iter_mut().filter(|it| it.1.point == point) {
                countdown.hits += 1;
                self.is_due |= countdown.hits >= countdown.period;
            }
        }
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.is_due || self.on_host.iter().any(|it| it.1.has_records())
    }

    /// Each sampler with samples due, and their number.
    pub fn take_due(&mut self) -> impl Iterator<Item = (usize, u64)> {
        self.is_due = false;
        let on_host = self.on_host.iter_mut().map(|(index, sampler, _)| {
            let samples = sampler.take();
            (*index, samples.taken + samples.lost)
        });
        let tracepoints =
            self.tracepoints.iter_mut().map(|(index, Countdown { period, hits, .. })| {
                (*index, std::mem::replace(hits, *hits % *period) / *period)
            });
        on_host.chain(tracepoints).filter(|it| it.1 > 0)
    }
}
