//! The Intel Processor Trace format.

#![forbid(unsafe_code)]

pub mod decode;
pub mod encoder;
pub mod flow;
pub mod host;
pub mod ledger;
pub mod packet;
