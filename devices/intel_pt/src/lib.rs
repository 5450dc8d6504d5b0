//! The Intel Processor Trace unit of one vCPU: the RTIT registers, and output to guest RAM.
//!
//! The unit takes [flow](pt::flow) from any source. It raises no interrupt itself: after
//! [`IntelPt::flow`] and [`IntelPt::write_msr`], its owner asks [`IntelPt::take_pmi`].

#![forbid(unsafe_code)]

mod features;
mod output;
mod spec;

pub use features::cpuid;
use output::{Halt, Output};
pub use pt::encoder::Clock;
use pt::encoder::{Config, Encoder};
use pt::flow::{Batch, Demand, Place};
use spec::{Control, MaskPointers, Status, msr};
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

/// Whether a WRMSR asks for tracing, after which the unit needs flow.
pub fn starts_tracing(index: u32, value: u64) -> bool {
    index == msr::CTL && Control::from(value).trace()
}

/// The unit, writing to guest memory `M`.
#[derive(Debug)]
pub struct IntelPt<M> {
    clock: Clock,
    control: Control,
    /// Only Error and Stopped. The other bits are worked out when they are read.
    status: Status,
    cr3_match: u64,
    output: Output<M>,
    /// Present while tracing is enabled and has neither stopped nor failed: the SDM's TriggerEn.
    encoder: Option<Encoder>,
}

impl<M: GuestMemory> IntelPt<M> {
    /// A unit as reset leaves it.
    pub fn new(memory: M, clock: Clock) -> Self {
        Self {
            clock,
            control: Control::new(),
            status: Status::new(),
            cr3_match: 0,
            output: Output::new(memory),
            encoder: None,
        }
    }

    /// Answers RDMSR. All flow must have been delivered.
    pub fn read_msr(&self, index: u32) -> Result<u64, GeneralProtection> {
        match index {
            msr::OUTPUT_BASE => Ok(self.output.pointers.base),
            msr::OUTPUT_MASK_PTRS => Ok(self.output.pointers.mask.into_bits()),
            msr::CTL => Ok(self.control.into_bits()),
            msr::STATUS => {
                let context = self.encoder.as_ref().is_some_and(Encoder::in_context);
                Ok(self.status.with_context(context).with_trigger(self.encoder.is_some()).into())
            }
            msr::CR3_MATCH => Ok(self.cr3_match),
            _ => Err(GeneralProtection),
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
        match index {
            msr::CTL => self.write_control(value.into(), next, tsc)?,
            _ if self.control.trace() => return Err(GeneralProtection),
            msr::OUTPUT_BASE => self.output.pointers.base = only(value, spec::OUTPUT_BASE_BITS)?,
            msr::OUTPUT_MASK_PTRS => {
                self.output.pointers.mask = (value | MaskPointers::new().into_bits()).into();
            }
            msr::STATUS => {
                let kept = Status::new().with_error(true).with_stopped(true);
                let accepted = kept.with_filter(true).with_context(true).with_trigger(true);
                self.status = (only(value, accepted.into())? & kept.into_bits()).into();
            }
            msr::CR3_MATCH => self.cr3_match = only(value, spec::CR3_MATCH_BITS)?,
            _ => return Err(GeneralProtection),
        }
        Ok(())
    }

    /// Whether TraceEn is set.
    pub fn is_enabled(&self) -> bool {
        self.control.trace()
    }

    /// What the unit wants of the source of flow.
    #[inline]
    pub fn demand(&self) -> Demand {
        match self.encoder {
            Some(_) => Demand::Branches { room: self.output.room() },
            None => Demand::Off,
        }
    }

    /// Traces a batch into guest memory.
    #[inline]
    pub fn flow(&mut self, batch: Batch<'_>) {
        let Some(encoder) = &mut self.encoder else { return };
        let packets = encoder.encode(batch);
        if !packets.is_empty()
            && let Err(halt) = self.output.write(packets)
        {
            self.halt(halt);
        }
    }

    /// Whether a region with INT has filled since the last call.
    #[inline]
    pub fn take_pmi(&mut self) -> bool {
        std::mem::take(&mut self.output.pmi_due)
    }

    fn write_control(
        &mut self,
        new: Control,
        next: Place,
        tsc: u64,
    ) -> Result<(), GeneralProtection> {
        let old = self.control;
        if !features::offers(new) || old.trace() && new.trace() && new != old {
            return Err(GeneralProtection);
        }
        self.control = new;
        let outcome = match (old.trace(), new.trace()) {
            (false, true) => self.enable(next, tsc),
            (true, false) => self.disable(),
            _ => Ok(()),
        };
        if let Err(halt) = outcome {
            self.halt(halt);
        }
        Ok(())
    }

    fn enable(&mut self, place: Place, tsc: u64) -> Result<(), Halt> {
        if self.status.error() || self.status.stopped() {
            return Ok(());
        }
        let control = self.control;
        let config = Config {
            kernel: control.os(),
            user: control.user(),
            cr3: control.cr3_filter().then_some(self.cr3_match),
            branches: control.branches(),
            compress_returns: !control.disable_return_compression(),
            tsc: control.tsc(),
            mtc_frequency: control.mtc().then_some(control.mtc_frequency()),
            psb_period: features::PSB_PERIOD,
            clock: self.clock,
        };
        self.output.open(control.topa())?;
        self.output.write(self.encoder.insert(Encoder::new(config, place, tsc)).begin())
    }

    fn disable(&mut self) -> Result<(), Halt> {
        self.encoder.take().map_or(Ok(()), |mut encoder| self.output.write(encoder.end()))
    }

    #[cold]
    fn halt(&mut self, halt: Halt) {
        self.encoder = None;
        match halt {
            Halt::Stopped => self.status.set_stopped(true),
            Halt::Error => self.status.set_error(true),
        }
    }
}

/// `value`, unless it has a bit that is not `allowed`.
fn only(value: u64, allowed: u64) -> Result<u64, GeneralProtection> {
    (value & !allowed == 0).then_some(value).ok_or(GeneralProtection)
}
