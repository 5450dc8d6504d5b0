//! The consumers of flow. The recorder encodes all of it for an output, while the flight recorder
//! and the samplers keep only the newest, in rings.

mod branch_printer;
pub mod flight_recorder;
pub mod recorder;
pub mod ring;
pub mod sampler;
mod time_limit;
