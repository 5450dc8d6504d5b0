//! The VMX instructions outside a nested guest (SDM vol. 3, "VMX Instruction Reference").

use iced_x86::{Instruction, Mnemonic};
use x86::paging::PageTables;
use x86::{Exception, PAGE_SIZE, PHYSICAL_ADDRESS_BITS, Rflags};

use super::capabilities::{REVISION, has_fixed_bits};
use super::ept;
use super::vmcs::{Field, VM_INSTRUCTION_ERROR, Vmcs};
use crate::step::Outcome;
use crate::vcpu::{Core, Fallible};

/// Why an instruction fails. The numbers are those of the VM-instruction error field.
#[derive(Clone, Copy)]
pub enum InstructionError {
    /// VMfailInvalid: there is no current VMCS to hold a number.
    Invalid = 0,
    CallInRoot = 1,
    ClearBadAddress = 2,
    ClearVmxonRegion = 3,
    LaunchOfLaunched = 4,
    ResumeOfClear = 5,
    BadControls = 7,
    BadHostState = 8,
    LoadBadAddress = 9,
    LoadVmxonRegion = 10,
    LoadBadRevision = 11,
    NoSuchField = 12,
    ReadOnlyField = 13,
    AlreadyOn = 15,
    BadInvalidation = 28,
}

pub fn is_page(address: u64) -> bool {
    address.is_multiple_of(PAGE_SIZE) && address >> PHYSICAL_ADDRESS_BITS == 0
}

impl Core<'_> {
    pub fn vmx_instruction(&mut self, instruction: &Instruction) -> Fallible<Outcome> {
        use Mnemonic::*;
        let mnemonic = instruction.mnemonic();
        // Only a 64-bit host is supported.
        if !self.in_64_bit_mode() || !self.state.cr4.vmx() || !self.vmx.is_on() && mnemonic != Vmxon
        {
            return Err(Exception::UD);
        }
        self.require_cpl0()?;
        let has_vmcs = self.vmx.current.is_some();
        let result = match mnemonic {
            Vmxon if self.vmx.is_on() => Err(InstructionError::AlreadyOn),
            Vmxon if !has_fixed_bits(self.state.cr0, false) => return Err(Exception::GP),
            Vmxon | Vmclear | Vmptrld => {
                let region = self.read_operand(instruction, 0)?;
                self.use_region(mnemonic, region)
            }
            Vmxoff => {
                self.change_context(None, None);
                Ok(())
            }
            Vmptrst => {
                Ok(self.write_operand(instruction, 0, self.vmx.current.unwrap_or(u64::MAX))?)
            }
            Invept => self.invalidate_ept(instruction)?,
            _ if !has_vmcs => Err(InstructionError::Invalid),
            Vmread => match Field::from_encoding(self.read_operand(instruction, 1)?) {
                Some(field) => Ok(self.write_operand(instruction, 0, self.vmx.vmcs.read(field))?),
                None => Err(InstructionError::NoSuchField),
            },
            Vmwrite => match (
                self.read_operand(instruction, 1)?,
                Field::from_encoding(self.read_operand(instruction, 0)?),
            ) {
                (_, Some(field)) if field.is_read_only() => Err(InstructionError::ReadOnlyField),
                (value, field) => field
                    .map(|field| self.vmx.vmcs.write(field, value))
                    .ok_or(InstructionError::NoSuchField),
            },
            Vmlaunch if self.vmx.vmcs.is_launched => Err(InstructionError::LaunchOfLaunched),
            Vmresume if !self.vmx.vmcs.is_launched => Err(InstructionError::ResumeOfClear),
            Vmlaunch | Vmresume => match self.enter_nested() {
                Ok(()) => return Ok(Outcome::FarJump),
                failed => failed,
            },
            _ => Err(InstructionError::CallInRoot),
        };
        self.state.rflags = self.state.rflags.merge(0, Rflags::STATUS);
        match result {
            Ok(()) => {}
            Err(_) if !has_vmcs => self.state.rflags.set_carry(true),
            Err(failure) => {
                self.state.rflags.set_zero(true);
                self.vmx.vmcs[VM_INSTRUCTION_ERROR] = failure as u64;
            }
        }
        Ok(Outcome::Next)
    }

    /// VMXON, VMCLEAR or VMPTRLD.
    fn use_region(&mut self, mnemonic: Mnemonic, region: u64) -> Result<(), InstructionError> {
        let (own, current) = (self.vmx.region, self.vmx.current);
        let has_revision = is_page(region) && self.ram.load(region) as u32 == REVISION;
        match mnemonic {
            Mnemonic::Vmxon if has_revision => self.change_context(Some(region), None),
            Mnemonic::Vmxon => return Err(InstructionError::Invalid),
            Mnemonic::Vmclear if !is_page(region) => return Err(InstructionError::ClearBadAddress),
            Mnemonic::Vmclear if own == Some(region) => {
                return Err(InstructionError::ClearVmxonRegion);
            }
            Mnemonic::Vmclear => {
                self.change_context(own, current.filter(|&it| it != region));
                Vmcs::clear(self.ram, region);
            }
            _ if !is_page(region) => return Err(InstructionError::LoadBadAddress),
            _ if own == Some(region) => return Err(InstructionError::LoadVmxonRegion),
            _ if !has_revision => return Err(InstructionError::LoadBadRevision),
            _ => self.change_context(own, Some(region)),
        }
        Ok(())
    }

    /// Sets the VMXON region and the current VMCS.
    fn change_context(&mut self, region: Option<u64>, current: Option<u64>) {
        let vmx = &mut *self.vmx;
        if vmx.current != current {
            vmx.current.inspect(|&old| vmx.vmcs.store(self.ram, old));
            current.inspect(|&new| vmx.vmcs.load(self.ram, new));
        }
        (vmx.region, vmx.current) = (region, current);
        // The bus may end a trace for this.
        self.flush_flow();
        self.report_nesting();
        self.flush_flow();
    }

    /// No mapping of a nested guest's outlives an exit, so there is only the operand to check.
    fn invalidate_ept(
        &mut self,
        instruction: &Instruction,
    ) -> Fallible<Result<(), InstructionError>> {
        const ONE_CONTEXT: u64 = 1;
        const ALL_CONTEXTS: u64 = 2;
        let (kind, mut descriptor) = (self.read_operand(instruction, 0)?, [[0; 8]; 2]);
        let span = self.check_operand(instruction, 1, 16, false)?;
        self.read_span(span, descriptor.as_flattened_mut());
        let is_valid = kind == ALL_CONTEXTS
            || kind == ONE_CONTEXT && ept::root(u64::from_le_bytes(descriptor[0])).is_some();
        Ok(is_valid.then_some(()).ok_or(InstructionError::BadInvalidation))
    }
}
