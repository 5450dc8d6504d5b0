//! The bugs that released kernels are known to have, and how each shows. `docs/reference/kernel-bugs.md`
//! describes them.

use crate::Test;

/// A bug of released kernels, which makes one test fail in one way.
#[derive(Debug)]
pub struct KnownBug {
    test: &'static str,
    /// The reason for the failure has all of these.
    symptoms: &'static [&'static str],
    affects: fn([u32; 3]) -> bool,
    /// Its cause, or its fix.
    pub evidence: &'static str,
}

/// Whether a version lacks a fix that is in each of these releases, the last of which is mainline's.
fn lacks(version: [u32; 3], fixed: &[[u32; 3]]) -> bool {
    let has_backport = fixed.iter().any(|it| it[..2] == version[..2] && version >= *it);
    !has_backport && fixed.last().is_some_and(|mainline| version < *mainline)
}

static KNOWN_BUGS: &[KnownBug] = &[
    KnownBug {
        test: "aux::failed_start",
        symptoms: &["after a start without room: the workload counted 0..20"],
        affects: |_| true,
        evidence: "a start that fails leaves pending_disable set, and the next event_sched_out turns the event off",
    },
    KnownBug {
        test: "aux::slow_reader",
        symptoms: &["the tail inside the first: unread trace is overwritten"],
        affects: |_| true,
        evidence: "with less than a page of room, pt_buffer_reset_markers sets STOP on the region behind the head",
    },
    KnownBug {
        test: "faults::late_pmi_mid_ring",
        symptoms: &["reported as 0 bytes"],
        affects: |_| true,
        evidence: "commit 5b590160d2cf tells a full ring from an empty one only if it ends at the last region",
    },
    KnownBug {
        test: "restart::kexec_while_tracing",
        symptoms: &["outlived its kernel"],
        affects: |_| true,
        evidence: "kexec does not stop the unit; see message 20261102074039.26983-4-adrian.hunter@intel.com",
    },
    KnownBug {
        test: "filters::overlay",
        symptoms: &["matches nothing"],
        affects: |version| lacks(version, &[[6, 12, 55], [6, 17, 13], [6, 18, 0]]),
        evidence: "filters are matched against the wrong inode; fixed by commit ebfc8542ad62",
    },
    KnownBug {
        test: "filters::adjacent",
        symptoms: &["after a mapping that ends where the filter starts"],
        affects: |_| true,
        evidence: "perf_addr_filter_match takes a mapping that only touches the filter's range for one that overlaps it",
    },
    KnownBug {
        test: "inherit::parent_of_exec",
        symptoms: &["while a child runs another program: the workload counted"],
        affects: |_| true,
        evidence: "perf_event_exec clears the filters of a cloned context, which a switch then swaps with the parent's",
    },
    KnownBug {
        test: "mappings::whole",
        symptoms: &["is accepted"],
        affects: |version| {
            lacks(
                version,
                &[[6, 1, 148], [6, 6, 102], [6, 12, 42], [6, 15, 10], [6, 16, 1], [6, 17, 0]],
            )
        },
        evidence: "a mapping can be split; fixed by commit b024d7b56c77",
    },
    KnownBug {
        test: "mappings::through_redirection",
        symptoms: &["WARNING", "refcount_warn_saturate"],
        affects: |version| version >= [6, 18, 0],
        evidence: "perf_mmap_aux raises the mmap_count of an event that has no mapping from 0",
    },
    KnownBug {
        test: "mappings::redirected_at_a_switch",
        symptoms: &["but AUX records reach"],
        affects: |_| true,
        evidence: "ring_buffer_attach can be preempted after it stops the event, which then starts again in the old ring",
    },
    KnownBug {
        test: "memory::first_page",
        symptoms: &["should give all memory back"],
        affects: |_| true,
        evidence: "__rb_free_aux frees the list of a ring's pages only if that has any",
    },
    KnownBug {
        test: "memory::uneven",
        symptoms: &["has failed: "],
        affects: |_| true,
        evidence: "pt_buffer_reset_offsets assumes that each region starts at a multiple of its size in the ring",
    },
    KnownBug {
        test: "races::pmi_in_start",
        symptoms: &["NULL pointer dereference, address: 00000000000000"],
        affects: |version| version < [6, 13, 0],
        evidence: "pt_event_start sets handle_nmi while the event still counts as stopped, so a PMI ends its output",
    },
    KnownBug {
        test: "races::pmi_in_resume",
        symptoms: &["RTIT_OUTPUT_BASE was read while tracing"],
        affects: |_| true,
        evidence: "pt_config_start sets TraceEn before it notes that, so a PMI in between does not stop the unit",
    },
    KnownBug {
        test: "races::sample_in_restart",
        symptoms: &["WARNING", "pt_event_snapshot_aux"],
        affects: |_| true,
        evidence: "a restart leaves the group's counters running while the PT event has no output",
    },
    KnownBug {
        test: "samples::of_a_stream",
        symptoms: &["WARNING", "pt_event_snapshot_aux"],
        affects: |_| true,
        evidence: "pt_buffer_setup_aux looks for aux_sample_size in the PT event, and not in the events that sample it",
    },
    KnownBug {
        test: "shared::one_source",
        symptoms: &["the sizes of the traces of one fault"],
        affects: |version| version >= [6, 2, 0],
        evidence: "software events share one perf_sample_data, in which the first leaves its aux_size for the others",
    },
    KnownBug {
        test: "shared::throttled",
        symptoms: &["WARNING", "kernel/events/"],
        affects: |version| ([6, 16, 0]..[7, 3, 0]).contains(&version),
        evidence: "throttling stops the event without ending its output, which is then begun again or never ended; fixed by commit 2e17bf3a469a",
    },
];

impl Test {
    /// The bug that explains a failure for `reason` on the kernel with this `release`.
    pub fn known_bug(&self, release: &str, reason: &str) -> Option<&'static KnownBug> {
        let explains = |bug: &&KnownBug| {
            bug.symptoms.iter().all(|it| reason.contains(it)) && (bug.affects)(version(release))
        };
        KNOWN_BUGS.iter().filter(|bug| bug.test == self.name).find(explains)
    }
}

/// The first three numbers of a kernel's release.
pub(crate) fn version(release: &str) -> [u32; 3] {
    let mut numbers =
        release.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    std::array::from_fn(|_| numbers.next().unwrap_or(0))
}
