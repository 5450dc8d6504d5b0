//! The escape key: Ctrl-A x quits, and Ctrl-A Ctrl-A sends one Ctrl-A.

const CTRL_A: u8 = 0x01;
pub const CTRL_C: u8 = 0x03;

#[derive(Debug, PartialEq, Eq)]
pub struct Quit;

#[derive(Default)]
pub struct EscapeFilter {
    after_escape: bool,
}

impl EscapeFilter {
    /// The keys that are for the guest. Ctrl-A before any other key goes through with it.
    pub fn filter(&mut self, typed: &[u8]) -> Result<Vec<u8>, Quit> {
        let mut keys = Vec::new();
        for &key in typed {
            match (std::mem::take(&mut self.after_escape), key) {
                (false, CTRL_A) => self.after_escape = true,
                (true, b'x') => return Err(Quit),
                (false, _) | (true, CTRL_A) => keys.push(key),
                (true, _) => keys.extend([CTRL_A, key]),
            }
        }
        Ok(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_work_across_read_boundaries() {
        for (typed, expected) in [
            (&b"ax"[..], Ok(b"ax".to_vec())),
            (b"a\x01x", Err(Quit)),
            (b"\x01\x01x", Ok(b"\x01x".to_vec())),
            (b"\x01\x01\x01x", Err(Quit)),
            (b"\x01kx", Ok(b"\x01kx".to_vec())),
        ] {
            for size in 1..=typed.len() {
                let mut keys = EscapeFilter::default();
                let parts: Result<Vec<_>, _> =
                    typed.chunks(size).map(|it| keys.filter(it)).collect();
                assert_eq!(parts.map(|parts| parts.concat()), expected, "{typed:?} by {size}");
            }
        }
    }
}
