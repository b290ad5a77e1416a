//! The `rowfuse` program.

fn main() -> std::process::ExitCode {
    rowfuse::cli::main()
}
