//! One vCPU, and the loop that runs it.

use std::sync::Arc;

use memory::{Invalidation, InvalidationQueue, Ram};
use x86::{Exception, VcpuState};

use crate::determinism::UnboundedTlb;
use crate::fpu::Fpu;
use crate::interrupt::Cause;
use crate::jit::{Jit, JitState};
use crate::shadow::ShadowTables;
use crate::slice::{Slice, TraceState};
use crate::vmx::{Vmx, VmxConfig};
use crate::window::{WindowPolicy, WindowUse};
use crate::{Accepts, Bus, Error, Signal, Watchpoint};

/// The result of something that may raise an exception in the guest.
pub type Fallible<T = ()> = Result<T, Exception>;

/// Why [`Cpu::run`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The vCPU is halted until a signal that it accepts. Wait for one, then run it again.
    Halted(Accepts),
    /// The bus answered [`Signal::Stop`], or a probe or a watchpoint stopped it.
    Stopped,
    /// A triple fault shut the processor down.
    Shutdown,
}

/// The halt, interrupt and debug state between two instructions.
#[derive(Clone, Default)]
pub struct Events {
    pub halted: bool,
    /// The last instruction holds off interrupts until the next has run.
    pub shadow: bool,
    /// An NMI's handler has not reached an IRET yet.
    pub nmi_blocked: bool,
    /// A bit for each watchpoint that the instruction has hit.
    pub debug_hits: u8,
    /// The vector and error code of an event that another accelerator accepted but did not deliver.
    pub undelivered: Option<(u8, Option<u32>)>,
}

/// One vCPU. Any number can share one [`Ram`], each run by a thread of its own.
///
/// The first run installs handlers for SIGFPE, SIGILL, SIGSEGV and SIGBUS. They pass on every
/// signal that translated code did not raise.
pub struct Cpu {
    pub(crate) state: VcpuState,
    pub(crate) fpu: Box<Fpu>,
    pub(crate) events: Events,
    jit: JitState,
    trace: TraceState,
    pub(crate) vmx: Vmx,
    probes: Vec<u64>,
    watchpoints: Vec<Watchpoint>,
    pub(crate) unbounded_tlb: Option<UnboundedTlb>,
    pub(crate) shadow: ShadowTables,
    pub(crate) windows: WindowPolicy,
    invalidations: Arc<InvalidationQueue>,
}

impl Cpu {
    /// A vCPU that starts in `state`.
    pub fn new(ram: &Ram, state: VcpuState) -> Result<Self, Error> {
        Ok(Self {
            state,
            fpu: Box::new(Fpu::new()),
            events: Events::default(),
            jit: JitState::new(ram)?,
            trace: TraceState::default(),
            vmx: Vmx::default(),
            probes: Vec::new(),
            watchpoints: Vec::new(),
            unbounded_tlb: None,
            shadow: ShadowTables::default(),
            windows: WindowPolicy::default(),
            invalidations: ram.code_watch().subscribe(),
        })
    }

    /// Lets the guest use VMX. The bus must advertise it in CPUID and in IA32_FEATURE_CONTROL. A [`Snapshot`](crate::Snapshot) holds
    /// nothing of it: restoring one ends VMX operation, as does [`set_state`](Self::set_state).
    pub fn enable_vmx(&mut self, config: VmxConfig) {
        self.vmx.config = Some(config);
    }

    /// Makes what the guest computes depend only on its state and on the bus's answers, and not on what
    /// is translated, stepped or probed. The bus must always demand flow, and offer no VMX.
    pub fn make_deterministic(&mut self) {
        self.unbounded_tlb = Some(UnboundedTlb::default());
        self.forget_mappings();
    }

    /// Says where user code is to run without TLB checks.
    pub fn use_windows(&mut self, usage: WindowUse) {
        self.windows.usage = usage;
    }

    pub(crate) fn forget_mappings(&mut self) {
        self.unbounded_tlb.iter_mut().for_each(|tlb| *tlb = UnboundedTlb::default());
        self.shadow = ShadowTables::default();
        self.jit().flush_tlb_all();
        self.jit().clear_windows();
    }

