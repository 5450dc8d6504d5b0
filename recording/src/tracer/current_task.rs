//! Tracks the task that one vCPU runs.

use flow::TraceContext;
use introspect::{Linux, Memory, Task};
use x86::PAGE_SIZE;

use crate::sideband::Process;

/// A process whose pid cannot be read gets this plus the page number of its CR3.
const SYNTHETIC_PID_BASE: u32 = 1 << 30;

#[derive(Default)]
pub struct CurrentTask {
    pub task: Task,
    /// The address of its `task_struct`, or 0.
    address: u64,
    /// The physical address of the per-CPU `current_task`, and the value last read there.
    slot: Option<u64>,
    slot_value: u64,
    /// The CR3 with which user code last ran.
    user_cr3: u64,
}

impl CurrentTask {
    pub fn process(&self) -> Process {
        Process { pid: self.task.pid, task: self.address }
    }

    /// Checks for a task switch, and says whether there was one. `context` is where a far transfer
    /// has taken the vCPU, if there was one.
    #[inline]
    pub fn poll(&mut self, linux: Option<&Linux>, cpu: u8, context: Option<&TraceContext>) -> bool {
        let user_cr3 =
            context.filter(|context| context.cpl != 0).map_or(self.user_cr3, |context| context.cr3);
        // The slot moves while Linux boots, before any user code has run.
        let is_settled = self.slot.is_some() && self.user_cr3 != 0 || context.is_none();
        if (self.read_slot(linux), user_cr3) == (self.slot_value, self.user_cr3) && is_settled {
            return false;
        }
        self.user_cr3 = user_cr3;
        self.slot = linux.and_then(|linux| linux.current_task_slot(cpu));
        // The slot is stale from the entry of `__switch_to` until that function writes it.
        let slot_value = self.read_slot(linux);
        if std::mem::replace(&mut self.slot_value, slot_value) != slot_value {
            self.address = slot_value;
        }
        self.read(linux)
    }

    #[inline]
    fn read_slot(&self, linux: Option<&Linux>) -> u64 {
        let mut word = [0; 8];
        let read = linux.zip(self.slot).and_then(|(linux, slot)| linux.ram().read(slot, &mut word));
        read.map_or(0, |()| u64::from_le_bytes(word))
    }

    /// Switches to the task at `address`, and says whether it differs from the current one.
    pub fn switch(&mut self, linux: Option<&Linux>, address: u64) -> bool {
        self.address = address;
        self.read(linux)
    }

    /// Reads its ids and its name again, and says whether they have changed.
    pub fn read(&mut self, linux: Option<&Linux>) -> bool {
        let task = linux.and_then(|linux| linux.task(self.address)).unwrap_or_else(|| {
            let pid = SYNTHETIC_PID_BASE | (self.user_cr3 / PAGE_SIZE) as u32;
            Task { pid, tid: pid, name: format!("cr3-{:x}", self.user_cr3).into() }
        });
        std::mem::replace(&mut self.task, task) != self.task
    }
}
