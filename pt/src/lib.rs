//! The Intel Processor Trace format.
//!
//! | Module | Turns | Into |
//! |---|---|---|
//! | [`encoder`] | [`flow`], which is what a processor did | packets |
//! | [`packet`] | bytes | packets, and back |
//! | [`decode`] | packets and code | every instruction that ran |
//! | [`host`] | the packets of a thread that runs a guest | the guest's flow |
//!
//! The [ledger](flow::ledger) accounts for whatever is lost on the way. Any bytes are safe to parse.
//!
//! ```
//! use ptvmm_pt::encoder::{Clock, Config, Encoder};
//! use flow::{Batch, Branch, Event, Kind, Outcomes, TraceContext};
//! use ptvmm_pt::packet::{Packet, Reader};
//!
//! let clock = Clock { tsc_per_crystal_tick: 80, core_bus_ratio: 20 };
//! let mut encoder = Encoder::new(Config::new(clock), TraceContext::flat(0x1000, 0), 0);
//! let mut trace = encoder.begin().to_vec();
//!
//! // A branch that is taken, one that is not, and an indirect jump.
//! let branches = [Branch::new(Outcomes::NONE.then(true).then(false), Kind::Jump, 0x2000)];
//! trace.extend(encoder.encode(Batch { branches: &branches, end: Event::At(0x2000), tsc: 100 }));
//!
//! let packets: Vec<_> = Reader::new(&trace).collect();
//! assert_eq!(packets[0], Packet::Psb);
//! assert!(packets.ends_with(&[Packet::Tnt(0b110), Packet::Tip(0x2000)]));
//! ```

pub mod decode;
mod deferred;
pub mod encoder;
pub mod host;
pub mod packet;