    /// Whether it is in VMX operation, which a [`Snapshot`](crate::Snapshot) cannot hold.
    pub fn uses_vmx(&self) -> bool {
        self.state.cr4.vmx()
    }

    /// Whether it waits in a HLT.
    pub fn is_halted(&self) -> bool {
        self.events.halted
    }

    /// The signals that it can take before its next instruction.
    pub fn accepts(&self) -> Accepts {
        let Events { shadow, nmi_blocked, .. } = self.events;
        Accepts {
            interrupts: self.state.rflags.interrupt() && !shadow,
            nmi: !nmi_blocked && !shadow,
        }
    }

    /// The registers.
    pub fn state(&self) -> &VcpuState {
        &self.state
    }

    /// Replaces the registers, and wakes the vCPU if it is halted. The x87 and vector registers
    /// stay as they are.
    pub fn set_state(&mut self, state: VcpuState) {
        self.state = state;
        self.events = Events::default();
        self.vmx.reset();
        self.forget_mappings();
    }

    /// Has [`Probes::on_watchpoint`](crate::Probes::on_watchpoint) called after each access to one of these.
    /// The guest sees nothing of it.
    pub fn set_watchpoints(&mut self, watchpoints: &[Watchpoint]) {
        if self.watchpoints != watchpoints {
            self.watchpoints = watchpoints.into();
            self.jit().flush_tlb_all();
        }
    }

    /// Has [`Probes::on_probe`](crate::Probes::on_probe) called before each instruction at one of these linear addresses. The guest
    /// sees nothing of it.
    pub fn set_probes(&mut self, addresses: Vec<u64>) {
        if self.probes != addresses {
            self.probes = addresses;
            self.jit().drop_everything();
        }
    }

    /// Has [`Probes::on_code_page`](crate::Probes::on_code_page) called or not. Either way, every page is newly mapped afterwards,
    /// or with `only_local` those that a change of CR3 would drop.
    pub fn report_code_pages(&mut self, enabled: bool, only_local: bool) {
        self.trace.reports_code_pages = enabled;
        if only_local { self.jit().flush_tlb_local() } else { self.jit().flush_tlb_all() }
    }

    pub(crate) fn jit(&mut self) -> Jit<'_> {
        self.jit.jit()
    }

    /// Runs the guest on this thread. All flow has been delivered when it returns.
    pub fn run(&mut self, bus: &mut dyn Bus) -> Exit {
        self.enter(bus, |core| core.run())
    }

    /// Fetches the next instruction without running it, as a processor may at any time. A deterministic
    /// vCPU is then in one state, whether or not it had begun to.
    pub fn prefetch(&mut self, bus: &mut dyn Bus) {
        self.enter(bus, |core| _ = core.fetch());
    }

    #[inline]
    fn enter<T>(&mut self, bus: &mut dyn Bus, work: impl FnOnce(&mut Core<'_>) -> T) -> T {
        let Self {
            state,
            fpu,
            events,
            jit,
            trace,
            vmx,
            probes,
            watchpoints,
            unbounded_tlb,
            shadow,
            windows,
            invalidations,
        } = self;
        let (jit, slice) = (jit.jit(), Slice::default());
        let ram = jit.ram();
        let mut core = Core {
            state,
            fpu,
            events,
            jit,
            trace,
            vmx,
            probes,
            watchpoints,
            unbounded_tlb,
            shadow,
            windows,
            invalidations,
            ram,
            bus,
            slice,
        };
        core.invalidations.set_running(true);
        core.sync_with_other_vcpus();
        core.start_slice();
        let result = work(&mut core);
        core.end_slice();
        core.invalidations.set_running(false);
        result
    }
}

