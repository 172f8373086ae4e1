//! The command line: one file a subcommand.

mod check;
mod completions;
mod demo;
mod hash_password;
mod import;
mod init;
mod install;
mod serve;
mod tenant;
mod usage;

/// Runs the command that the process arguments name.
pub fn run() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
