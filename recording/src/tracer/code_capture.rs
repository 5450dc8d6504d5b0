//! Hardware PT carries no code, so this copies the guest's pages around branch targets.
//!
//! Flow from the host's PT shows only the targets of indirect branches and events, and arrives a
//! little late. Whenever a target is in a new page, the executable pages around it are saved too.
//! Changed user code is noticed only if such a target lies in it. Kernel patches are detected by
//! [`return_probes`](super::return_probes).

use std::collections::HashSet;

use flow::{Batch, Event, Kind};
use introspect::{AddressSpace, Ram};
use parking_lot::Mutex;
use x86::{PAGE_SIZE, VcpuState};

use crate::sideband::{Process, Sideband};

/// How far to scan on each side of a target. The near range covers a page fault's fault-around. The
/// far one is for a new area of an address space, and covers the direct branches of all but the
/// largest programs.
const NEAR_RANGE: u64 = 256 << 10;
const FAR_RANGE: u64 = 32 << 20;

const RECENT_PAGES: usize = 256;
const MAX_AREAS: usize = 1 << 16;

pub struct CodeCapture {
    /// Control registers, with the CR3 of the flow.
    state: VcpuState,
    /// A direct-mapped cache of the pages checked since CR3 changed or the guest last ran.
    recent: [u64; RECENT_PAGES],
    scanned_areas: HashSet<(u32, u64)>,
    /// Kernel image pages to rescan once the flow has caught up. Until then they may hold a patch
    /// that the flow has not reached.
    deferred: HashSet<u64>,
    /// The time of the last far transfer, when decoders last looked at the mappings.
    tsc: u64,
}

impl CodeCapture {
    pub fn new(tsc: u64) -> Self {
        Self {
            state: VcpuState::reset(),
            recent: [1; RECENT_PAGES],
            scanned_areas: HashSet::new(),
            deferred: HashSet::new(),
            tsc,
        }
    }

    /// Restarts the capture at `state`.
    pub fn resume(
        &mut self,
        state: &VcpuState,
        pid: u32,
        ram: &dyn Ram,
        sideband: &Mutex<Sideband>,
    ) {
        self.state = state.clone();
        self.clear_recent();
        self.capture_around(state.code_address(state.rip), pid, ram, sideband);
    }

    /// Rescans the deferred pages, now that all flow up to `tsc` has been delivered.
    pub fn catch_up(&mut self, tsc: u64, sideband: &Mutex<Sideband>) {
        sideband.lock().rescan_kernel_pages(self.deferred.drain(), tsc);
        self.clear_recent();
    }

    fn clear_recent(&mut self) {
        self.recent = [1; RECENT_PAGES];
    }

    /// `pids` has the process that runs during the batch, and the one after it.
    pub fn flow(
        &mut self,
        batch: &Batch<'_>,
        pids: [u32; 2],
        ram: &dyn Ram,
        sideband: &Mutex<Sideband>,
    ) {
        for record in batch.branches.iter().filter(|record| record.kind() == Kind::Jump) {
            self.capture_around(record.address(), pids[0], ram, sideband);
        }
        let cr3 = if let Event::Cr3Somewhere(cr3) = batch.end {
            Some(cr3)
        } else {
            batch.end.destination().map(|to| to.cr3)
        };
        if let Some(cr3) = cr3.filter(|&cr3| cr3 != self.state.cr3) {
            self.state.cr3 = cr3;
            self.clear_recent();
        }
        if let Some(to) = batch.end.destination() {
            self.tsc = batch.tsc;
            self.capture_around(to.ip, pids[1], ram, sideband);
        }
    }

    #[inline]
    fn capture_around(&mut self, ip: u64, pid: u32, ram: &dyn Ram, sideband: &Mutex<Sideband>) {
        let (page, slot) = (ip & !(PAGE_SIZE - 1), (ip / PAGE_SIZE) as usize % RECENT_PAGES);
        if self.recent[slot] == page {
            return;
        }
        let (space, mut sideband) = (AddressSpace { ram, state: &self.state }, sideband.lock());
        if sideband.tracks_kernel_image_page(page) {
            self.recent[slot] = page;
            self.deferred.insert(page);
            return;
        }
        let process = Process { pid, task: 0 };
        // A page that is not mapped yet is checked again after its fault. One that is no longer
        // mapped usually belonged to a forked child that has since called exec.
        let Some(since) = sideband.record_code(&self.state, process, page, self.tsc) else {
            return sideband.inherit(pid, page, self.tsc);
        };
        self.recent[slot] = page;
        if since == self.tsc {
            if self.scanned_areas.len() == MAX_AREAS {
                self.scanned_areas.clear();
            }
            let range = if self.scanned_areas.insert((pid, page / FAR_RANGE)) {
                FAR_RANGE
            } else {
                NEAR_RANGE
            };
            for direction in [-1, 1] {
                // A fault maps several pages. Go on to the end of them, because a later target in a
                // saved page would not start another scan.
                let mut was_new = false;
                for distance in (PAGE_SIZE..=FAR_RANGE + NEAR_RANGE).step_by(PAGE_SIZE as usize) {
                    if distance > range && !was_new {
                        break;
                    }
                    let page = page.wrapping_add_signed(direction * distance as i64);
                    was_new = space.is_executable(page)
                        && !sideband.tracks_kernel_image_page(page)
                        && sideband.record_code(&self.state, process, page, self.tsc)
                            == Some(self.tsc);
                }
            }
        }
    }
}