/// A vCPU while it runs. Most of this crate is methods of it, in a module for each job.
pub struct Core<'a> {
    pub state: &'a mut VcpuState,
    pub fpu: &'a mut Fpu,
    pub events: &'a mut Events,
    pub jit: Jit<'a>,
    pub trace: &'a mut TraceState,
    pub vmx: &'a mut Vmx,
    pub probes: &'a [u64],
    pub watchpoints: &'a [Watchpoint],
    pub unbounded_tlb: &'a mut Option<UnboundedTlb>,
    pub shadow: &'a mut ShadowTables,
    pub windows: &'a mut WindowPolicy,
    pub invalidations: &'a InvalidationQueue,
    pub ram: &'a Ram,
    pub bus: &'a mut dyn Bus,
    pub slice: Slice,
}

impl Core<'_> {
    fn run(&mut self) -> Exit {
        if let Some(cause) = self.events.take_pending_event()
            && let Err(exit) = self.raise(cause)
        {
            return exit;
        }
        loop {
            if let Some(index) = self.slice.watchpoint_hit {
                self.bus.on_watchpoint(index);
                return Exit::Stopped;
            }
            if self.slice.stops_at_probe {
                return Exit::Stopped;
            }
            if self.jit.log_is_full() {
                self.end_slice();
            }
            let window_opened = self.slice.awaits_window && self.state.rflags.interrupt();
            if self.slice.poll_due || window_opened {
                if let Err(exit) = self.poll() {
                    return exit;
                }
                // Another signal, or the bus's stop, may be due before the handler's first instruction.
                if self.is_deterministic() && self.slice.poll_due && !self.events.shadow {
                    continue;
                }
            }
            self.sync_with_other_vcpus();
            if let Err(exception) = self.advance()
                && let Err(exit) = self.raise(Cause::Exception(exception))
            {
                return exit;
            }
        }
    }

    /// Delivers the most urgent signal, if there is one.
    fn poll(&mut self) -> Result<(), Exit> {
        if self.events.shadow {
            // A replay must be able to stop at any instruction.
            let nothing = Accepts { interrupts: false, nmi: false };
            let stops = self.is_deterministic() && self.bus.take_signal(nothing).is_some();
            return if stops { Err(Exit::Stopped) } else { Ok(()) };
        }
        if self.vmx.is_nested() {
            return self.poll_nested();
        }
        let accepts =
            Accepts { interrupts: self.state.rflags.interrupt(), nmi: !self.events.nmi_blocked };
        self.slice.poll_due = false;
        let signal = self.bus.take_signal(accepts);
        self.slice.awaits_window = !accepts.interrupts && self.bus.wants_interrupt_window();
        self.handle_signal(signal, accepts)
    }

    #[inline]
    pub fn handle_signal(&mut self, signal: Option<Signal>, accepts: Accepts) -> Result<(), Exit> {
        let vector = match signal {
            None if self.events.halted => return Err(Exit::Halted(accepts)),
            None => return Ok(()),
            Some(Signal::Stop) => return Err(Exit::Stopped),
            Some(Signal::Interrupt(vector)) => {
                self.sample_address_space();
                vector
            }
            Some(Signal::Nmi) => {
                self.events.nmi_blocked = true;
                x86::Vector::Nmi as u8
            }
        };
        self.events.halted = false;
        // Another signal may be waiting behind this one.
        self.slice.awaits_window = true;
        self.raise(Cause::External { vector, error_code: None })
    }

    /// Yields to a bus lock and applies invalidations, between two instructions.
    #[inline]
    fn sync_with_other_vcpus(&mut self) {
        self.ram.code_watch().yield_to_bus_lock(self.invalidations);
        self.apply_invalidations();
    }

    /// Applies the invalidations of pages with code. That may drop any translations.
    #[inline]
    pub fn apply_invalidations(&mut self) {
        if self.invalidations.has_pending() {
            self.drain_invalidations();
        }
    }

    #[cold]
    fn drain_invalidations(&mut self) {
        for invalidation in self.invalidations.drain() {
            self.slice.has_dropped_code |= invalidation.drops_code();
            match invalidation {
                Invalidation::RevokeWrites(page) => self.jit.revoke_writes(page),
                Invalidation::DropCode(page) => self.jit.drop_page(page),
                Invalidation::DropEverything => self.jit.drop_everything(),
            }
        }
    }
}
