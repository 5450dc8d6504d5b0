//! The host: its KVM, its PT, its programs and its files.

pub mod file_uses;
pub mod kick;
mod kvm;
pub mod output_file;
pub mod programs;
mod pt;

pub use self::kvm::open_kvm;
pub use self::pt::HostPt;
