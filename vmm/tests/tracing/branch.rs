//! The branches that perf prints.

/// The fields that [`Branch`] parses.
pub const BRANCH_FIELDS: &str = "--ns -F tid,time,flags,ip,sym,addr";

/// One end of a [`Branch`].
#[derive(Clone, Debug, PartialEq)]
pub struct End {
    pub address: u64,
    pub symbol: String,
}

/// A line of `perf script` with [`BRANCH_FIELDS`].
#[derive(Clone, Debug)]
pub struct Branch {
    pub tid: i32,
    pub nanoseconds: u64,
    pub kind: String,
    pub from: End,
    pub to: End,
}

impl Branch {
    /// Any other line, such as an error's, fails the test.
    pub fn all(decoded: &str) -> Vec<Self> {
        decoded.lines().map(|line| Self::parse(line).unwrap_or_else(|| panic!("{line}"))).collect()
    }

    pub fn parse(line: &str) -> Option<Self> {
        let words: Vec<_> = line.split_whitespace().collect();
        let [tid, time, kind @ .., from, from_symbol, "=>", to, to_symbol] = &words[..] else {
            return None;
        };
        let end = |address, symbol: &str| {
            Some(End { address: u64::from_str_radix(address, 16).ok()?, symbol: symbol.into() })
        };
        Some(Self {
            tid: tid.parse().ok()?,
            nanoseconds: time.replace(['.', ':'], "").parse().ok()?,
            // Newer versions of perf add to the start of a trace what kind of branch it is.
            kind: if kind.starts_with(&["tr", "strt"]) { &kind[..2] } else { kind }.join(" "),
            from: end(from, from_symbol)?,
            to: end(to, to_symbol)?,
        })
    }

    pub fn calls(&self, symbol: &str) -> bool {
        self.kind == "call" && self.to.symbol == symbol
    }
}
