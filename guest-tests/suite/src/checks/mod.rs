//! The tests. The registry says what each shows.

pub mod aux;
pub mod events;
pub mod faults;
pub mod filters;
pub mod flow;
pub mod perf;
pub mod restart;
pub mod samples;
pub mod tasks;
pub mod time;
