//! Interrupt controllers (SDM vol. 3, "Advanced Programmable Interrupt Controller").
//!
//! Each vCPU's thread owns its [`LocalApic`] and uses it without a lock. Any other thread reaches
//! it through the [`ApicBus`], with an [`Msi`]; the [`IoApic`] turns pins into such messages.
//! Every interrupt is edge-triggered, since no device of the machine holds a line.

#![forbid(unsafe_code)]

mod bus;
mod io;
mod local;
mod spec;

pub use bus::ApicBus;
pub use io::IoApic;
pub use local::{LocalApic, MpState, Snapshot};
pub use spec::Msi;
