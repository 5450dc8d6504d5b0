//! virtio-rng (virtio 1.2, 5.4).

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;
use vm_memory::GuestMemory;

use crate::device::{Description, Device};
use crate::queue::{Fault, Queue};

const CLASS_OTHER: u32 = 0xFF_00_00;

/// The host never cuts a read of this size short.
const MOST_AT_ONCE: usize = 256;

pub struct Entropy;

impl<M: GuestMemory> Device<M> for Entropy {
    fn describe(&self) -> Description {
        let (id, class) = (VIRTIO_ID_RNG, CLASS_OTHER);
        Description { id, class, features: 0, queue_sizes: vec![8], config: Vec::new() }
    }

    fn serve(&mut self, memory: &M, queues: &mut [Queue]) -> Result<(), Fault> {
        while let Some(mut request) = queues[0].pop(memory)? {
            let mut bytes = [0; MOST_AT_ONCE];
            let count = getrandom(&mut bytes, GetRandomFlags::empty()).unwrap_or(0);
            queues[0].complete(memory, request.head, request.writable.write(&bytes[..count]))?;
        }
        Ok(())
    }
}
