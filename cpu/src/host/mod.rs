//! Running generated code on the host: its memory, the switch into it and back, and its traps.

#![allow(unsafe_code, reason = "this is where generated code meets Rust")]

mod arena;
pub mod frame;
mod switch;
mod traps;

pub use arena::{Arena, CODE_CAPACITY, CODE_OFFSET};
pub use traps::{TRAP_SITE, TrapScope};

/// The first thing that the host's CPU lacks for running translated code, if there is one.
pub fn missing_feature() -> Option<&'static str> {
    macro_rules! first_missing {
        ($($feature:tt),*) => {
            [$(($feature, is_x86_feature_detected!($feature))),*].into_iter().find(|f| !f.1)
        };
    }
    first_missing!("avx2", "bmi1", "bmi2", "fma", "f16c", "movbe", "lzcnt", "cmpxchg16b")
        .map(|(name, _)| name)
}
