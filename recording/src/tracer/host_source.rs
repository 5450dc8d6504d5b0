//! The hooks for flow that comes from the host's PT, which reports neither code nor probes.

use flow::TraceContext;
use x86::VcpuState;

use super::VcpuTracer;
use super::code_capture::CodeCapture;
use super::current_task::CurrentTask;
use crate::consumers::recorder::Recorder;
use crate::consumers::ring::TraceRing;

impl VcpuTracer {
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
    pub fn on_host_source_drained(&mut self, tsc: u64) {
        self.return_probes.rearm();
        self.code_capture.iter_mut().for_each(|it| it.catch_up(tsc, &self.session.sideband));
    }

    /// Must be called when flow starts to come from another source.
    pub fn change_source(&mut self) {
        self.code_capture = None;
        self.recorder.iter_mut().for_each(Recorder::change_source);
        self.for_each_ring(TraceRing::change_source);
    }
}
