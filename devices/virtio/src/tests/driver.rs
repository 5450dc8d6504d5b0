//! A mock driver for the first device on a bus. Its constants come from the specifications, not
//! from the code under test.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use event_manager::{EventManager, SubscriberOps};
use vm_memory::bitmap::AtomicBitmap;
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryMmap};
use zerocopy::IntoBytes;

use crate::{Error, MsiSink, PciBus};

pub type Memory = GuestMemoryMmap<AtomicBitmap>;

pub const RAM_SIZE: u64 = 32 << 20;
pub const WINDOW: Range<u64> = 0xC000_0000..0xE000_0000;
pub const MSI_ADDRESS: u64 = 0xFEE0_0000;

/// The rings lie below this address. Buffers are allocated above it, round robin.
const HEAP: u64 = 4 << 20;

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;

pub const STATUS: u64 = 0x14;
pub const NEEDS_RESET: u64 = 0x40;

#[derive(Default)]
pub struct MsiLog(Mutex<Vec<u32>>);

impl MsiSink for MsiLog {
    fn send(&self, address: u64, data: u32) {
        if address == MSI_ADDRESS {
            self.0.lock().unwrap().push(data);
        }
    }
}

#[derive(Clone, Copy, Debug, IntoBytes, zerocopy::Immutable)]
#[repr(C)]
pub struct Descriptor {
    pub address: u64,
    pub len: u32,
    pub flags: u16,
    pub next: u16,
}

pub struct Ring {
    pub table: u64,
    pub available: u64,
    used: u64,
    size: u16,
    pub avail_idx: u16,
    used_idx: u16,
    /// The address of each request's writable buffer, by head.
    outputs: HashMap<u16, u64>,
}

pub struct Driver {
    pub bus: Arc<PciBus<Memory>>,
    pub memory: Memory,
    pub rings: Vec<Ring>,
    events: EventManager<Arc<PciBus<Memory>>>,
    msi_log: Arc<MsiLog>,
    heap: u64,
}

impl Driver {
    pub fn new(add: impl FnOnce(&mut PciBus<Memory>) -> Result<(), Error>) -> Self {
        let memory = Memory::from_ranges(&[(GuestAddress(0), RAM_SIZE as usize)]).unwrap();
        let msi_log = Arc::new(MsiLog::default());
        let mut bus = PciBus::new(memory.clone(), WINDOW, msi_log.clone());
        add(&mut bus).unwrap();
        let bus = Arc::new(bus);
        let mut events = EventManager::new().unwrap();
        events.add_subscriber(bus.clone());
        Self { bus, memory, rings: Vec::new(), events, msi_log, heap: HEAP }
    }

    /// Writes CONFIG_ADDRESS, and returns the data port for `register`.
    pub fn select(&self, slot: u32, register: u32) -> u16 {
        self.bus.write_port(0xCF8, (1 << 31 | slot << 11 | register & !3).as_bytes());
        0xCFC + register as u16 % 4
    }

    pub fn config(&self, register: u32, len: usize) -> u32 {
        let mut value = 0_u32;
        self.bus.read_port(self.select(1, register), &mut value.as_mut_bytes()[..len]);
        value
    }

    pub fn set_config(&self, register: u32, len: usize, value: u32) {
        self.bus.write_port(self.select(1, register), &value.as_bytes()[..len]);
    }

    pub fn load(&self, address: u64, len: usize) -> u64 {
        let mut value = 0_u64;
        self.bus.read_mmio(address, &mut value.as_mut_bytes()[..len]);
        value
    }

    pub fn store(&self, address: u64, len: usize, value: u64) {
        self.bus.write_mmio(address, &value.as_bytes()[..len]);
    }

    /// Finds the capability with `id` and, if that is the vendor's, with the virtio type `kind`.
    pub fn capability(&self, id: u32, kind: u32) -> u32 {
        std::iter::successors(Some(self.config(0x34, 1)), |at| Some(self.config(at + 1, 1)))
            .take_while(|&at| at != 0)
            .find(|&at| self.config(at, 1) == id && (id != 9 || self.config(at + 3, 1) == kind))
            .unwrap()
    }

