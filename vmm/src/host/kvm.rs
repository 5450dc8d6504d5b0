//! Whether this host has a KVM that can run a stock kernel.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use kvm_bindings::{KVM_API_VERSION, KVM_CAP_VCPU_ATTRIBUTES};
use kvm_ioctls::Kvm;

use crate::error::Unavailable;

const DEVICE: &str = "/dev/kvm";

/// Opens KVM, unless it could not run a stock kernel. PVM is ruled out first, since using it can
/// harm the host.
pub fn open_kvm() -> Result<Kvm, Unavailable> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    check_processor(&cpuinfo, Path::new("/sys/module/kvm_pvm").exists())?;
    let kvm =
        Kvm::new().map_err(|error| explain(std::io::Error::from_raw_os_error(error.errno())))?;
    if kvm.get_api_version() != KVM_API_VERSION as i32 {
        let reason = format!("{DEVICE} does not answer as KVM does");
        return Err(Unavailable { reason, cure: "pass the real device into this container" });
    }
    // The TSC offset is a vCPU attribute, and the newest KVM feature that ptvmm needs.
    if kvm.check_extension_raw(KVM_CAP_VCPU_ATTRIBUTES.into()) <= 0 {
        let reason = "this KVM cannot set a guest's TSC offset".into();
        return Err(Unavailable { reason, cure: "update the host to Linux 5.16 or later" });
    }
    Ok(kvm)
}

fn check_processor(cpuinfo: &str, has_pvm: bool) -> Result<(), Unavailable> {
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    let (reason, cure) = if has_pvm {
        (
            "the kvm_pvm module is loaded, and PVM cannot run a stock kernel",
            "use a host with hardware virtualization",
        )
    } else if !flags.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm")) {
        (
            "the CPU has neither vmx nor svm",
            "turn on virtualization in the firmware, or nested virtualization for this VM",
        )
    } else {
        return Ok(());
    };
    Err(Unavailable { reason: reason.into(), cure })
}

fn explain(error: std::io::Error) -> Unavailable {
    let (reason, cure) = match error.kind() {
        ErrorKind::NotFound => (
            format!("there is no {DEVICE}"),
            "load kvm_intel or kvm_amd, or pass the device into this container",
        ),
        ErrorKind::PermissionDenied => (
            format!("you have no permission to open {DEVICE}"),
            "join its group, usually kvm, and log in again",
        ),
        _ => (format!("{DEVICE} cannot be opened: {error}"), "see the host's kernel log"),
    };
    Unavailable { reason, cure }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kvm_needs_vmx_or_svm_and_no_pvm() {
        let reason = |cpuinfo, has_pvm| {
            check_processor(cpuinfo, has_pvm).err().map(|unavailable| unavailable.reason)
        };
        for usable in ["model\t: 1\nflags\t\t: fpu vmx sse\n", "flags\t\t: svm\n"] {
            assert_eq!(reason(usable, false), None);
            assert!(reason(usable, true).unwrap().contains("kvm_pvm"));
        }
        for unusable in ["", "flags\t\t: fpu svm_lock\nvmx flags\t: ept\n", "model name\t: vmx\n"] {
            assert!(reason(unusable, false).unwrap().contains("neither vmx nor svm"));
        }
    }

    #[test]
    fn open_errors_suggest_a_fix() {
        assert!(explain(ErrorKind::NotFound.into()).cure.contains("load kvm_intel"));
        assert!(explain(ErrorKind::PermissionDenied.into()).cure.contains("group"));
    }
}
