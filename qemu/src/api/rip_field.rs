//! Reads RIP from QEMU's own state of the vCPU, its `env`.
//!
//! Tracing needs RIP at every block, and `qemu_plugin_read_register` takes longer than most blocks do.
//! The interface promises no layout, so the field is found by comparing `env` with that call's answers.

use std::ptr::NonNull;

/// So many words of `env` are searched. The registers come first.
const WORDS: usize = u128::BITS as usize;

/// A word is RIP once it alone has followed so many changes of RIP.
const CHANGES: u32 = 8;

pub struct RipField {
    found: Option<NonNull<u64>>,
    /// A bit for each word that has always been equal to RIP.
    candidates: u128,
    /// `env` and RIP at the last comparison, and how many there have been.
    last: Option<(usize, u64)>,
    changes: u32,
}

impl RipField {
    pub fn new() -> Self {
        Self { found: None, candidates: u128::MAX, last: None, changes: 0 }
    }

    /// Only in a callback of the vCPU, in 64-bit code.
    #[inline]
    pub fn read(&self) -> Option<u64> {
        // SAFETY: the word is a field of the vCPU, which outlives its callbacks and is on this thread.
        self.found.map(|field| unsafe { field.read_volatile() })
    }

    /// Goes on with the search, unless that is over.
    ///
    /// # Safety
    ///
    /// A word near `env` that follows `rip` must outlive `self`. Otherwise `env` may be any value.
    pub unsafe fn search(&mut self, env: usize, rip: impl FnOnce() -> u64) {
        if self.found.is_some() || self.candidates == 0 {
            return;
        }
        let rip = rip();
        let last = self.last.replace((env, rip));
        if last == Some((env, rip)) {
            return;
        }
        let is_steady = env.is_multiple_of(size_of::<u64>()) && last.is_none_or(|it| it.0 == env);
        let words = read_words(env).filter(|_| is_steady).into_iter().flatten();
        self.candidates &=
            (0..).zip(words).map(|(at, word)| u128::from(word == rip) << at).sum::<u128>();
        self.changes += 1;
        if self.changes >= CHANGES && self.candidates.is_power_of_two() {
            let address = env + self.candidates.ilog2() as usize * size_of::<u64>();
            self.found = NonNull::new(std::ptr::with_exposed_provenance_mut(address));
        }
    }
}

/// The kernel reads them, so that a wrong address is only an error.
fn read_words(address: usize) -> Option<[u64; WORDS]> {
    let mut words = [0; WORDS];
    let iov_len = size_of_val(&words);
    let to = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len };
    let from = libc::iovec { iov_base: address as *mut _, iov_len };
    // SAFETY: it writes only `words`.
    let count = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
    (count == iov_len as isize).then_some(words)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Searches an `env` in which the words at these places follow RIP, and then reads the field.
    fn read_after_search(places: &[usize], rips: impl IntoIterator<Item = u64>) -> Option<u64> {
        let (env, mut field) = ([const { Cell::new(3) }; WORDS], RipField::new());
        for rip in rips {
            places.iter().for_each(|&at| env[at].set(rip));
            // SAFETY: `env` outlives `field`.
            unsafe { field.search(env.as_ptr().expose_provenance(), || rip) };
        }
        places.iter().for_each(|&at| env[at].set(0xABC));
        field.read()
    }

    #[test]
    fn only_the_one_word_that_follows_rip_is_taken_for_it() {
        assert_eq!(read_after_search(&[32], 3..20), Some(0xABC));
        assert_eq!(read_after_search(&[32], [3; 20]), None);
        assert_eq!(read_after_search(&[1, 32], 3..20), None);
        assert_eq!(read_after_search(&[], 3..20), None);
    }

    #[test]
    fn an_address_that_is_not_mapped_ends_the_search() {
        let mut field = RipField::new();
        // SAFETY: no word is there.
        unsafe {
            field.search(8, || 1);
            field.search(8, || unreachable!());
        }
        assert_eq!(field.read(), None);
    }
}
