//! The layout of BAR 0, and the PCI capabilities that describe it (virtio 1.2, 4.1.4).

use std::mem::offset_of;

use zerocopy::{Immutable, IntoBytes};

use super::common_cfg::Registers;
use crate::device::DeviceInfo;
use crate::pci::config::{ConfigSpace, DeviceIds};
use crate::pci::msix::{self, MessageControl};

// Offsets in BAR 0, in ascending order. MSI-X has pages of its own, as PCI requires.
pub const COMMON: usize = 0;
pub const ISR: usize = 0x100;
pub const DEVICE_CONFIG: usize = 0x200;
pub const NOTIFY: usize = 0x1000;
pub const MSIX_TABLE: usize = 0x2000;
pub const MSIX_PENDING: usize = 0x3000;
pub const BAR_SIZE: u32 = 0x4000;

pub const NOTIFY_STRIDE: u32 = 4;

const VENDOR: u16 = 0x1AF4;
const FIRST_MODERN_DEVICE: u16 = 0x1040;
const VENDOR_CAPABILITY_ID: u8 = 0x09;

/// `cfg_type`.
#[derive(Clone, Copy)]
enum CfgType {
    Common = 1,
    Notify = 2,
    Isr = 3,
    DeviceConfig = 4,
    PciCfg = 5,
}

/// `virtio_pci_cap`, plus the dword that follows it: `notify_off_multiplier` or `pci_cfg_data`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Capability {
    id_and_link: [u8; 2],
    size: u8,
    cfg_type: u8,
    bar: u8,
    padding: [u8; 3],
    offset: u32,
    length: u32,
    extra: u32,
}

/// Where the capabilities with side effects lie in configuration space.
pub struct CapabilityOffsets {
    msix_control: usize,
    /// `virtio_pci_cfg_cap`, through which a driver can access the BAR without mapping it.
    pci_cfg: usize,
}

impl CapabilityOffsets {
    pub fn msix_control(&self, config: &ConfigSpace) -> MessageControl {
        config.get::<u16>(self.msix_control).into()
    }

    pub fn pci_cfg_data(&self) -> usize {
        self.pci_cfg + offset_of!(Capability, extra)
    }

    /// If `offset` is in `pci_cfg_data`, the offset and length of the BAR access that it stands
    /// for.
    pub fn pci_cfg_target(&self, config: &ConfigSpace, offset: usize) -> Option<(usize, usize)> {
        if offset & !3 != self.pci_cfg_data() {
            return None;
        }
        let bar: u8 = config.get(self.pci_cfg + offset_of!(Capability, bar));
        let [start, len]: [u32; 2] = config.get(self.pci_cfg + offset_of!(Capability, offset));
        (bar == 0 && start < BAR_SIZE && matches!(len, 1 | 2 | 4))
            .then_some((start as usize, len as usize))
    }
}

/// One MSI-X vector for each queue, and one for configuration changes.
pub fn vectors(device: &DeviceInfo) -> usize {
    device.queue_sizes.len() + 1
}

pub fn config_space(device: &DeviceInfo, bar: u32) -> (ConfigSpace, CapabilityOffsets) {
    let mut config = ConfigSpace::new(DeviceIds {
        vendor: VENDOR,
        device: FIRST_MODERN_DEVICE + device.id as u16,
        revision: 1,
        class: device.class,
    });
    config.add_bar(bar, BAR_SIZE);

    let mut add = |cfg_type: CfgType, offset: usize, length: usize, extra: Option<u32>| {
        let size = extra.map_or(offset_of!(Capability, extra), |_| size_of::<Capability>());
        let capability = Capability {
            size: size as u8,
            cfg_type: cfg_type as u8,
            offset: offset as u32,
            length: length as u32,
            extra: extra.unwrap_or(0),
            ..Capability::default()
        };
        config.add_capability(VENDOR_CAPABILITY_ID, &capability.as_bytes()[2..size])
    };
    let notify_len = device.queue_sizes.len() * NOTIFY_STRIDE as usize;
    add(CfgType::Common, COMMON, size_of::<Registers>(), None);
    add(CfgType::Isr, ISR, 1, None);
    // Linux rejects a capability of length zero.
    if !device.config.is_empty() {
        add(CfgType::DeviceConfig, DEVICE_CONFIG, device.config.len(), None);
    }
    add(CfgType::Notify, NOTIFY, notify_len, Some(NOTIFY_STRIDE));
    let pci_cfg = add(CfgType::PciCfg, 0, 0, Some(0));
    config.set_writable(pci_cfg + offset_of!(Capability, bar), u8::MAX);
    config.set_writable(pci_cfg + offset_of!(Capability, offset), [u32::MAX; 3]);

    let control = MessageControl::new().with_last_vector(vectors(device) - 1).into_bits();
    let table_and_pba = [MSIX_TABLE as u32, MSIX_PENDING as u32];
    let body = [control.as_bytes(), table_and_pba.as_bytes()].concat();
    let msix_control = config.add_capability(msix::CAPABILITY_ID, &body) + 2;
    let writable = MessageControl::new().with_enabled(true).with_function_masked(true);
    config.set_writable(msix_control, writable.into_bits());

    (config, CapabilityOffsets { msix_control, pci_cfg })
}
