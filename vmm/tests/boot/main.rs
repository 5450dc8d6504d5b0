//! The machine itself, with guests that need none of the host's files.

mod bad_input;
mod bare;
#[path = "../common/mod.rs"]
mod common;
mod linux;
#[path = "../tracing/mod.rs"]
mod tracing;
