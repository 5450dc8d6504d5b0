//! The tables that connect the guest's node IDs and file handles to the host's files.

pub mod fd_table;
pub mod id_map;
pub mod mounts;
pub mod store;
