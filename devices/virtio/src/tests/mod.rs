//! The devices as a driver meets them: through ports, BARs and rings in guest memory.

mod confinement;
mod console;
mod driver;
mod files;
mod fuse;
mod pci;
mod transport;
