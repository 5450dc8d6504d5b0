//! What a report produces.

pub mod branch_profile;
pub mod call_tree;
pub mod crashes;
pub mod flame_graph;
pub mod lcov;
pub mod pprof;
pub mod stacks;
pub mod summary;
pub mod timeline;
pub mod totals;
