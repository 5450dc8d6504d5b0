//! A virtqueue that hands out checked requests, a bounded number at a time.

use virtio_queue::{DescriptorChain, QueueOwnedT, QueueT};
use vm_memory::bitmap::BS;
use vm_memory::{GuestAddress, GuestMemory, GuestMemoryError, Permissions};

use crate::buffers::{Buffers, MAX_SEGMENTS};

/// How many requests one queue hands out before its thread gets on with something else.
pub const REQUESTS_PER_TURN: usize = 32;

/// A breach of the virtio specification, after which the device needs a reset.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("bad ring: {0}")]
    Ring(#[from] virtio_queue::Error),
    #[error("a buffer is not in RAM: {0}")]
    Buffer(#[from] GuestMemoryError),
    #[error("{0}")]
    Driver(&'static str),
}

/// One descriptor chain.
pub struct Request<'m, M: GuestMemory> {
    pub head: u16,
    pub readable: Buffers<'m, BS<'m, M::Bitmap>>,
    pub writable: Buffers<'m, BS<'m, M::Bitmap>>,
}

/// A request that is answered after others have been.
pub struct Deferred {
    head: u16,
    room: Vec<(GuestAddress, usize)>,
}

pub struct Queue {
    pub ring: virtio_queue::Queue,
    allowance: usize,
    has_completions: bool,
    /// Where the answer to the request last popped goes.
    room: Vec<(GuestAddress, usize)>,
}

impl Queue {
    pub fn new(max_size: u16) -> Self {
        let ring = virtio_queue::Queue::new(max_size).expect("queue sizes are powers of two");
        Self { ring, allowance: 0, has_completions: false, room: Vec::new() }
    }

    /// Lets [`Self::pop`] hand out this many more requests.
    pub fn allow(&mut self, requests: usize) {
        self.allowance = requests;
    }

    /// Whether requests may be left for which the driver will not notify again.
    pub fn is_exhausted(&self) -> bool {
        self.allowance == 0
    }

    /// Takes the next request. If the ring is empty, the driver will notify of the next one.
    pub fn pop<'m, M: GuestMemory>(
        &mut self,
        memory: &'m M,
    ) -> Result<Option<Request<'m, M>>, Fault> {
        if !self.ring.ready() || self.is_exhausted() {
            return Ok(None);
        }
        let mut chain = self.ring.iter(memory)?.next();
        if chain.is_none() && self.ring.enable_notification(memory)? {
            chain = self.ring.iter(memory)?.next();
        }
        let Some(chain) = chain else { return Ok(None) };
        self.allowance -= 1;
        gather(memory, chain, &mut self.room).map(Some)
    }

    /// Returns the request last popped to the ring, unused.
    pub fn put_back(&mut self) {
        self.ring.go_to_previous_position();
    }

    /// Keeps the request last popped, whose head this is.
    pub fn defer(&mut self, head: u16) -> Deferred {
        Deferred { head, room: std::mem::take(&mut self.room) }
    }

    /// Completes a deferred request with as much of `answer` as it has room for.
    pub fn answer<M: GuestMemory>(
        &mut self,
        memory: &M,
        request: Deferred,
        answer: &[u8],
    ) -> Result<(), Fault> {
        let mut room = Buffers::new();
        for (address, len) in request.room {
            for slice in memory.get_slices(address, len, Permissions::Write)? {
                room.push(slice?);
            }
        }
        self.complete(memory, request.head, room.write(answer))
    }

    pub fn complete<M: GuestMemory>(
        &mut self,
        memory: &M,
        head: u16,
        written: usize,
    ) -> Result<(), Fault> {
        self.has_completions = true;
        // virtio-queue ends a chain before its length overflows 32 bits.
        Ok(self.ring.add_used(memory, head, written as u32)?)
    }

    /// Whether the driver wants to hear of the completions since the last call.
    pub fn take_interrupt<M: GuestMemory>(&mut self, memory: &M) -> bool {
        std::mem::take(&mut self.has_completions)
            && self.ring.needs_notification(memory).unwrap_or(true)
    }
}

/// Reads each descriptor once, so the guest cannot change a chain after it has been checked.
fn gather<'m, M: GuestMemory>(
    memory: &'m M,
    chain: DescriptorChain<&M>,
    room: &mut Vec<(GuestAddress, usize)>,
) -> Result<Request<'m, M>, Fault> {
    room.clear();
    let head = chain.head_index();
    let mut request = Request { head, readable: Buffers::new(), writable: Buffers::new() };
    for descriptor in chain.take(MAX_SEGMENTS) {
        let (buffers, access) = if descriptor.is_write_only() {
            room.push((descriptor.addr(), descriptor.len() as usize));
            (&mut request.writable, Permissions::Write)
        } else {
            (&mut request.readable, Permissions::Read)
        };
        for slice in memory.get_slices(descriptor.addr(), descriptor.len() as usize, access)? {
            buffers.push(slice?);
        }
        if !descriptor.has_next() {
            return Ok(request);
        }
    }
    Err(Fault::Driver("a descriptor chain is broken, circular or too long"))
}
