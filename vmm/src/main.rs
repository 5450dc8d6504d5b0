//! The `ptvmm` command.

fn main() -> std::process::ExitCode {
    ptvmm::main()
}
