//! virtio-rng (virtio 1.2, 5.4).

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;
use vm_memory::GuestMemory;

use crate::device::{DeviceInfo, VirtioDevice};
use crate::pci::class;
use crate::queue::{Queue, QueueError};

/// The most bytes returned for one request. `getrandom` never returns fewer up to this size.
const MAX_REQUEST: usize = 256;

pub struct Rng;

impl<M: GuestMemory> VirtioDevice<M> for Rng {
    fn info(&self) -> DeviceInfo {
        let (id, class) = (VIRTIO_ID_RNG, class::OTHER);
        DeviceInfo { id, class, features: 0, queue_sizes: vec![8], config: Vec::new() }
    }

    fn process_queues(&mut self, memory: &M, queues: &mut [Queue]) -> Result<(), QueueError> {
        while let Some(mut request) = queues[0].pop(memory)? {
            let mut bytes = [0; MAX_REQUEST];
            let count = getrandom(&mut bytes, GetRandomFlags::empty()).unwrap_or(0);
            queues[0].complete(memory, request.head, request.writable.write(&bytes[..count]))?;
        }
        Ok(())
    }
}
