//! The Intel Processor Trace unit of one vCPU: the RTIT registers, and output to guest RAM.
//!
//! The unit takes [flow](pt::flow) from any source. It raises no interrupt itself: after
//! [`IntelPt::flow`] and [`IntelPt::write_msr`], its owner asks [`IntelPt::take_pmi`].
//!
//! # In another VMM
//!
//! 1. Put [`Features::cpuid`] into CPUID leaf 0x14, and set bit 25 of leaf 7's EBX.
//! 2. Have KVM's MSR filter pass on each MSR for which [`owns_msr`] holds.
//! 3. While [`IntelPt::demand`] asks for flow, deliver it, and all of it before each such MSR is served.
//!    [`pt::host`] makes flow of the host's own PT.
//! 4. When a PMI is due, set bit 55 of IA32_PERF_GLOBAL_STATUS and raise the local APIC's LVTPC.
//!
//! ```
//! use kvm_ioctls::{MsrExitReason, VcpuExit, WriteMsrExit};
//! use pt::flow::{Batch, Branch, Event, Kind, Outcomes, Place};
//! use pt::packet::{Packet, Reader};
//! use ptvmm_intel_pt::{Clock, Features, IntelPt, owns_msr};
//! use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
//!
//! /// A part of the VMM's loop. `next` is the guest's place after the instruction.
//! fn serve(exit: VcpuExit<'_>, unit: &mut IntelPt<GuestMemoryMmap>, next: Place, tsc: u64) {
//!     match exit {
//!         VcpuExit::X86Rdmsr(msr) if owns_msr(msr.index) => match unit.read_msr(msr.index) {
//!             Ok(value) => *msr.data = value,
//!             Err(_) => *msr.error = 1,
//!         },
//!         VcpuExit::X86Wrmsr(msr) if owns_msr(msr.index) => {
//!             *msr.error = unit.write_msr(msr.index, msr.data, next, tsc).is_err().into();
//!         }
//!         _ => {}
//!     }
//! }
//!
//! let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 1 << 20)])?;
//! let clock = Clock { tsc_per_crystal_tick: 80, core_bus_ratio: 20 };
//! let mut unit = IntelPt::new(memory.clone(), Features::ALL, clock, Default::default());
//!
//! // The guest names a page for the output, and enables the tracing of user code's branches.
//! for (index, data) in [(0x560, 0x8000), (0x561, 0xFFF), (0x570, 0x2009)] {
//!     let write = WriteMsrExit { error: &mut 0, reason: MsrExitReason::Filter, index, data };
//!     serve(VcpuExit::X86Wrmsr(write), &mut unit, Place::flat(0x40_0000, 0), 0);
//! }
//! assert!(!unit.demand().is_off());
//! let branches = [Branch::new(Outcomes::NONE, Kind::Jump, 0x40_1234)];
//! unit.flow(Batch { branches: &branches, end: Event::At(0x40_1234), tsc: 100 });
//!
//! let mut trace = [0; 4096];
//! memory.read_slice(&mut trace, GuestAddress(0x8000))?;
//! assert!(Reader::new(&trace).any(|packet| packet == Packet::Tip(0x40_1234)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod faults;
mod features;
mod notice;
mod output;
mod schedule;
mod spec;

pub use faults::Fault;
use faults::Faults;
pub use features::Features;
pub use notice::{Notice, REGISTERS, register_name};
use output::{Halt, Output};
pub use pt::encoder::Clock;
use pt::encoder::{Config, Encoder, Range, Ranges};
use pt::flow::{Batch, Demand, Detail, Event, Nesting, Place};
use pt::ledger::{Account, Cause};
pub use schedule::{Dice, Schedule};
use spec::{Control, MaskPointers, RangeUse, Status, msr};
use vm_memory::GuestMemory;
use x86::GeneralProtection;

/// Whether the MSR is the unit's to answer, if only with #GP.
pub const fn owns_msr(index: u32) -> bool {
    matches!(
        index,
        msr::OUTPUT_BASE..=msr::OUTPUT_MASK_PTRS
            | msr::CTL..=msr::CR3_MATCH
            | msr::ADDR0_A..=msr::ADDR3_B
    )
}

/// What a guest asks for as it sets TraceEn. The unit needs flow from the next instruction on.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// What is to be traced.
    pub config: Config,
    /// The buffer is so small that flow which comes in bursts would run into its STOP.
    pub needs_prompt_pmis: bool,
}

