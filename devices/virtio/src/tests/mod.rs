//! The devices as a driver meets them: through ports, BARs and rings in guest memory.

mod block;
mod confinement;
mod console;
mod driver;
mod files;
mod fuse;
mod net;
mod pci;
mod transport;
