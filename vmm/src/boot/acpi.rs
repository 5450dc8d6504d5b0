//! The ACPI tables, from which the guest learns what the machine has.

use acpi_tables::Aml;
use acpi_tables::aml::{
    AddressSpace, AddressSpaceCacheable, Device, EISAName, IO, Interrupt, Method, Name, Notify,
    Package, Path, ResourceTemplate,
};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{self, AccessSize, GAS};
use acpi_tables::madt::{self, EnabledStatus, LocalInterruptController, MADT, ProcessorLocalApic};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use apic::{IoApic, LocalApic};
use memory::GuestRam;
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};

use crate::devices::{power, rtc, serial};
use crate::layout::{ACPI_TABLES, PCI_WINDOW};

const OEM: [u8; 6] = *b"PTVMM ";
const MODEL: [u8; 8] = *b"PTVMM   ";
const REVISION: u32 = 1;

/// Writes the tables, and returns the address of the RSDP.
pub fn write_tables(
    memory: &GuestRam,
    cpus: u8,
    has_button: bool,
) -> Result<GuestAddress, GuestMemoryError> {
    let mut tables = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        let offset = tables.len().next_multiple_of(16);
        tables.resize(offset, 0);
        table.to_aml_bytes(&mut tables);
        ACPI_TABLES.0 + offset as u64
    };
    let dsdt = append(&dsdt(has_button));
    let mut xsdt = XSDT::new(OEM, MODEL, REVISION);
    xsdt.add_entry(append(&fadt(dsdt)));
    xsdt.add_entry(append(&madt(cpus)));
    let rsdp = Rsdp::new(OEM, append(&xsdt));

    memory.write_slice(&tables, ACPI_TABLES)?;
    memory.write_slice(&encode(&rsdp), ACPI_TABLES)?;
    Ok(ACPI_TABLES)
}

fn fadt(dsdt: u64) -> impl Aml {
    // The other boot flags stay clear: there is no 8042, and no ISA device that goes unlisted.
    const NO_VGA: u16 = 1 << 2;

    let port = |port: u16| {
        GAS::new(gas::AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into())
    };
    let mut fadt = FADTBuilder::new(OEM, MODEL, REVISION)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup)
        // These two flags say that the buttons are not fixed-feature hardware.
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = NO_VGA.into();
    fadt.century = rtc::CENTURY;
    fadt.sleep_control_reg = port(power::SLEEP_PORT);
    fadt.sleep_status_reg = port(power::SLEEP_PORT);
    fadt.reset_reg = port(power::RESET_PORT);
    fadt.reset_value = power::RESET;
    fadt.finalize()
}

fn madt(cpus: u8) -> impl Aml {
    let local_apics = LocalInterruptController::Address(LocalApic::ADDRESS as u32);
    let mut madt = MADT::new(OEM, MODEL, REVISION, local_apics);
    for id in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(madt::IoApic::new(0, IoApic::ADDRESS as u32, 0));
    madt
}

fn dsdt(has_button: bool) -> impl Aml {
    const HEADER_SIZE: u32 = 36;
    const WITH_64_BIT_INTEGERS: u8 = 2;

    let mut dsdt = Sdt::new(*b"DSDT", HEADER_SIZE, WITH_64_BIT_INTEGERS, OEM, MODEL, REVISION);
    let ports = |first, count| IO::new(first, first, 1, count);

    let (consumer, edge, active_low, shared) = (true, true, false, false);
    let interrupt = Interrupt::new(consumer, edge, active_low, shared, serial::PIN.into());
    dsdt.append_slice(&device("COM1", "PNP0501", vec![&ports(serial::FIRST_PORT, 8), &interrupt]));

    dsdt.append_slice(&device("RTC_", "PNP0B00", vec![&ports(rtc::INDEX_PORT, 2)]));

    let configuration = ports(*virtio::CONFIG_PORTS.start(), 8);
    let buses = AddressSpace::new_bus_number(0u16, 0);
    let (first, last) = (PCI_WINDOW.start as u32, PCI_WINDOW.end as u32 - 1);
    let bars =
        AddressSpace::new_memory(AddressSpaceCacheable::NotCacheable, true, first, last, None);
    dsdt.append_slice(&device("PCI0", "PNP0A03", vec![&buses, &configuration, &bars]));

    if has_button {
        dsdt.append_slice(&power_button(&Interrupt::new(
            consumer,
            edge,
            active_low,
            shared,
            power::BUTTON_PIN.into(),
        )));
    }
    dsdt.append_slice(&encode(&Name::new("_S5_".into(), &Package::new(vec![&power::SOFT_OFF]))));
    dsdt
}

/// The button, and a generic event device whose only event is a press of it.
fn power_button(interrupt: &Interrupt) -> Vec<u8> {
    const PRESSED: u8 = 0x80;
    const BUTTON: &str = "\\_SB_.PWRB";
    let (path, id) = (Path::new(BUTTON), Name::new("_HID".into(), &"ACPI0013"));
    let notify = Notify::new(&path, &PRESSED);
    let handler = Method::new("_EVT".into(), 1, false, vec![&notify]);
    let resources = Name::new("_CRS".into(), &ResourceTemplate::new(vec![interrupt]));
    let events = Device::new("\\_SB_.GED_".into(), vec![&id, &resources, &handler]);
    let id = Name::new("_HID".into(), &EISAName::new("PNP0C0C"));
    [encode(&Device::new(BUTTON.into(), vec![&id])), encode(&events)].concat()
}

fn device(name: &str, id: &str, resources: Vec<&dyn Aml>) -> Vec<u8> {
    let id = Name::new("_HID".into(), &EISAName::new(id));
    let resources = Name::new("_CRS".into(), &ResourceTemplate::new(resources));
    encode(&Device::new(format!("\\_SB_.{name}").as_str().into(), vec![&id, &resources]))
}

fn encode(object: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    object.to_aml_bytes(&mut bytes);
    bytes
}
