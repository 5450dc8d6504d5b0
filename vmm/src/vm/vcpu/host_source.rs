//! The host source: while a vCPU runs on KVM, the host's PT traces its thread and gives its flow.

use std::os::fd::AsFd;

use cpu::FlowSink;
use flow::TraceContext;
use flow::ledger::Cause;
use perf_host::{Chunk, Tracer};
use pt::host::{ClockSample, Rewriter};
use x86::VcpuState;

use super::Vcpu;
use crate::error::Error;
use crate::host::HostPt;
use crate::host::kick::{KICK, KickOnReadable};

/// The one event of a vCPU's thread, which all its sinks share.
pub struct HostSource {
    tracer: Tracer,
    rewriter: Rewriter,
    running: bool,
    _kick: KickOnReadable,
}

fn now(vcpu: &Vcpu) -> ClockSample {
    ClockSample { tsc: vcpu.tsc.now(), offset: vcpu.tsc.offset() }
}

impl HostSource {
    /// Must be called on the vCPU's own thread.
    pub fn open(host: &HostPt, vcpu: &Vcpu) -> Result<Self, Error> {
        let tracer = host.open().map_err(Error::NoHostPt)?;
        // The guest keeps running until the kick, and a signal arrives sooner than the event
        // loop's.
        tracer.signal_this_thread(KICK)?;
        let _kick = vcpu.vm.control.kicker.kick_when_readable(vcpu.id, tracer.as_fd())?;
        let rewriter = Rewriter::new(host.format, TraceContext::flat(0, 0), now(vcpu))
            .with_tip_order(host.tip_order);
        Ok(Self { tracer, rewriter, running: false, _kick })
    }

    pub fn is_running(&self) -> bool {
        self.running
    }

    /// Traces the guest from where it now waits.
    pub fn start(&mut self, state: &VcpuState, vcpu: &mut Vcpu) -> Result<(), Error> {
        let now = now(vcpu);
        vcpu.tracing.tracers().for_each(|it| it.start_host_source(state, now.tsc));
        self.rewriter.resume_at(TraceContext::of(state), now);
        self.running = true;
        Ok(self.tracer.enable()?)
    }

    /// Delivers all flow up to where the guest now waits.
    pub fn stop(&mut self, context: TraceContext, vcpu: &mut Vcpu) -> Result<(), Error> {
        self.pause_and_drain(vcpu)?;
        self.running = false;
        self.rewriter.flush(context, now(vcpu), &mut |batch| vcpu.flow(batch));
        Ok(())
    }

    /// Delivers whatever the host has reported.
    pub fn drain_if_ready(&mut self, vcpu: &mut Vcpu) -> Result<(), Error> {
        if self.running && self.tracer.has_records() {
            self.pause_and_drain(vcpu)?;
            self.tracer.enable()?;
        }
        Ok(())
    }

    /// Draining while enabled would trace the parser, which would then never finish.
    fn pause_and_drain(&mut self, vcpu: &mut Vcpu) -> Result<(), Error> {
        self.tracer.disable()?;
        let (rewriter, now) = (&mut self.rewriter, now(vcpu));
        self.tracer.drain(|piece| match piece {
            Chunk::Trace(bytes) => rewriter.feed(bytes, now, &mut |batch| vcpu.flow(batch)),
            Chunk::Loss(_) => rewriter.lose(Cause::HostBufferFull),
        })?;
        vcpu.tracing.tracers().for_each(|it| it.on_host_source_drained(now.tsc));
        Ok(())
    }
}
