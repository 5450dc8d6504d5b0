//! The bugs that released kernels are known to have, and how each shows.

use crate::Test;

/// A bug of released kernels, which makes one test fail in one way.
#[derive(Debug)]
pub struct KnownBug {
    test: &'static str,
    /// Words in the reason for the failure.
    symptom: &'static str,
    affects: fn([u32; 3]) -> bool,
    /// Where it is described.
    pub evidence: &'static str,
}

static KNOWN_BUGS: [KnownBug; 4] = [
    KnownBug {
        test: "aux::slow_reader",
        symptom: "the tail inside the first: unread trace is overwritten",
        affects: |_| true,
        evidence: "with less than a page of room, pt_buffer_reset_markers sets STOP on the region behind the head",
    },
    KnownBug {
        test: "faults::late_pmi_mid_ring",
        symptom: "reported as 0 bytes",
        affects: |_| true,
        evidence: "commit 5b590160d2cf tells a full ring from an empty one only if it ends at the last region",
    },
    KnownBug {
        test: "restart::kexec_while_tracing",
        symptom: "outlived its kernel",
        affects: |_| true,
        evidence: "kexec does not stop the unit; see message 20261102074039.26983-4-adrian.hunter@intel.com",
    },
    KnownBug {
        test: "filters::overlay",
        symptom: "matches nothing",
        affects: |version| version < [6, 12, 55] || ([6, 13, 0]..[6, 17, 13]).contains(&version),
        evidence: "filters are matched against the wrong inode; fixed by commit ebfc8542ad62",
    },
];

impl Test {
    /// The bug that explains a failure for `reason` on the kernel with this `release`.
    pub fn known_bug(&self, release: &str, reason: &str) -> Option<&'static KnownBug> {
        let explains =
            |bug: &&KnownBug| reason.contains(bug.symptom) && (bug.affects)(version(release));
        KNOWN_BUGS.iter().filter(|bug| bug.test == self.name).find(explains)
    }
}

/// The first three numbers of a kernel's release.
pub(crate) fn version(release: &str) -> [u32; 3] {
    let mut numbers =
        release.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    std::array::from_fn(|_| numbers.next().unwrap_or(0))
}
