//! `landlord hash-password`: turns a password into a verifier that is safe to keep in a file.

use std::io::{self, BufRead, IsTerminal, Read};
use std::process::ExitCode;

use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

use super::Outcome;
use crate::protocol::auth::{Salt, Verifier};

const MAX_PASSWORD: usize = 1024;

/// The password is typed at a prompt, or is the first line of standard input. It is never an argument,
/// which other users of the machine could read.
#[derive(clap::Args)]
pub(super) struct Args {
    /// Use the salt of this verifier, so that both can be valid during a rotation
    #[arg(long, value_name = "VERIFIER")]
    like: Option<String>,
}

pub(super) fn run(args: Args) -> Outcome {
    let salt = match args.like {
        Some(text) => {
            Verifier::parse(text.trim())
                .ok_or("--like takes a whole SCRAM-SHA-256$… verifier; put it in single quotes, since it has $ signs")?
                .salt
        }
        None => Salt::random(),
    };
    let password = if io::stdin().is_terminal() { ask_twice()? } else { read_line()? };
    if password.is_empty() {
        return Err("the password is empty; type it at the prompt, or pipe it to standard input".into());
    }
    println!("{}", Verifier::derive(&password, salt));
    Ok(ExitCode::SUCCESS)
}

fn read_line() -> io::Result<String> {
    let mut line = String::new();
    io::stdin().lock().take(2 * MAX_PASSWORD as u64).read_line(&mut line)?;
    let password = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    if password.len() > MAX_PASSWORD {
        return Err(io::Error::other(format!("a password may have at most {MAX_PASSWORD} bytes")));
    }
    Ok(password.to_owned())
}

fn ask_twice() -> io::Result<String> {
    let before = tcgetattr(io::stdin())?;
    let mut silent = before.clone();
    silent.local_modes.remove(LocalModes::ECHO);
    silent.local_modes.insert(LocalModes::ECHONL);
    tcsetattr(io::stdin(), OptionalActions::Now, &silent)?;
    let [first, second] = ["Password: ", "Again: "].map(|prompt| {
        eprint!("{prompt}");
        read_line()
    });
    tcsetattr(io::stdin(), OptionalActions::Now, &before)?;
    match (first?, second?) {
        (first, second) if first == second => Ok(first),
        _ => Err(io::Error::other("the two passwords differ")),
    }
}
