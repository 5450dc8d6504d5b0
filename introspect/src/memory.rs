//! Reads guest memory without side effects.

use vm_memory::{GuestAddress, GuestMemoryBackend};
use x86::paging::{self, AccessMode, AccessType, Mapping, PageTables};
use x86::{PAGE_SIZE, VcpuState};

/// Guest-physical memory.
pub trait Ram: Send + Sync {
    /// Fills `bytes`, if they all lie in one region of RAM.
    fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()>;
}

impl<M: GuestMemoryBackend + Send + Sync> Ram for M {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        // Each step of a page walk comes here, and `read_slice` is several times slower.
        self.get_slice(GuestAddress(address), bytes.len()).ok()?.copy_to(bytes);
        Some(())
    }
}

/// Guest-virtual memory.
pub trait Memory {
    /// The physical memory.
    fn ram(&self) -> &dyn Ram;

    /// Translates a virtual address to a physical one.
    fn translate(&self, address: u64) -> Option<u64>;

    /// Fills `bytes`, if they are all mapped.
    fn read(&self, mut address: u64, mut bytes: &mut [u8]) -> Option<()> {
        while !bytes.is_empty() {
            let part = bytes
                .split_off_mut(..bytes.len().min((PAGE_SIZE - address % PAGE_SIZE) as usize))?;
            self.ram().read(self.translate(address)?, part)?;
            address = address.wrapping_add(part.len() as u64);
        }
        Some(())
    }

    /// The `N` bytes at an address.
    fn bytes<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    /// The 64 bits at an address.
    fn word(&self, address: u64) -> Option<u64> {
        self.bytes(address).map(u64::from_le_bytes)
    }
}

/// A vCPU's address space.
#[derive(Clone, Copy)]
pub struct AddressSpace<'a> {
    /// The VM's memory.
    pub ram: &'a dyn Ram,
    /// The vCPU's control registers.
    pub state: &'a VcpuState,
}

impl AddressSpace<'_> {
    fn mapping(&self, address: u64) -> Option<Mapping> {
        let mapping =
            paging::walk(self, self.state, address, AccessType::Read, AccessMode::SupervisorWithAc);
        mapping.ok().filter(|_| x86::is_canonical(address))
    }

    /// Whether code could run at an address.
    pub fn is_executable(&self, address: u64) -> bool {
        self.mapping(address).is_some_and(|mapping| mapping.executable)
    }
}

impl Memory for AddressSpace<'_> {
    fn ram(&self) -> &dyn Ram {
        self.ram
    }

    fn translate(&self, address: u64) -> Option<u64> {
        Some(self.mapping(address)?.frame + address % PAGE_SIZE)
    }
}

impl PageTables for AddressSpace<'_> {
    fn load(&self, address: u64) -> u64 {
        let mut word = [0; 8];
        self.ram.read(address, &mut word).map_or(u64::MAX, |()| u64::from_le_bytes(word))
    }

    /// Leaves the accessed bits alone, so that the guest sees no change.
    fn replace(&self, _: u64, _: u64, _: u64) -> bool {
        true
    }
}
