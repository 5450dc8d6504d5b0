//! Tells the caller how much of the work is done.

use std::cell::Cell;

/// Counts the bytes of trace, over all the passes through it.
#[derive(Default)]
pub struct Progress<'a> {
    callback: Option<&'a dyn Fn(u64, u64)>,
    done: Cell<u64>,
    total: Cell<u64>,
}

impl<'a> Progress<'a> {
    pub fn new(callback: Option<&'a dyn Fn(u64, u64)>) -> Self {
        Self { callback, ..Self::default() }
    }

    pub fn expect(&self, bytes: u64) {
        self.total.update(|it| it + bytes);
    }

    pub fn advance(&self, bytes: u64) {
        self.done.update(|it| it + bytes);
        self.callback.inspect(|callback| callback(self.done.get(), self.total.get()));
    }
}
