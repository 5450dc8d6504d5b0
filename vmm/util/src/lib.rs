//! What the `ptvmm` program shares with the crates that carry out its commands.

pub mod error;
pub mod oops_detector;
pub mod programs;
pub mod status;
pub mod text;
pub mod wait;
