//! The interface between the PCI transport and a virtio device.

use std::os::fd::BorrowedFd;

use vm_memory::GuestMemory;

use crate::Error;
use crate::queue::{Queue, QueueError};
use crate::saved::SavedDevice;

/// What the guest may do to a share or a disk. The host enforces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The guest can change nothing. It may take a minute to see the host's changes to a share.
    ReadOnly,
    /// The guest can write. A share has close-to-open consistency with the host.
    ReadWrite,
}

/// A device's fixed properties, as its driver sees them.
pub struct DeviceInfo {
    /// The virtio device ID.
    pub id: u32,
    /// The PCI class, subclass and programming interface.
    pub class: u32,
    /// The device-specific feature bits. The transport adds the generic ones.
    pub features: u64,
    pub queue_sizes: Vec<u16>,
    /// The device-specific configuration space, which is read-only.
    pub config: Vec<u8>,
}

/// One type of virtio device. The transport owns its queues and sends its interrupts.
pub(crate) trait VirtioDevice<M: GuestMemory>: Send {
    fn info(&self) -> DeviceInfo;

    /// Handles requests until each queue is empty, is out of budget or has to wait for the host.
    fn process_queues(&mut self, memory: &M, queues: &mut [Queue]) -> Result<(), QueueError>;

    /// Handles requests on a vCPU's thread until one needs a call to the host, which saves waking the
    /// I/O thread. Returns whether there was no such request.
    fn process_without_host(
        &mut self,
        _memory: &M,
        _queues: &mut [Queue],
    ) -> Result<bool, QueueError> {
        Ok(false)
    }

    /// Drops all state that belongs to the driver. The queues can still be read during this call.
    fn reset(&mut self, _memory: &M, _queues: &mut [Queue]) {}

    /// Its state for a snapshot. No request is being handled.
    fn save(&mut self) -> Result<SavedDevice, Error> {
        Ok(SavedDevice::Stateless)
    }

    /// Gives a new device what one with the same [`DeviceInfo`] has saved.
    fn restore(&mut self, _saved: &SavedDevice) -> Result<(), Error> {
        Ok(())
    }

    /// Whether requests may block on the host's storage, and so belong on the I/O thread.
    fn is_storage(&self) -> bool {
        false
    }

    /// The host descriptors for the event loop to watch, edge-triggered.
    fn event_fds(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Called when the descriptor at `index` of [`Self::event_fds`] may have become readable or
    /// writable. [`Self::process_queues`] is called next.
    fn handle_fd_event(&mut self, _index: usize) {}

    /// Flushes pending output to the host after the guest has stopped for good.
    fn drain(&mut self, _memory: &M, _queues: &mut [Queue]) {}
}
