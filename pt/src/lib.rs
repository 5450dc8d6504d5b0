//! The Intel Processor Trace format.

#![forbid(unsafe_code)]

pub mod flow;