/// The unit, writing to guest memory `M`.
#[derive(Debug)]
pub struct IntelPt<M> {
    features: Features,
    clock: Clock,
    control: Control,
    /// Error, Stopped and PacketByteCnt. The other bits are worked out when they are read.
    status: Status,
    cr3_match: u64,
    /// ADDR0_A to ADDR3_B.
    bounds: [u64; 2 * Ranges::CAPACITY],
    output: Output<M>,
    /// Present while tracing is enabled and has neither stopped nor failed: the SDM's TriggerEn.
    encoder: Option<Encoder>,
    detail: Detail,
    /// The time of the last batch or enable.
    tsc: u64,
    account: Account,
    faults: Option<Box<Faults>>,
    /// Present in VMX operation.
    nesting: Option<Nesting>,
    works_under_vmx: bool,
}

impl<M: GuestMemory> IntelPt<M> {
    /// A unit as reset leaves it, which reports what it loses to `account`.
    pub fn new(memory: M, features: Features, clock: Clock, account: Account) -> Self {
        Self {
            features,
            clock,
            control: Control::new(),
            status: Status::new(),
            cr3_match: 0,
            bounds: Default::default(),
            output: Output::new(memory, features.output.topa_multiple_entries()),
            encoder: None,
            detail: Detail::Off,
            tsc: 0,
            account,
            faults: None,
            nesting: None,
            works_under_vmx: true,
        }
    }

    /// Has these faults happen from now on. Equal seeds give equal choices.
    pub fn inject(&mut self, faults: &[(Fault, Schedule)], seed: u64) {
        let make = || Box::new(Faults::new(faults, seed, self.clock.core_bus_ratio));
        self.faults = (!faults.is_empty()).then(make);
    }

    /// Has the unit keep [`Notice`]s, which must then be taken after each other call.
    pub fn watch(&mut self) {
        self.output.notices.get_or_insert_default();
    }

    /// What has happened since the last call, oldest first.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.output.notices.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Clears the registers, as a reset of the machine does. An INIT does not touch them.
    pub fn reset(&mut self) {
        self.halt(None);
        (self.control, self.status, self.cr3_match, self.bounds) = Default::default();
        (self.output.pointers, self.output.pmi_due) = Default::default();
    }

    /// Has VMXON end a trace and keep another from starting, as on Broadwell.
    pub fn forbid_under_vmx(&mut self) {
        self.works_under_vmx = false;
    }

    /// Hears of a change in VMX operation, with which the next batch ends, or with `None` that it is over.
    pub fn set_nesting(&mut self, nesting: Option<Nesting>) {
        if nesting.is_some() && self.nesting.is_none() && !self.works_under_vmx {
            // To clear TraceEn takes no place, and cannot fail.
            _ = self.write_control(self.control.with_trace(false), Place::flat(0, 0), self.tsc);
        }
        self.nesting = nesting;
        self.encoder
            .iter_mut()
            .for_each(|encoder| encoder.expect_nesting(nesting.unwrap_or_default()));
    }

    /// Hears that the processor has halted.
    pub fn sleep(&mut self) {
        let (is_off, written) = (!self.control.trace(), self.output.written);
        let has_state = self.output.pointers.base != 0;
        if self
            .faults
            .as_mut()
            .is_some_and(|it| is_off && has_state && it.strikes(Fault::MsrReset, written))
        {
            self.reset();
            self.note_faults();
        }
    }

    /// Starts a trace as firmware or a debugger might, into the two pages at `table`.
    pub fn enable_for_firmware(
        &mut self,
        table: u64,
        place: Place,
    ) -> Result<(), GeneralProtection> {
        self.output.lay_out_ring(table);
        let control =
            Control::new().with_trace(true).with_topa(true).with_os(true).with_branches(true);
        self.write_control(control, place, 0)
    }

    /// Answers RDMSR. All flow must have been delivered.
    pub fn read_msr(&self, index: u32) -> Result<u64, GeneralProtection> {
        match index {
            msr::OUTPUT_BASE => Ok(self.output.pointers.base),
            msr::OUTPUT_MASK_PTRS => Ok(self.output.pointers.mask.into_bits()),
            msr::CTL => Ok(self.control.into_bits()),
            msr::STATUS => {
                let Some(encoder) = &self.encoder else { return Ok(self.status.into()) };
                let filter = encoder.in_range() && self.features.packets.address_filters();
                let status = self.counting_bytes().with_trigger(true).with_filter(filter);
                Ok(status.with_context(encoder.in_context()).into())
            }
            msr::CR3_MATCH if self.features.packets.cr3_filter() => Ok(self.cr3_match),
            _ => self.bound(index).map(|bound| self.bounds[bound]),
        }
    }

