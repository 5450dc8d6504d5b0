//! Where a function keeps its structures, and the capabilities that say so (virtio 1.2, 4.1.4).

use std::mem::offset_of;

use zerocopy::{Immutable, IntoBytes};

use super::common::Registers;
use crate::device::Description;
use crate::pci::config::{ConfigSpace, Identity};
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

#[derive(Clone, Copy)]
enum Structure {
    Common = 1,
    Notify = 2,
    Isr = 3,
    DeviceConfig = 4,
    Window = 5,
}

/// `virtio_pci_cap`, and the dword that follows it in two of its kinds.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Capability {
    id_and_link: [u8; 2],
    size: u8,
    structure: u8,
    bar: u8,
    padding: [u8; 3],
    offset: u32,
    length: u32,
    extra: u32,
}

/// The registers of configuration space that have effects.
pub struct Landmarks {
    msix_control: usize,
    /// The capability through which a driver can reach the BAR without mapping it.
    window: usize,
}

impl Landmarks {
    pub fn msix_control(&self, config: &ConfigSpace) -> MessageControl {
        config.get::<u16>(self.msix_control).into()
    }

    pub fn window_data(&self) -> usize {
        self.window + offset_of!(Capability, extra)
    }

    /// The offset and length in the BAR that an access to the register at `offset` stands for.
    pub fn window_target(&self, config: &ConfigSpace, offset: usize) -> Option<(usize, usize)> {
        if offset & !3 != self.window_data() {
            return None;
        }
        let bar: u8 = config.get(self.window + offset_of!(Capability, bar));
        let [start, len]: [u32; 2] = config.get(self.window + offset_of!(Capability, offset));
        (bar == 0 && start < BAR_SIZE && matches!(len, 1 | 2 | 4))
            .then_some((start as usize, len as usize))
    }
}

/// One vector for each queue, and one for the device.
pub fn vectors(device: &Description) -> usize {
    device.queue_sizes.len() + 1
}

pub fn config_space(device: &Description, bar: u32) -> (ConfigSpace, Landmarks) {
    let mut config = ConfigSpace::new(Identity {
        vendor: VENDOR,
        device: FIRST_MODERN_DEVICE + device.id as u16,
        revision: 1,
        class: device.class,
    });
    config.add_bar(bar, BAR_SIZE);

    let mut add = |structure: Structure, offset: usize, length: usize, extra: Option<u32>| {
        let size = extra.map_or(offset_of!(Capability, extra), |_| size_of::<Capability>());
        let capability = Capability {
            size: size as u8,
            structure: structure as u8,
            offset: offset as u32,
            length: length as u32,
            extra: extra.unwrap_or(0),
            ..Capability::default()
        };
        config.add_capability(VENDOR_CAPABILITY_ID, &capability.as_bytes()[2..size])
    };
    let notify_len = device.queue_sizes.len() * NOTIFY_STRIDE as usize;
    add(Structure::Common, COMMON, size_of::<Registers>(), None);
    add(Structure::Isr, ISR, 1, None);
    // Linux refuses an empty one.
    if !device.config.is_empty() {
        add(Structure::DeviceConfig, DEVICE_CONFIG, device.config.len(), None);
    }
    add(Structure::Notify, NOTIFY, notify_len, Some(NOTIFY_STRIDE));
    let window = add(Structure::Window, 0, 0, Some(0));
    config.allow(window + offset_of!(Capability, bar), u8::MAX);
    config.allow(window + offset_of!(Capability, offset), [u32::MAX; 3]);

    let control = MessageControl::new().with_last_vector(vectors(device) - 1).into_bits();
    let places = [MSIX_TABLE as u32, MSIX_PENDING as u32];
    let body = [control.as_bytes(), places.as_bytes()].concat();
    let msix_control = config.add_capability(msix::CAPABILITY_ID, &body) + 2;
    let switches = MessageControl::new().with_enabled(true).with_function_masked(true);
    config.allow(msix_control, switches.into_bits());

    (config, Landmarks { msix_control, window })
}
