//! A PCI bus with virtio devices: file systems, disks, a network, a console and entropy.
//!
//! The vCPU that notifies a queue serves it, up to a fixed number of requests. The rest, and
//! whatever the host's sockets bring, runs in the event loop to which the bus subscribes. Disks and
//! file systems can have [a loop of their own](PciBus::set_storage_apart).
//!
//! ```
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use std::{os::unix::net::UnixStream, sync::Arc};
//!
//! use event_manager::{EventManager, SubscriberOps};
//! use ptvmm_virtio::{Access, Console, FileSystem, MsiSink, PciBus};
//! use vm_memory::{GuestAddress, GuestMemoryMmap};
//!
//! struct Apic;
//! impl MsiSink for Apic {
//!     fn send(&self, _address: u64, _data: u32) {}
//! }
//!
//! let memory = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), 1 << 20)])?;
//! let mut bus = PciBus::new(memory, 0xC000_0000..0xE000_0000, Arc::new(Apic));
//! bus.add_file_system(FileSystem::new("root", "/".as_ref(), Access::ReadOnly)?)?;
//!
//! let (_ours, theirs) = UnixStream::pair()?;
//! let mut console = Console::new();
//! console.add_port("control", theirs)?;
//! bus.add_console(console)?;
//!
//! let bus = Arc::new(bus);
//! let mut events = EventManager::new()?;
//! events.add_subscriber(bus.clone());
//! # Ok(())
//! # }
//! ```

mod block;
mod buffers;
mod bus;
mod console;
mod device;
mod entropy;
mod fs;
mod net;
mod pci;
mod queue;
#[cfg(test)]
mod tests;
mod transport;

use std::io;
use std::path::PathBuf;

pub use block::Block;
pub use bus::{CONFIG_PORTS, PciBus, Storage};
pub use console::Console;
pub use fs::{Access, FileSystem, Writes};
pub use net::{Filter, Network};
pub use pci::MsiSink;

/// Why a device could not be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bus has no free slot, or its window no free addresses.
    #[error("the PCI bus has no room for another device; use fewer shares and disks")]
    BusFull,
    /// A tag does not fit the device's configuration.
    #[error("{0:?} cannot be the tag of a share; use 1 to 36 printable ASCII characters")]
    Tag(String),
    /// A port's name is unusable or taken.
    #[error("{0:?} cannot name a port; use 1 to 255 printable ASCII characters, once each")]
    PortName(String),
    /// The console has all the ports it can have.
    #[error("a console has at most {} ports", console::MAX_PORTS)]
    TooManyPorts,
    /// A directory cannot be shared.
    #[error("cannot share {path:?} with the guest")]
    Share {
        /// The directory.
        path: PathBuf,
        /// What is wrong with it.
        source: io::Error,
    },
    /// A file cannot be a disk.
    #[error("cannot use {path:?} as a disk")]
    Disk {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        source: io::Error,
    },
    /// A tap interface cannot be joined.
    #[error("cannot join the tap {name:?}; make it with `ip tuntap add NAME mode tap user $USER`")]
    Tap {
        /// The interface.
        name: String,
        /// The host's answer.
        source: io::Error,
    },
    /// The host refused something that a device needs.
    #[error("cannot {action}")]
    Host {
        /// What was tried.
        action: &'static str,
        /// The host's answer.
        source: io::Error,
    },
}

/// Tags and port names appear in the guest's sysfs and mount tables.
fn is_printable(name: &str, max_len: usize) -> bool {
    (1..=max_len).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic())
}
