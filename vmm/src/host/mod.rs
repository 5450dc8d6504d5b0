//! The host: its KVM, its PT and its files.

pub mod file_uses;
pub mod kick;
mod kvm;
pub mod output_file;
mod pt;

pub use self::kvm::open_kvm;
pub use self::pt::HostPt;