    /// Takes a WRMSR at time `tsc`. All flow up to the instruction must have been delivered, and
    /// `next` is the place of the instruction after it.
    pub fn write_msr(
        &mut self,
        index: u32,
        value: u64,
        next: Place,
        tsc: u64,
    ) -> Result<(), GeneralProtection> {
        self.store(index, value, next, tsc).inspect_err(|_| {
            let keeps_tracing = index != msr::CTL || Control::from(value).trace();
            self.output.note(if self.control.trace() && keeps_tracing {
                Notice::WrittenWhileTracing(index)
            } else {
                Notice::Refused(index, value)
            });
        })
    }

    fn store(
        &mut self,
        index: u32,
        value: u64,
        next: Place,
        tsc: u64,
    ) -> Result<(), GeneralProtection> {
        match index {
            msr::CTL if self.nesting.is_some() && !self.works_under_vmx => {
                return Err(GeneralProtection);
            }
            msr::CTL => self.write_control(value.into(), next, tsc)?,
            _ if self.control.trace() => return Err(GeneralProtection),
            msr::OUTPUT_BASE => self.output.pointers.base = only(value, spec::OUTPUT_BASE_BITS)?,
            msr::OUTPUT_MASK_PTRS => {
                self.output.pointers.mask = (value | MaskPointers::new().into_bits()).into();
            }
            msr::STATUS => {
                let kept = Status::new().with_error(true).with_stopped(true);
                let kept = kept.with_packet_byte_count(self.most_counted_bytes());
                let accepted = kept.with_filter(true).with_context(true).with_trigger(true);
                self.status = (only(value, accepted.into())? & kept.into_bits()).into();
            }
            msr::CR3_MATCH if self.features.packets.cr3_filter() => {
                self.cr3_match = only(value, spec::CR3_MATCH_BITS)?;
            }
            _ if x86::is_canonical(value) => self.bounds[self.bound(index)?] = value,
            _ => return Err(GeneralProtection),
        }
        Ok(())
    }

    /// Whether TraceEn is set.
    pub fn is_enabled(&self) -> bool {
        self.control.trace()
    }

    /// What the unit would need after a WRMSR, if that is one which sets TraceEn.
    pub fn request(&self, index: u32, value: u64) -> Option<Request> {
        let control = Control::from(value);
        (index == msr::CTL && control.trace()).then(|| Request {
            config: self.config(control),
            needs_prompt_pmis: control.topa() && self.output.is_cramped(),
        })
    }

    /// Must be called when flow starts to come from another source.
    pub fn change_source(&mut self) {
        self.encoder.iter_mut().for_each(Encoder::change_source);
    }

    /// What the unit wants of the source of flow.
    #[inline]
    pub fn demand(&self) -> Demand {
        if self.encoder.is_none() {
            return Demand::OFF;
        }
        let before_fault = self.faults.as_ref().map_or(u64::MAX, |it| it.room(self.output.written));
        Demand { room: self.output.room().min(before_fault), ..Demand::new(self.detail) }
    }

    /// Traces a batch into guest memory.
    #[inline]
    pub fn flow(&mut self, mut batch: Batch<'_>) {
        let Some(encoder) = &mut self.encoder else { return };
        let began = std::mem::replace(&mut self.tsc, batch.tsc);
        if let Some(faults) = &mut self.faults {
            batch = faults.overflow(batch, encoder.in_context(), self.output.written);
        }
        let packets = encoder.encode(batch);
        if packets.is_empty() {
            return;
        }
        if let Event::Gap { cause, .. } = batch.end {
            self.account.open_gap(cause, self.output.written, began);
            self.account.close_gap(batch.tsc);
        }
        let outcome = emit(packets, &mut self.output, &mut self.faults);
        self.conclude(outcome);
    }

    /// Whether a region with INT has filled since the last call.
    #[inline]
    pub fn take_pmi(&mut self) -> bool {
        let mut is_due = std::mem::take(&mut self.output.pmi_due);
        if let Some(faults) = &mut self.faults {
            is_due = faults.pmi(is_due, self.encoder.is_some(), self.output.written);
            self.note_faults();
        }
        if is_due {
            self.output.note(Notice::Pmi);
        }
        is_due
    }

    fn note_faults(&mut self) {
        let happened = self.faults.iter_mut().flat_map(|faults| faults.happened.drain(..));
        happened.for_each(|fault| self.output.note(Notice::Injected(fault)));
    }

    /// The place in `bounds` of an address register that exists.
    fn bound(&self, index: u32) -> Result<usize, GeneralProtection> {
        let bound = index.wrapping_sub(msr::ADDR0_A);
        let exists = bound < 2 * u32::from(self.features.ranges.address_ranges());
        exists.then_some(bound as usize).ok_or(GeneralProtection)
    }

    /// PacketByteCnt is reserved on a unit whose PSB period is fixed.
    fn most_counted_bytes(&self) -> u32 {
        if self.features.packets.psb_and_cyc() { Status::MAX_PACKET_BYTE_COUNT } else { 0 }
    }

