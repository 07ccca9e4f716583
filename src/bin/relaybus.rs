//! The `relaybus` command.

fn main() -> std::process::ExitCode {
    relaybus::cli::main()
}
