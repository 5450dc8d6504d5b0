//! Makes a symbol's name readable, as perf does: without parameters and without Rust's hash.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, Symbol};

/// A short symbol can stand for a name of exponential length.
const MAX_LEN: usize = 4096;

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        (self.0.len() + text.len() <= MAX_LEN).then(|| self.0.push_str(text)).ok_or(fmt::Error)
    }
}

/// A name that is not mangled, or is too long, stays as it is.
pub fn demangle(symbol: &str) -> String {
    let mut name = Bounded(String::new());
    let written = match rustc_demangle::try_demangle(symbol) {
        Ok(rust) => write!(name, "{rust:#}"),
        Err(_) => write_cpp(symbol, &mut name),
    };
    printable(if written.is_ok() { &name.0 } else { symbol })
}

fn write_cpp(symbol: &str, name: &mut Bounded) -> fmt::Result {
    // GCC appends `.cold`, `.isra.0` and the like, and a stub's name ends in `@plt`.
    let (mangled, suffix) = symbol.split_at(symbol.find(['.', '@']).unwrap_or(symbol.len()));
    let parsed = mangled.starts_with("_Z").then(|| Symbol::new(mangled).ok()).flatten();
    let options = DemangleOptions::new().no_params().no_return_type();
    parsed.ok_or(fmt::Error)?.structured_demangle(name, &options)?;
    name.write_str(suffix)
}

/// Replaces what a terminal would act on.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_in_their_source() {
        for (symbol, name) in [
            ("_ZN3geo5Shape4areaEv", "geo::Shape::area"),
            ("_ZN3geo5Shape4areaEv.cold", "geo::Shape::area.cold"),
            ("_Z3maxIiET_S0_S0_", "max<int>"),
            ("_Znwm", "operator new"),
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_ZN4core3fmt5write17h0123456789abcdefE.llvm.123", "core::fmt::write"),
            ("_RNvNtCs1234_7mycrate3foo3bar", "mycrate::foo::bar"),
            ("_ZN5a$u1b$17h0123456789abcdefE", "_ZN5a$u1b$17h0123456789abcdefE"),
            ("i", "i"),
            ("main.(*Server).run", "main.(*Server).run"),
            ("_Z", "_Z"),
            ("a\x1b[2J", "a_[2J"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }

    #[test]
    fn a_name_that_doubles_at_each_level_stays_mangled() {
        let levels = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXY".chars();
        let arguments: String = levels.map(|it| format!("S0_IS{it}_S{it}_E")).collect();
        let symbol = format!("_Z1fI1AIiE{arguments}Evv");
        assert_eq!(demangle(&symbol), symbol);
    }
}
