//! Tenant commands from the admin console: `TENANT add acme --id 7 --tier free`.

use clap::Parser;

use crate::manage::lifecycle::{Command, Error, Operator, Report};
use crate::protocol::wire::{PgError, SqlState};
use crate::proxy::state::State;
use crate::util::with_causes;

/// Manage tenants
#[derive(Parser)]
#[command(name = "TENANT", no_binary_name = true, color = clap::ColorChoice::Never)]
struct Line {
    #[command(subcommand)]
    command: Command,
}

fn parse(words: &[String]) -> Result<Command, PgError> {
    // People type a console's verbs in capitals.
    let verb = words.first().map(|verb| verb.to_ascii_lowercase());
    let line = Line::try_parse_from(verb.iter().chain(words.iter().skip(1)));
    line.map(|line| line.command).map_err(|error| {
        PgError::new(SqlState::SYNTAX_ERROR, error.to_string().trim_start_matches("error: ").trim_end())
    })
}

/// The columns that [`console`] would return. It runs nothing.
pub(crate) fn columns(words: &[String]) -> Result<Vec<&'static str>, PgError> {
    parse(words).map(|command| command.columns())
}

/// Runs the words that follow TENANT. The caller has checked that an administrator sent them.
pub(crate) async fn console(state: &State, words: &[String]) -> Result<Report, PgError> {
    let (command, config) = (parse(words)?, state.published.config());
    Box::pin(command.run(&config, &Operator::Console)).await.map_err(|error| {
        let code = match error {
            Error::Refused(_) => SqlState::NOT_IN_PREREQUISITE_STATE,
            _ => SqlState::INTERNAL_ERROR,
        };
        PgError::new(code, with_causes(&error))
    })
}
