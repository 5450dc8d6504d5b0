//! Records the pages of code that the software CPU reports.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use flow::MappedCode;
use introspect::{KERNEL_MAP, is_kernel_address};
use pt::encoder::Config;
use x86::VcpuState;

use super::VcpuTracer;
use crate::consumers::recorder::Recorder;
use crate::consumers::ring::TraceRing;

impl VcpuTracer {
    /// Records a page of code, which is about to run. All flow must have been delivered.
    pub fn on_code_page(&mut self, state: &VcpuState, code: MappedCode, tsc: u64) {
        let page = code.address;
        // A kernel starts in the lower half, as does each further processor.
        if state.cpl() == 0 && !is_kernel_address(page) {
            self.has_left_kernel = true;
        } else if page >= KERNEL_MAP
            && std::mem::take(&mut self.has_left_kernel)
            && self.session.sideband.lock().reset_if_rebooted(state, tsc)
        {
            self.session.on_reboot();
        }
        if self.session.ended_by_reboot.load(Relaxed) {
            return self.finish_recorder();
        }
        self.find_linux(state);
        // Record kernel pages even in an untraced context, because they are reported only once.
        let may_be_traced = |it: &Config| if state.cpl() == 0 { it.kernel } else { it.user };
        if !self.configs.iter().any(may_be_traced) || state.cpl() != 0 && !self.is_traced {
            return;
        }
        let since = self.record_code(state, page, tsc);
        if since.is_some() && state.cpl() != 0 {
            self.session.sideband.lock().note_version(state, self.cpu, self.current.task.pid, code);
        }
        if since.is_some_and(|since| since > self.last_sync_tsc || since == tsc) {
            self.write_psb(tsc);
        }
    }

    /// Says that the next batch may have run code whose change another vCPU has recorded meanwhile.
    pub fn on_stale_code(&mut self) {
        self.recorder.iter_mut().for_each(Recorder::expect_stale_code);
        self.for_each_ring(TraceRing::expect_stale_code);
    }

    /// Whether [`on_code_page`](Self::on_code_page) would find nothing to record.
    pub fn knows_code(&self, state: &VcpuState, code: MappedCode) -> bool {
        let is_recorded = || {
            let sideband = self.session.sideband.lock();
            let since = sideband.unchanged_since(self.cpu, self.current.task.pid, code);
            since.is_some_and(|it| it <= self.last_sync_tsc)
        };
        state.cpl() != 0 && (!self.is_traced || is_recorded())
    }

    /// A vfork child has a new pid but the same CR3, so nothing else has its pages reported.
    #[inline]
    pub(super) fn note_user_context(&mut self, cr3: u64) {
        let pid = self.current.task.pid;
        let (old_pid, old_cr3) = std::mem::replace(&mut self.last_user_context, (pid, cr3));
        if old_pid != pid && old_cr3 == cr3 && self.code_capture.is_none() {
            self.generation = 0;
        }
    }

    pub(super) fn record_code(&self, state: &VcpuState, page: u64, tsc: u64) -> Option<u64> {
        let mut sideband = self.session.sideband.lock();
        let since = sideband.record_code(state, self.current.process(), page, tsc);
        if sideband.take_evicted_running() {
            self.session.generation.fetch_add(1, SeqCst);
        }
        since
    }
}
