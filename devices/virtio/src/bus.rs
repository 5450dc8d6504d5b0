//! The PCI root bus: configuration mechanism 1, a host bridge, and one function in each other slot.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bitfield_struct::bitfield;
use event_manager::{EventOps, EventSubscriber, Events, MutEventSubscriber};
use vm_memory::GuestMemory;
use vmm_sys_util::eventfd::EventFd;

use crate::device::Device;
use crate::entropy::Entropy;
use crate::pci::MsiSink;
use crate::pci::config::{ConfigSpace, Identity};
use crate::transport::{BAR_SIZE, Function};
use crate::{Block, Console, Error, FileSystem, Network};

/// The I/O ports that belong to the bus.
pub const CONFIG_PORTS: RangeInclusive<u16> = ADDRESS_PORT..=DATA_PORT + 3;

const ADDRESS_PORT: u16 = 0xCF8;
const DATA_PORT: u16 = 0xCFC;

/// The host bridge has the first of the 32 slots.
const MAX_FUNCTIONS: usize = 31;

/// The ID that Intel set aside for a virtual host bridge, to which no quirk applies.
const HOST_BRIDGE: Identity =
    Identity { vendor: 0x8086, device: 0x0D57, revision: 0, class: 0x06_00_00 };

/// CONFIG_ADDRESS (PCI 3.0, 3.2.2.3.2).
#[bitfield(u32)]
struct ConfigAddress {
    #[bits(2)]
    __: u8,
    #[bits(6)]
    dword: usize,
    #[bits(3)]
    function: u8,
    #[bits(5)]
    slot: usize,
    bus: u8,
    #[bits(7)]
    __: u8,
    enabled: bool,
}

impl ConfigAddress {
    const WRITABLE: u32 = 0x80FF_FFFC;
}

/// Bus 0 with its devices. Once they are added, share it between the vCPUs and subscribe it to an
/// event manager.
pub struct PciBus<M> {
    memory: M,
    window: Range<u64>,
    msi: Arc<dyn MsiSink>,
    address: AtomicU32,
    host_bridge: ConfigSpace,
    functions: Vec<Function<M>>,
}

impl<M: GuestMemory + Clone> PciBus<M> {
    /// Makes a bus whose BARs decode within `window`: physical addresses below 4 GiB, which ACPI
    /// must declare as the root bridge's. Each device takes 16 KiB.
    pub fn new(memory: M, window: Range<u64>, msi: Arc<dyn MsiSink>) -> Self {
        let host_bridge = ConfigSpace::new(HOST_BRIDGE);
        Self { memory, window, msi, address: AtomicU32::new(0), host_bridge, functions: Vec::new() }
    }

    /// Puts a virtio-fs device in the next slot.
    pub fn add_file_system(&mut self, file_system: FileSystem) -> Result<(), Error> {
        self.add(Box::new(file_system))
    }

    /// Puts a virtio-console device in the next slot.
    pub fn add_console(&mut self, console: Console) -> Result<(), Error> {
        self.add(Box::new(console))
    }

    /// Puts a virtio-blk device in the next slot.
    pub fn add_disk(&mut self, disk: Block) -> Result<(), Error> {
        self.add(Box::new(disk))
    }

    /// Puts a virtio-net device in the next slot.
    pub fn add_network(&mut self, network: Network) -> Result<(), Error> {
        self.add(Box::new(network))
    }

    /// Puts a virtio-rng device in the next slot.
    pub fn add_entropy(&mut self) -> Result<(), Error> {
        self.add(Box::new(Entropy))
    }

    /// Leaves the disks and file systems added so far to the event loop to which a [`Storage`]
    /// subscribes. No other thread then waits for the host's files, or opens any.
    pub fn set_storage_apart(&mut self) {
        self.functions.iter_mut().for_each(Function::set_apart_if_storage);
    }

    /// There is no firmware, so the bus assigns the BAR itself.
    fn add(&mut self, device: Box<dyn Device<M>>) -> Result<(), Error> {
        let (index, size) = (self.functions.len(), u64::from(BAR_SIZE));
        let start = self.window.start.min(1 << 32).next_multiple_of(size) + index as u64 * size;
        let fits = index < MAX_FUNCTIONS && start + size <= self.window.end;
        let bar = u32::try_from(start).ok().filter(|_| fits).ok_or(Error::BusFull)?;
        self.functions.push(Function::new(device, self.memory.clone(), bar, self.msi.clone())?);
        Ok(())
    }
}

