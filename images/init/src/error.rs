//! An error here is only ever shown, so it is a sentence.

use std::fmt::Display;

pub type Result<T> = std::result::Result<T, String>;

pub trait Doing<T> {
    /// Names the step that failed.
    fn doing(self, step: impl Display) -> Result<T>;
}

impl<T, E: Display> Doing<T> for std::result::Result<T, E> {
    fn doing(self, step: impl Display) -> Result<T> {
        self.map_err(|error| format!("cannot {step}: {error}"))
    }
}