    /// The address of the virtio structure whose `cfg_type` is `kind`.
    pub fn structure_address(&self, kind: u32) -> u64 {
        self.in_bar(self.capability(9, kind) + 8)
    }

    pub fn msix_control(&self) -> u32 {
        self.capability(0x11, 0) + 2
    }

    pub fn msix_entry(&self, vector: u64) -> u64 {
        self.in_bar(self.msix_control() + 2) + 16 * vector
    }

    pub fn msix_pending(&self) -> u64 {
        self.load(self.in_bar(self.msix_control() + 6), 8)
    }

    fn in_bar(&self, offset_register: u32) -> u64 {
        u64::from(self.config(0x10, 4)) + u64::from(self.config(offset_register, 4))
    }

    pub fn status(&self) -> u64 {
        self.load(self.structure_address(1) + STATUS, 1)
    }

    /// Resets the device and requests `features`. Returns whether the device accepts them.
    pub fn negotiate(&self, features: u64) -> bool {
        let common = self.structure_address(1);
        for status in [0, 1, 3] {
            self.store(common + STATUS, 1, status);
        }
        for half in 0..2 {
            self.store(common + 0x08, 4, half);
            self.store(common + 0x0C, 4, features >> (32 * half));
        }
        self.store(common + STATUS, 1, 0xB);
        self.status() == 0xB
    }

    /// Starts the device with all its features. Queue N gets MSI-X vector N + 1, whose data is N +
    /// 1.
    pub fn start(&mut self) {
        let common = self.structure_address(1);
        let offered = |half| {
            self.store(common, 4, half);
            self.load(common + 4, 4) << (32 * half)
        };
        assert!(self.negotiate(offered(0) | offered(1)));
        self.set_config(4, 2, 0b110);
        self.set_config(self.msix_control(), 2, 0x8000);
        let queues = self.load(common + 0x12, 2);
        for vector in 0..=queues {
            self.store(self.msix_entry(vector), 8, MSI_ADDRESS);
            self.store(self.msix_entry(vector) + 8, 8, vector);
        }
        self.store(common + 0x10, 2, 0);
        self.memory.write_slice(&vec![0; (queues as usize + 1) << 14], GuestAddress(0)).unwrap();
        self.rings = (0..queues).map(|index| self.set_up_queue(common, index)).collect();
        self.store(common + STATUS, 1, 0xF);
    }

    fn set_up_queue(&self, common: u64, index: u64) -> Ring {
        let table = (index + 1) << 14;
        let (available, used) = (table + 0x2000, table + 0x2800);
        self.store(common + 0x16, 2, index);
        let size = self.load(common + 0x18, 2) as u16;
        self.store(common + 0x1A, 2, index + 1);
        for (register, address) in [(0x20, table), (0x28, available), (0x30, used)] {
            self.store(common + register, 4, address);
            self.store(common + register + 4, 4, 0);
        }
        self.store(common + 0x1C, 2, 1);
        Ring { table, available, used, size, avail_idx: 0, used_idx: 0, outputs: HashMap::new() }
    }

    pub fn allocate(&mut self, bytes: &[u8]) -> u64 {
        let len = (bytes.len() as u64).next_multiple_of(4096);
        let address = if self.heap + len > RAM_SIZE { HEAP } else { self.heap };
        self.heap = address + len;
        self.memory.write_slice(bytes, GuestAddress(address)).unwrap();
        address
    }

    pub fn read_guest<T: ByteValued>(&self, address: u64) -> T {
        self.memory.read_obj(GuestAddress(address)).unwrap()
    }

