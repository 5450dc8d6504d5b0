//! Follows the task that one vCPU runs.

use flow::TraceContext;
use introspect::{Linux, Memory, Task};
use x86::PAGE_SIZE;

use crate::sideband::Process;

/// Added to the page number of its CR3, this is the pid of a process whose own is not known.
const UNKNOWN_PIDS: u32 = 1 << 30;

#[derive(Default)]
pub struct CurrentTask {
    pub task: Task,
    /// The address of its structure, or 0.
    address: u64,
    /// Where the kernel keeps that address, and what was last read there.
    slot: Option<u64>,
    in_slot: u64,
    /// That of the last user code.
    user_cr3: u64,
}

impl CurrentTask {
    pub fn process(&self) -> Process {
        Process { pid: self.task.pid, task: self.address }
    }

    /// Looks whether it has changed, as it may have with the vCPU at a new `place`.
    #[inline]
    pub fn poll(&mut self, linux: Option<&Linux>, cpu: u8, place: Option<&TraceContext>) -> bool {
        let user_cr3 =
            place.filter(|place| place.cpl != 0).map_or(self.user_cr3, |place| place.cr3);
        // The slot moves while Linux boots, before any user code has run.
        let is_settled = self.slot.is_some() && self.user_cr3 != 0 || place.is_none();
        if (self.read_slot(linux), user_cr3) == (self.in_slot, self.user_cr3) && is_settled {
            return false;
        }
        self.user_cr3 = user_cr3;
        self.slot = linux.and_then(|linux| linux.current_task_slot(cpu));
        // From the entry to `__switch_to` until that writes the slot, the slot is behind.
        let in_slot = self.read_slot(linux);
        if std::mem::replace(&mut self.in_slot, in_slot) != in_slot {
            self.address = in_slot;
        }
        self.read(linux)
    }

    #[inline]
    fn read_slot(&self, linux: Option<&Linux>) -> u64 {
        let mut word = [0; 8];
        let read = linux.zip(self.slot).and_then(|(linux, slot)| linux.ram().read(slot, &mut word));
        read.map_or(0, |()| u64::from_le_bytes(word))
    }

    /// Hears of a switch to the task at `address`, and says whether that is news.
    pub fn switch(&mut self, linux: Option<&Linux>, address: u64) -> bool {
        self.address = address;
        self.read(linux)
    }

    /// Reads its ids and its name again, and says whether they have changed.
    pub fn read(&mut self, linux: Option<&Linux>) -> bool {
        let task = linux.and_then(|linux| linux.task(self.address)).unwrap_or_else(|| {
            let pid = UNKNOWN_PIDS | (self.user_cr3 / PAGE_SIZE) as u32;
            Task { pid, tid: pid, name: format!("cr3-{:x}", self.user_cr3).into() }
        });
        std::mem::replace(&mut self.task, task) != self.task
    }
}