impl<M: GuestMemory> PciBus<M> {
    /// Answers an IN from one of [`CONFIG_PORTS`].
    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(0xFF);
        if port == ADDRESS_PORT && data.len() == 4 {
            data.copy_from_slice(&self.address.load(Relaxed).to_le_bytes());
        } else if let Some((slot, offset)) = self.selected(port, data.len()) {
            if slot == 0 {
                self.host_bridge.read(offset, data);
            } else if let Some(function) = self.functions.get(slot - 1) {
                function.read_config(offset, data);
            }
        }
    }

    /// Takes an OUT to one of [`CONFIG_PORTS`].
    pub fn write_port(&self, port: u16, data: &[u8]) {
        if let (ADDRESS_PORT, Ok(dword)) = (port, data.try_into()) {
            self.address.store(u32::from_le_bytes(dword) & ConfigAddress::WRITABLE, Relaxed);
        } else if let Some((slot @ 1.., offset)) = self.selected(port, data.len())
            && let Some(function) = self.functions.get(slot - 1)
        {
            function.write_config(offset, data);
        }
    }

    /// Answers a read from the window. What no BAR claims reads as ones.
    pub fn read_mmio(&self, address: u64, data: &mut [u8]) {
        match self.claimant(address) {
            Some((function, offset)) => function.read_bar(offset, data),
            None => data.fill(0xFF),
        }
    }

    /// Takes a write to the window. One that notifies a queue also serves it, unless that is set apart.
    pub fn write_mmio(&self, address: u64, data: &[u8]) {
        if let Some((function, offset)) = self.claimant(address) {
            function.write_bar(offset, data);
        }
    }

    /// For each device, the addresses at which a write may be replaced by a write to the eventfd.
    /// They can change with any write to [`CONFIG_PORTS`].
    pub fn doorbells(&self) -> impl Iterator<Item = (Vec<u64>, &EventFd)> {
        self.functions.iter().map(Function::doorbell)
    }

    /// Sends all that the guest has written to its console ports, then shuts their sockets down,
    /// so that readers reach the end. Call it once the vCPUs have stopped for good. It needs no
    /// event loop, but blocks for as long as a socket is full and its peer is open.
    pub fn drain(&self) {
        self.functions.iter().for_each(Function::drain);
    }

    /// Returns every device to its state at power-on.
    pub fn reset(&self) {
        self.address.store(0, Relaxed);
        self.functions.iter().for_each(Function::reset);
    }

    /// The slot and register that an access to the data port reaches.
    fn selected(&self, port: u16, len: usize) -> Option<(usize, usize)> {
        let address = ConfigAddress::from(self.address.load(Relaxed));
        let byte = usize::from(port.checked_sub(DATA_PORT)?);
        (address.enabled() && address.bus() == 0 && address.function() == 0 && byte + len <= 4)
            .then(|| (address.slot(), address.dword() * 4 + byte))
    }

    fn claimant(&self, address: u64) -> Option<(&Function<M>, usize)> {
        if !self.window.contains(&address) {
            return None;
        }
        self.functions.iter().find_map(|function| Some((function, function.decode(address)?)))
    }
}

/// What an event is about.
#[bitfield(u32)]
struct Token {
    #[bits(16)]
    function: usize,
    #[bits(16)]
    source: usize,
}

impl<M: GuestMemory> PciBus<M> {
    fn subscribe(&self, ops: &mut EventOps, apart: bool) {
        for (index, function) in
            self.functions.iter().enumerate().filter(|it| it.1.is_apart == apart)
        {
            for (source, (fd, interest)) in function.sources().into_iter().enumerate() {
                let token = Token::new().with_function(index).with_source(source);
                if let Err(error) = ops.add(Events::with_data_raw(fd, token.into(), interest)) {
                    tracing::error!("a virtio device cannot join the event loop: {error}");
                }
            }
        }
    }
}

/// Serves the devices that a bus has [set apart](PciBus::set_storage_apart).
pub struct Storage<M>(pub Arc<PciBus<M>>);

impl<M: GuestMemory> MutEventSubscriber for Storage<M> {
    fn init(&mut self, ops: &mut EventOps) {
        self.0.subscribe(ops, true);
    }

    fn process(&mut self, events: Events, ops: &mut EventOps) {
        EventSubscriber::process(&*self.0, events, ops);
    }
}

impl<M: GuestMemory> EventSubscriber for PciBus<M> {
    fn init(&self, ops: &mut EventOps) {
        self.subscribe(ops, false);
    }

    fn process(&self, events: Events, _: &mut EventOps) {
        let token = Token::from(events.data());
        self.functions[token.function()].wake(token.source());
    }
}
