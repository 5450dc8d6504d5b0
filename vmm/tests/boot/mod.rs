//! The machine itself, with guests that need none of the host's files.

mod bad_input;
mod bare;
mod linux;
