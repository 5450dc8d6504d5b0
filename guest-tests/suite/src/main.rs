//! The kernel suite as a guest's init.

fn main() -> std::process::ExitCode {
    ptvmm_suite::main()
}
