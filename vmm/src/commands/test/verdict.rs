//! The results. `docs/reference/test.md` explains the fields.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Passed,
    Failed,
    Skipped,
    /// Failed, for a bug that released kernels have.
    KnownFailure,
}

/// One test on one processor.
#[derive(Debug, Serialize)]
pub struct Tested {
    pub name: &'static str,
    pub about: &'static str,
    pub cpu: String,
    pub status: Status,
    /// Why it did not pass.
    pub reason: Option<String>,
    pub known_bug: Option<&'static str>,
    pub seconds: f64,
    #[serde(skip)]
    pub release: String,
    /// The command that repeats a failure, and the files that it left.
    pub repeat: Option<String>,
    pub console: Option<String>,
    pub perf_data: Option<String>,
}

impl Tested {
    /// What there is to say besides the status, each with its label.
    pub fn details(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let details = [
            ("reason", self.reason.as_deref()),
            ("known bug", self.known_bug),
            ("repeat", self.repeat.as_deref()),
            ("console", self.console.as_deref()),
            ("perf.data", self.perf_data.as_deref()),
        ];
        details.into_iter().filter_map(|(label, text)| Some((label, text?)))
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub kernel: Option<String>,
    pub success: bool,
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
    pub known_failures: usize,
    pub tests: Vec<Tested>,
}

impl Report {
    pub fn new(tests: Vec<Tested>) -> Self {
        let [passed, failed, skipped, known_failures] =
            [Status::Passed, Status::Failed, Status::Skipped, Status::KnownFailure]
                .map(|status| tests.iter().filter(|it| it.status == status).count());
        let kernel = tests.iter().map(|it| it.release.clone()).find(|it| !it.is_empty());
        Self {
            kernel,
            success: passed > 0 && failed == 0,
            passed,
            failed,
            skipped,
            known_failures,
            tests,
        }
    }
}
