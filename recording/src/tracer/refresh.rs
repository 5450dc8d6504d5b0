//! Starts and stops a vCPU's consumers, and works out what they need of the accelerator.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use flow::{Demand, TraceContext};
use pt::encoder::Config;
use pt::host::TipOrder;
use x86::VcpuState;

use super::probes::resolve;
use super::{VcpuRequests, VcpuTracer};
use crate::Error;
use crate::consumers::recorder::Recorder;
use crate::consumers::ring::TraceRing;
use crate::options::Format;

impl VcpuTracer {
    /// Whether the vCPU is to stop for a refresh before its next instruction.
    #[inline]
    pub fn needs_refresh(&self) -> bool {
        self.generation != self.session.generation.load(Relaxed)
    }

    /// Starts and stops consumers. All flow must have been delivered. Afterwards every page of user
    /// code counts as new, and if the requests have changed, every page.
    pub fn refresh(&mut self, state: &VcpuState, tsc: u64) -> Result<VcpuRequests, Error> {
        let (session, context, cpu) = (self.session.clone(), TraceContext::of(state), self.cpu);
        let generation = session.generation.load(SeqCst);
        let account = |sink| session.vm.ledger.account(cpu, sink);
        let recording = session
            .consumers
            .recording
            .as_ref()
            .filter(|it| session.is_active(it.options.from_boot) && !it.is_over());
        match recording {
            Some(it) if self.recorder.is_none() => {
                self.recorder =
                    Some(Recorder::start(it.clone(), cpu, account("record"), context, tsc));
            }
            Some(_) => {}
            None => self.recorder.take().into_iter().for_each(Recorder::finish),
        }
        if let Some(flight) = &session.consumers.flight {
            let start = || {
                TraceRing::new(
                    flight.config,
                    flight.options.size,
                    account("flight_recorder"),
                    context,
                    tsc,
                )
            };
            flight.rings[usize::from(cpu)].lock().get_or_insert_with(start);
        }
        let samplers: Vec<_> = session
            .consumers
            .samplers
            .list
            .iter()
            .map(|it| session.is_active(it.options.from_boot))
            .collect();
        let running = || {
            session.consumers.samplers.list.iter().zip(&samplers).filter(|it| *it.1).map(|it| it.0)
        };
        for (index, (ring, &(config, size))) in
            self.rings.iter_mut().zip(&session.consumers.samplers.rings).enumerate()
        {
            if running().any(|sampler| sampler.ring == Some(index)) {
                ring.get_or_insert_with(|| {
                    TraceRing::new(config, size, account("sample"), context, tsc)
                });
            } else {
                *ring = None;
            }
        }

        let rings = self
            .rings
            .iter()
            .flatten()
            .map(TraceRing::config)
            .chain(session.consumers.flight.iter().map(|it| &it.config));
        let configs: Vec<Config> = rings.chain(recording.map(|it| &it.config)).copied().collect();
        self.demand =
            configs.iter().fold(Demand::OFF, |demand, it| demand.and(Demand::new(it.detail())));
        let format = recording.map(|it| it.options.format);
        let has_functions = running().any(|sampler| sampler.options.function.is_some());
        // Function samplers need code reports too, because the kernel is found when its code first
        // runs.
        let code =
            format == Some(Format::Perf) || configs.len() > format.iter().len() || has_functions;
        self.follows_tasks = code;
        let software_cpu = has_functions
            || format == Some(Format::Branches)
            || !configs.iter().all(pt::host::can_serve);
        // Code capture and return probes depend on the order of branch targets.
        let tips_in_order = code || !configs.iter().all(|it| TipOrder::Deferred.can_serve(it));
        self.configs = configs;
        if code {
            self.find_linux(state);
            self.follow_task(Some(&context), tsc);
        }
        self.generation = generation;
        if let Some(linux) = &self.linux {
            self.probes = resolve(&session, linux.as_deref(), code, &samplers, &self.probes)?;
        }
        Ok(VcpuRequests {
            code,
            probes: self.probes.iter().map(|probe| probe.0).collect(),
            software_cpu,
            tips_in_order,
            samplers,
        })
    }
}
