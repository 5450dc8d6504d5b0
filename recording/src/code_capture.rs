//! Looks for the code behind flow that comes from the host's PT, which announces none.
//!
//! Such flow shows only the targets of indirect branches and events, and comes a little late. So
//! wherever a target's page is news, every page of code around it is saved, as it is by then. User
//! code that changes is noticed only if such a target lies in it; the kernel's has [`return_probes`](crate::return_probes).

use std::collections::HashSet;

use flow::{Batch, Event, Kind};
use introspect::{Ram, Space};
use parking_lot::Mutex;
use x86::{PAGE_SIZE, VcpuState};

use crate::sideband::{Process, Sideband};

/// How far to look to each side: as far as a fault maps pages, and in a part of an address space
/// that is new altogether, as far as direct branches go in all but the largest programs.
const NEAR: u64 = 256 << 10;
const FAR: u64 = 32 << 20;

const RECENT_PAGES: usize = 256;
const MAX_AREAS: usize = 1 << 16;

pub struct CodeCapture {
    /// Control registers, with the CR3 of the flow.
    state: VcpuState,
    /// The pages that have been looked at since CR3 last changed, or the guest last ran.
    recent: [u64; RECENT_PAGES],
    areas: HashSet<(u32, u64)>,
    /// Known pages of the kernel's image. What they hold now may be the result of a patch that flow has yet to reach.
    put_off: HashSet<u64>,
    /// The time of the last far transfer, when decoders last looked at the mappings.
    tsc: u64,
}

impl CodeCapture {
    pub fn new(tsc: u64) -> Self {
        Self {
            state: VcpuState::reset(),
            recent: [1; RECENT_PAGES],
            areas: HashSet::new(),
            put_off: HashSet::new(),
            tsc,
        }
    }

    /// Flow goes on from `state`.
    pub fn resume(
        &mut self,
        state: &VcpuState,
        pid: u32,
        ram: &dyn Ram,
        sideband: &Mutex<Sideband>,
    ) {
        self.state = state.clone();
        self.look_afresh();
        self.look_at(state.code_address(state.rip), pid, ram, sideband);
    }

    /// Flow has caught up with the guest's memory, at `tsc`.
    pub fn catch_up(&mut self, tsc: u64, sideband: &Mutex<Sideband>) {
        sideband.lock().review_kernel_pages(self.put_off.drain(), tsc);
        self.look_afresh();
    }

    fn look_afresh(&mut self) {
        self.recent = [1; RECENT_PAGES];
    }

    /// `pids` are those of the process during the batch, and after it.
    pub fn flow(
        &mut self,
        batch: &Batch<'_>,
        pids: [u32; 2],
        ram: &dyn Ram,
        sideband: &Mutex<Sideband>,
    ) {
        for record in batch.branches.iter().filter(|record| record.kind() == Kind::Jump) {
            self.look_at(record.address(), pids[0], ram, sideband);
        }
        let cr3 = if let Event::Cr3Somewhere(cr3) = batch.end {
            Some(cr3)
        } else {
            batch.end.destination().map(|to| to.cr3)
        };
        if let Some(cr3) = cr3.filter(|&cr3| cr3 != self.state.cr3) {
            self.state.cr3 = cr3;
            self.look_afresh();
        }
        if let Some(to) = batch.end.destination() {
            self.tsc = batch.tsc;
            self.look_at(to.ip, pids[1], ram, sideband);
        }
    }

    #[inline]
    fn look_at(&mut self, ip: u64, pid: u32, ram: &dyn Ram, sideband: &Mutex<Sideband>) {
        let (page, slot) = (ip & !(PAGE_SIZE - 1), (ip / PAGE_SIZE) as usize % RECENT_PAGES);
        if self.recent[slot] == page {
            return;
        }
        let (space, mut sideband) = (Space { ram, state: &self.state }, sideband.lock());
        if sideband.has_page_of_image(page) {
            self.recent[slot] = page;
            self.put_off.insert(page);
            return;
        }
        let process = Process { pid, task: 0 };
        // A page that is not there yet is looked at again after its fault. One that is no longer there
        // is most often that of a fork, which has run another program since.
        let Some(since) = sideband.note_code(&self.state, process, page, self.tsc) else {
            return sideband.inherit(pid, page, self.tsc);
        };
        self.recent[slot] = page;
        if since == self.tsc {
            if self.areas.len() == MAX_AREAS {
                self.areas.clear();
            }
            let reach = if self.areas.insert((pid, page / FAR)) { FAR } else { NEAR };
            for direction in [-1, 1] {
                // A fault maps several pages. If some were left out here, a target in the others would be no news.
                let mut was_news = false;
                for distance in (PAGE_SIZE..=FAR + NEAR).step_by(PAGE_SIZE as usize) {
                    if distance > reach && !was_news {
                        break;
                    }
                    let page = page.wrapping_add_signed(direction * distance as i64);
                    was_news = space.is_executable(page)
                        && !sideband.has_page_of_image(page)
                        && sideband.note_code(&self.state, process, page, self.tsc)
                            == Some(self.tsc);
                }
            }
        }
    }
}
