//! Errors. The init only ever prints them or sends them to the host, so they are plain strings.

use std::fmt::Display;

pub type Result<T> = std::result::Result<T, String>;

pub trait Context<T> {
    /// Names the step that failed.
    fn context(self, step: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn context(self, step: impl Display) -> Result<T> {
        self.map_err(|error| format!("cannot {step}: {error}"))
    }
}
