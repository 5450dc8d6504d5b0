//! What a report produces: the summary as text or JSON, the flame graph and the timeline.

pub mod flame_graph;
pub mod summary;
pub mod timeline;
pub mod totals;
