//! Keeps the guest's page cache and attribute cache coherent with the host's files.

pub mod agent;
pub mod partial_pages;
pub mod revalidate;
pub mod symlink;
pub mod writeback;
