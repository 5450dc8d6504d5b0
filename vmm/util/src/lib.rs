//! What the `ptvmm` program and the kernel suite's runner share.

pub mod oops_detector;
pub mod programs;
pub mod status;
pub mod text;
pub mod wait;
