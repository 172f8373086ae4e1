//! Tenant commands from the admin console: `TENANT add acme --id 7 --tier free`.

use clap::Parser;

use super::error::Error;
use super::{Command, Operator, Report};
use crate::state::State;
use crate::telemetry::with_causes;
use crate::wire::{Refusal, SqlState};

/// Manage tenants
#[derive(Parser)]
#[command(name = "TENANT", no_binary_name = true, color = clap::ColorChoice::Never)]
struct Line {
    #[command(subcommand)]
    command: Command,
}

fn parse(words: &[String]) -> Result<Command, Refusal> {
    // People type a console's verbs in capitals.
    let verb = words.first().map(|verb| verb.to_ascii_lowercase());
    let line = Line::try_parse_from(verb.iter().chain(words.iter().skip(1)));
    line.map(|line| line.command).map_err(|error| {
        Refusal::new(SqlState::SYNTAX_ERROR, error.to_string().trim_start_matches("error: ").trim_end())
    })
}

/// The columns that [`console`] would return. It runs nothing.
pub(crate) fn columns(words: &[String]) -> Result<Vec<&'static str>, Refusal> {
    parse(words).map(|command| command.columns())
}

/// Runs the words that follow TENANT. The caller has checked that an administrator sent them.
pub(crate) async fn console(state: &State, words: &[String]) -> Result<Report, Refusal> {
    let (command, config) = (parse(words)?, state.published.config());
    Box::pin(command.run(&config, &Operator::Console)).await.map_err(|error| {
        let code = match error {
            Error::Refused(_) => SqlState::NOT_IN_PREREQUISITE_STATE,
            _ => SqlState::INTERNAL_ERROR,
        };
        Refusal::new(code, with_causes(&error))
    })
}
