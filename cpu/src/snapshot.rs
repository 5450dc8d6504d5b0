//! All of a vCPU's state, for moving it to or from another accelerator.

use x86::VcpuState;

use crate::interrupt::Cause;
use crate::step::{XSAVE_SIZE, load_fpu, store_fpu};
use crate::vcpu::{Cpu, Events};

/// A vCPU between two instructions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// The integer and system registers.
    pub state: VcpuState,
    /// The x87, SSE and AVX registers, in XSAVE64's standard format.
    pub xsave: [u8; XSAVE_SIZE],
    /// It waits in a HLT, and RIP is after that.
    pub halted: bool,
    /// The last instruction holds off interrupts until the next has run.
    pub shadow: bool,
    /// An NMI's handler has not reached an IRET yet.
    pub nmi_blocked: bool,
    /// The vector and the error code of an event that was accepted, but is not delivered yet.
    pub undelivered: Option<(u8, Option<u32>)>,
}

impl Cpu {
    /// The vCPU as it is now.
    pub fn save(&self) -> Snapshot {
        let Events { halted, shadow, nmi_blocked, undelivered, .. } = self.events;
        let (state, xsave) = (self.state.clone(), store_fpu(&self.fpu));
        Snapshot { state, xsave, halted, shadow, nmi_blocked, undelivered }
    }

    /// Loads `snapshot`. Since another accelerator may have written RAM, all translations are dropped.
    pub fn restore(&mut self, snapshot: Snapshot) {
        let Snapshot { state, xsave, halted, shadow, nmi_blocked, undelivered } = snapshot;
        self.state = state;
        self.vmx.reset();
        let shadow = shadow && !halted;
        self.events = Events { halted, shadow, nmi_blocked, undelivered, debug_hits: 0 };
        load_fpu(&mut self.fpu, &xsave);
        self.jit().drop_everything();
    }
}

impl Events {
    pub fn take_pending_event(&mut self) -> Option<Cause> {
        let (vector, error_code) = self.undelivered.take()?;
        self.halted = false;
        Some(Cause::External { vector, error_code })
    }
}