    pub fn write_guest(&self, address: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    pub fn has_room(&self, queue: usize) -> bool {
        let ring = &self.rings[queue];
        ring.avail_idx.wrapping_sub(ring.used_idx) < ring.size
    }

    /// Adds `head` to the available ring. Returns whether the device wants a notification.
    pub fn add_available(&mut self, queue: usize, head: u16) -> bool {
        let Ring { available, used, size, avail_idx, .. } = self.rings[queue];
        self.write_guest(available + 4 + 2 * u64::from(avail_idx % size), head.as_bytes());
        self.write_guest(available + 2, avail_idx.wrapping_add(1).as_bytes());
        self.rings[queue].avail_idx = avail_idx.wrapping_add(1);
        self.read_guest::<u16>(used + 4 + 8 * u64::from(size)) == avail_idx
    }

    /// Adds a request with `input` and a writable buffer of `reply_len` bytes, split at odd offsets
    /// so that structures straddle descriptors. Returns that buffer's address, and whether to
    /// notify.
    pub fn add_request(&mut self, queue: usize, input: &[u8], reply_len: usize) -> (u64, bool) {
        let output = self.allocate(&vec![0; reply_len]);
        let mut chain = Vec::new();
        for (start, len, flags) in
            [(self.allocate(input), input.len(), 0), (output, reply_len, WRITE)]
        {
            let mut cuts: Vec<_> = [0].into_iter().chain((7..len).step_by(4093)).collect();
            cuts.push(len);
            for piece in cuts.windows(2).filter(|piece| piece[0] != piece[1]) {
                let (address, len) = (start + piece[0] as u64, (piece[1] - piece[0]) as u32);
                let next = chain.len() as u16 + 1;
                chain.push(Descriptor { address, len, flags: flags | NEXT, next });
            }
        }
        chain.last_mut().unwrap().flags &= !NEXT;
        let address = self.allocate(chain.as_bytes());
        let table = Descriptor { address, len: 16 * chain.len() as u32, flags: INDIRECT, next: 0 };
        let head = self.rings[queue].avail_idx % self.rings[queue].size;
        self.write_guest(self.rings[queue].table + 16 * u64::from(head), table.as_bytes());
        self.rings[queue].outputs.insert(head, output);
        (output, self.add_available(queue, head))
    }

    pub fn notify(&self, queue: usize) {
        self.store(self.structure_address(2) + 4 * queue as u64, 2, queue as u64);
    }

    /// Adds a request, and notifies only if the device wants that, as Linux does.
    pub fn submit(&mut self, queue: usize, input: &[u8], reply_len: usize) {
        if self.add_request(queue, input, reply_len).1 {
            self.notify(queue);
        }
    }

    /// Pops one used buffer, and asks for an interrupt at the next.
    pub fn pop_used(&mut self, queue: usize) -> Option<Vec<u8>> {
        let Ring { available, used, size, used_idx, .. } = self.rings[queue];
        if self.read_guest::<u16>(used + 2) == used_idx {
            return None;
        }
        let [head, len]: [u32; 2] = self.read_guest(used + 4 + 8 * u64::from(used_idx % size));
        self.write_guest(available + 4 + 2 * u64::from(size), used_idx.wrapping_add(1).as_bytes());
        let ring = &mut self.rings[queue];
        ring.used_idx = used_idx.wrapping_add(1);
        let mut reply = vec![0; len as usize];
        let output = GuestAddress(ring.outputs[&(head as u16)]);
        self.memory.read_slice(&mut reply, output).unwrap();
        Some(reply)
    }

    pub fn pop_all_used(&mut self, queue: usize) -> Vec<Vec<u8>> {
        std::iter::from_fn(|| self.pop_used(queue)).collect()
    }

    /// Runs the event loop until it is idle.
    pub fn run_until_idle(&mut self) {
        let is_idle = (0..1000).any(|_| self.events.run_with_timeout(0).unwrap() == 0);
        assert!(is_idle, "the event loop spins");
    }

    /// Blocks until the event loop has handled an event. The timeout only catches a hang.
    pub fn wait_for_event(&mut self) {
        assert_ne!(self.events.run_with_timeout(600_000).unwrap(), 0, "no event has come");
    }

    /// Takes the data of the MSIs sent so far.
    pub fn interrupts(&self) -> Vec<u32> {
        std::mem::take(&mut self.msi_log.0.lock().unwrap())
    }
}
