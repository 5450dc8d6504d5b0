//! virtio-net (virtio 1.2, 5.1).

mod filter;
mod stream;
mod tap;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;
use vm_memory::GuestMemory;

pub use self::filter::Filter;
use self::stream::Stream;
use self::tap::Tap;
use crate::Error;
use crate::device::{Description, Device};
use crate::queue::{Fault, Queue};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
/// With a large MTU, Linux gives each receive descriptor 68 KiB.
const QUEUE_SIZES: [u16; 2] = [128, 256];
const CLASS_ETHERNET: u32 = 0x02_00_00;

/// What comes before a frame that needs no offload: all zero but the number of its buffers.
const PLAIN_HEADER: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];
/// The largest IP packet, with an Ethernet header and a VLAN tag.
const MAX_FRAME: usize = 65_535 + 18;

enum Wire {
    Tap(Tap),
    Stream(Stream),
}

/// An Ethernet card. While the guest has no buffer for a frame, that waits on the host.
pub struct Network {
    wire: Wire,
    mac: [u8; 6],
}

impl Network {
    /// The largest packet that a card [on a stream](Self::on_stream) takes.
    pub const STREAM_MTU: u16 = 65_520;

    /// Joins the tap interface `name`, which is made if the caller may do that.
    pub fn on_tap(name: &str, mac: [u8; 6]) -> Result<Self, Error> {
        let tap = Tap::open(name).map_err(|source| Error::Tap { name: name.into(), source })?;
        Ok(Self { wire: Wire::Tap(tap), mac })
    }

    /// Sends and receives frames on `socket` as passt does, each after its length. Only those that
    /// the default [`Filter`] passes are sent.
    pub fn on_stream(socket: UnixStream, mac: [u8; 6]) -> Result<Self, Error> {
        let action = "set up the network's socket";
        socket.set_nonblocking(true).map_err(|source| Error::Host { action, source })?;
        Ok(Self { wire: Wire::Stream(Stream::new(socket)), mac })
    }

    /// Replaces the filter of a card on a stream. A tap has none: the host's firewall sees its frames.
    pub fn with_filter(mut self, filter: Filter) -> Self {
        if let Wire::Stream(stream) = &mut self.wire {
            stream.filter = filter;
        }
        self
    }

    fn transmit<M: GuestMemory>(&mut self, memory: &M, queue: &mut Queue) -> Result<(), Fault> {
        while match &mut self.wire {
            Wire::Tap(_) => true,
            Wire::Stream(stream) => stream.flush(),
        } && let Some(mut request) = queue.pop(memory)?
        {
            let size = request.readable.len().checked_sub(PLAIN_HEADER.len());
            match &mut self.wire {
                _ if !matches!(size, Some(1..=MAX_FRAME)) => {}
                Wire::Tap(tap) => tap.send(&mut request.readable),
                Wire::Stream(stream) => stream.send(&mut request.readable),
            }
            queue.complete(memory, request.head, 0)?;
        }
        Ok(())
    }

    fn receive<M: GuestMemory>(&mut self, memory: &M, queue: &mut Queue) -> Result<(), Fault> {
        while let Some(mut request) = queue.pop(memory)? {
            if request.writable.len() <= PLAIN_HEADER.len() {
                return Err(Fault::Driver("a network's receive buffer has no room"));
            }
            let written = match &mut self.wire {
                Wire::Tap(tap) => tap.receive(&mut request.writable),
                Wire::Stream(stream) => stream.receive(&mut request.writable),
            };
            let Some(written) = written else {
                queue.put_back();
                break;
            };
            queue.complete(memory, request.head, written)?;
        }
        Ok(())
    }
}

impl<M: GuestMemory> Device<M> for Network {
    fn describe(&self) -> Description {
        let features: &[_] = match self.wire {
            Wire::Tap(_) => &[VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6],
            Wire::Stream(_) => &[VIRTIO_NET_F_MTU],
        };
        let status_and_queue_pairs = [0; 4];
        Description {
            id: VIRTIO_ID_NET,
            class: CLASS_ETHERNET,
            features: features.iter().fold(1 << VIRTIO_NET_F_MAC, |bits, bit| bits | 1 << bit),
            queue_sizes: QUEUE_SIZES.into(),
            config: [&self.mac[..], &status_and_queue_pairs, &Self::STREAM_MTU.to_le_bytes()]
                .concat(),
        }
    }

    fn serve(&mut self, memory: &M, queues: &mut [Queue]) -> Result<(), Fault> {
        self.transmit(memory, &mut queues[TRANSMIT])?;
        self.receive(memory, &mut queues[RECEIVE])
    }

    fn sources(&self) -> Vec<BorrowedFd<'_>> {
        vec![match &self.wire {
            Wire::Tap(tap) => tap.as_fd(),
            Wire::Stream(stream) => stream.as_fd(),
        }]
    }
}
