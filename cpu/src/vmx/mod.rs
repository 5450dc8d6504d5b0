//! VMX (SDM vol. 3, "VMX"): the guest can run guests of its own. Here those are *nested*.
//!
//! The rest of the core calls it in four places: a stepped instruction, a page walk, a poll for signals,
//! and the delivery of an exception. Every instruction that can exit is stepped anyway, so translated
//! code knows nothing of it. There are no VPIDs: each entry and exit empties the TLBs.

mod capabilities;
mod entry;
mod ept;
mod exit;
mod instructions;
mod msr_lists;
mod non_root;
mod vmcs;

use flow::Nesting;
use x86::{Cr0, Exception, Vector};

use self::capabilities::{PinControls, PrimaryControls, SecondaryControls};
use self::exit::VmExit;
use self::vmcs::Vmcs;
use crate::interrupt::Cause;
use crate::vcpu::Core;

/// The error that unwinds an instruction or a delivery for the VM exit in [`Vmx::exit`].
/// An NMI is not an exception, so no real one has this value.
const EXIT: Exception = Exception::new(Vector::Nmi, 0);

/// The optional VMX features of a processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VmxConfig {
    /// IA32_VMX_MISC says that the trace unit works in VMX operation. The bus implements that.
    pub pt_in_vmx: bool,
}

/// The controls of the nested guest that runs.
#[derive(Clone, Copy)]
pub struct Controls {
    pin: PinControls,
    primary: PrimaryControls,
    secondary: SecondaryControls,
    /// The root of the extended page tables.
    ept: Option<u64>,
    tsc_offset: u64,
}

#[derive(Default)]
pub struct Vmx {
    pub config: Option<VmxConfig>,
    /// The address given to VMXON, while in VMX operation.
    region: Option<u64>,
    /// The address of the current VMCS, and its contents, which go back there when it stops being current.
    current: Option<u64>,
    vmcs: Box<Vmcs>,
    nested: Option<Controls>,
    exit: VmExit,
    /// What an entry has yet to deliver.
    injection: Option<Cause>,
    is_injecting: bool,
}

impl Vmx {
    #[inline]
    pub fn is_nested(&self) -> bool {
        self.nested.is_some()
    }

    pub fn is_on(&self) -> bool {
        self.region.is_some()
    }

    /// What the running code sees added to the TSC.
    #[inline]
    pub fn tsc_offset(&self) -> u64 {
        self.nested.map_or(0, |it| it.tsc_offset)
    }

    /// Whether `cr0` has the bits that VMX operation fixes.
    pub fn allows_cr0(&self, cr0: Cr0) -> bool {
        !self.is_on()
            || capabilities::has_fixed_bits(
                cr0,
                self.nested.is_some_and(|it| it.secondary.unrestricted()),
            )
    }

    /// Leaves VMX operation, as a reset does.
    pub fn reset(&mut self) {
        (self.region, self.current, self.nested, self.injection) = Default::default();
    }
}

impl Core<'_> {
    /// Must come just before the batch that ends with the change.
    fn report_nesting(&mut self) {
        let vmx = &self.vmx;
        let nesting =
            Nesting { vmcs: vmx.current, is_nested: vmx.is_nested(), tsc_offset: vmx.tsc_offset() };
        self.bus.set_nesting(vmx.is_on().then_some(nesting));
    }

    /// Notes `exit`, and returns the error that unwinds to it.
    fn request_exit(&mut self, exit: VmExit) -> Exception {
        self.vmx.exit = exit;
        EXIT
    }
}