    fn counting_bytes(&self) -> Status {
        self.encoder.as_ref().map_or(self.status, |encoder| {
            let count = encoder.bytes_since_psb() as u32 & self.most_counted_bytes();
            self.status.with_packet_byte_count(count)
        })
    }

    fn write_control(
        &mut self,
        new: Control,
        next: Place,
        tsc: u64,
    ) -> Result<(), GeneralProtection> {
        let old = self.control;
        if !self.features.offer(new) || old.trace() && new.trace() && new != old {
            return Err(GeneralProtection);
        }
        (self.control, self.tsc) = (new, tsc);
        let outcome = match (old.trace(), new.trace(), &mut self.encoder) {
            (false, true, _) => self.enable(next),
            (true, false, Some(encoder)) => emit(encoder.end(), &mut self.output, &mut self.faults),
            _ => Ok(()),
        };
        self.conclude(outcome);
        Ok(())
    }

    fn config(&self, control: Control) -> Config {
        let range = |n: usize| {
            let (first, last) = (self.bounds[2 * n], self.bounds[2 * n + 1]);
            let stops = control.range_use(n) == RangeUse::Stop;
            (control.range_use(n) != RangeUse::None).then_some(Range { first, last, stops })
        };
        Config {
            kernel: control.os(),
            user: control.user(),
            cr3: control.cr3_filter().then_some(self.cr3_match),
            ranges: Ranges(std::array::from_fn(range)),
            spell_out_exits: false,
            branches: control.branches(),
            omit_tnt: control.disable_tnt(),
            compress_returns: !control.disable_return_compression(),
            linear_addresses: self.features.linear_addresses(),
            ptwrite: control.ptwrite(),
            fup_on_ptwrite: control.fup_on_ptwrite(),
            tsc: control.tsc(),
            mtc_frequency: control.mtc().then_some(control.mtc_frequency()),
            cyc_threshold: control.cyc().then_some(control.least_cycles()),
            psb_period: control.psb_period(),
            clock: self.clock,
        }
    }

    fn enable(&mut self, place: Place) -> Result<(), Halt> {
        if self.status.error() || self.status.stopped() {
            return Ok(());
        }
        self.account.close_gap(self.tsc);
        self.output.open(self.control.topa())?;
        let config = self.config(self.control);
        self.detail = config.detail();
        self.faults.iter_mut().for_each(|faults| faults.place = place);
        let encoder = self.encoder.insert(
            Encoder::new(config, place, self.tsc).with_nesting(self.nesting.unwrap_or_default()),
        );
        emit(encoder.begin(), &mut self.output, &mut self.faults)
    }

    /// Puts the encoder away if the last write was its last.
    #[inline]
    fn conclude(&mut self, outcome: Result<(), Halt>) {
        let is_over = |encoder: &Encoder| encoder.has_stopped() || !self.control.trace();
        if outcome.is_err() || self.encoder.as_ref().is_some_and(is_over) {
            self.halt(outcome.err());
        }
    }

    fn halt(&mut self, halt: Option<Halt>) {
        self.status = self.counting_bytes();
        let reached_stop_range = self.encoder.take().is_some_and(|encoder| encoder.has_stopped());
        self.status.set_stopped(reached_stop_range || halt == Some(Halt::Stopped));
        self.status.set_error(matches!(halt, Some(Halt::Error(_) | Halt::Injected)));
        let written = self.output.written;
        self.account.post(|balance| (balance.produced, balance.delivered) = (written, written));
        let (cause, notice) = match halt {
            Some(Halt::Stopped) => (Cause::GuestBufferFull, Some(Notice::Stopped)),
            Some(Halt::Error(why)) => (Cause::GuestOutputError, Some(Notice::Malformed(why))),
            Some(Halt::Injected) => (Cause::Injected, None),
            None => return,
        };
        self.account.open_gap(cause, written, self.tsc);
        notice.into_iter().for_each(|notice| self.output.note(notice));
    }
}

/// Writes the bytes of one call to the encoder.
#[inline]
fn emit<M: GuestMemory>(
    packets: &[u8],
    output: &mut Output<M>,
    faults: &mut Option<Box<Faults>>,
) -> Result<(), Halt> {
    let Some(faults) = faults else { return output.write(packets) };
    output.write(faults.vary(packets, output.written))?;
    if faults.strikes(Fault::TopaError, output.written) { Err(Halt::Injected) } else { Ok(()) }
}

/// `value`, unless it has a bit that is not `allowed`.
fn only(value: u64, allowed: u64) -> Result<u64, GeneralProtection> {
    (value & !allowed == 0).then_some(value).ok_or(GeneralProtection)
}
