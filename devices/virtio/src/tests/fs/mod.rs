//! virtio-fs.

pub mod client;
mod confinement;
mod iothread;
mod locks;
mod operations;

/// Held by a test that starts a process, and by the tests of file locks. Until it execs, a child
/// has a copy of every descriptor, which would keep a lock alive after its file is closed.
static CHILD_PROCESS: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
