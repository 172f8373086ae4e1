//! The console's grammar, and which commands change anything.

use crate::protocol::wire::{PgError, SqlState};
use crate::util::Shutdown;

/// Session settings that drivers send as they connect. They mean nothing to the console.
const DRIVER_SETTINGS: &[&str] = &[
    "application_name",
    "bytea_output",
    "client_encoding",
    "client_min_messages",
    "datestyle",
    "extra_float_digits",
    "intervalstyle",
    "lock_timeout",
    "search_path",
    "standard_conforming_strings",
    "statement_timeout",
    "timezone",
    // The first words of SET NAMES, SET TIME ZONE, SET TRANSACTION and SET SESSION CHARACTERISTICS.
    "names",
    "time",
    "transaction",
    "characteristics",
];

/// Each command that changes something, and what it does.
pub const HELP: &[(&str, &str)] = &[
    ("PAUSE [database | TENANT name]", "Hold new transactions, and wait for the running ones"),
    ("RESUME [database | TENANT name]", "Undo PAUSE or KILL"),
    ("KILL [database | TENANT name]", "Drop clients and servers at once, and stay paused"),
    ("KILL_CLIENT id", "Drop one client"),
    ("DISABLE database", "Refuse new clients"),
    ("ENABLE database", "Undo DISABLE"),
    ("RECONNECT [database | TENANT name]", "Replace each server connection when it is next released"),
    (
        "WAIT_CLOSE [database | TENANT name]",
        "Wait until RECONNECT or RELOAD has replaced the old connections",
    ),
    ("RELOAD", "Apply the configuration file"),
    ("SET key = value", "Change a setting until the next reload"),
    (
        "SHUTDOWN [WAIT_FOR_SERVERS | WAIT_FOR_CLIENTS]",
        "Exit now, after running transactions, or after the last client",
    ),
    ("TENANT subcommand", "Manage tenants in the catalog, as `landlord tenant` does"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// A view, whole or only one tenant's rows.
    Show {
        view: String,
        tenant: Option<String>,
    },
    /// `SELECT 1`, with which client pools test a connection.
    Ping,
    Driver(DriverCommand),
    Change(Change),
}

/// A statement that drivers send by themselves. It is acknowledged, and has no effect on the pooler.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DriverCommand {
    Begin,
    /// COMMIT or ROLLBACK, by its command tag.
    End(&'static str),
    /// Forgets one prepared statement, or all.
    Deallocate(Option<String>),
    Other(&'static str),
}

/// A command that only an admin may give.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Pause(ScopeName),
    Resume(ScopeName),
    Kill(ScopeName),
    KillClient(u64),
    Disable(String),
    Enable(String),
    Reconnect(ScopeName),
    WaitClose(ScopeName),
    Reload,
    Set {
        key: String,
        value: String,
    },
    Shutdown(Shutdown),
    /// The words after TENANT.
    Tenant(Vec<String>),
}

/// What a command applies to, as it was typed. It is looked up when the command runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ScopeName {
    All,
    Database(String),
    Tenant(String),
}

impl Command {
    pub fn parse(words: &[String]) -> Result<Self, PgError> {
        let Some((verb, rest)) = words.split_first() else { return Err(unknown("")) };
        let verb = verb.to_ascii_uppercase();
        let driver_command = match (verb.as_str(), rest) {
            ("SHOW", [view, tenant @ ..]) if tenant.len() < 2 => {
                return Ok(Self::Show { view: view.to_ascii_uppercase(), tenant: tenant.first().cloned() });
            }
            ("SHOW", _) => return Err(usage_error("SHOW view [tenant]")),
            ("SELECT", [one]) if one == "1" => return Ok(Self::Ping),
            // With the next two, what asyncpg's pool sends as it takes a connection back.
            ("SELECT", [call]) if call == "pg_advisory_unlock_all()" => DriverCommand::Other("SELECT 0"),
            ("CLOSE", [_]) => DriverCommand::Other("CLOSE CURSOR ALL"),
            ("UNLISTEN", [_]) => DriverCommand::Other("UNLISTEN"),
            ("SET", _) => return set(rest),
            ("BEGIN" | "START", _) => DriverCommand::Begin,
            ("COMMIT" | "END", _) => DriverCommand::End("COMMIT"),
            ("ROLLBACK" | "ABORT", _) => DriverCommand::End("ROLLBACK"),
            ("RESET", [name]) if name.eq_ignore_ascii_case("all") || is_driver_setting(name) => {
                DriverCommand::Other("RESET")
            }
            ("DISCARD", [_]) => DriverCommand::Other("DISCARD ALL"),
            ("DEALLOCATE", [.., name]) => {
                DriverCommand::Deallocate(Some(name.clone()).filter(|name| !name.eq_ignore_ascii_case("all")))
            }
            _ => return Change::parse(&verb, rest).map(Self::Change).ok_or_else(|| unknown(&verb)),
        };
        Ok(Self::Driver(driver_command))
    }
}

impl DriverCommand {
    pub fn tag(&self) -> &'static str {
        match self {
            Self::Begin => "BEGIN",
            Self::Deallocate(_) => "DEALLOCATE",
            Self::End(tag) | Self::Other(tag) => tag,
        }
    }
}

impl Change {
    fn parse(verb: &str, rest: &[String]) -> Option<Self> {
        Some(match (verb, rest) {
            ("PAUSE", _) => Self::Pause(ScopeName::parse(rest)?),
            ("RESUME", _) => Self::Resume(ScopeName::parse(rest)?),
            ("KILL", _) => Self::Kill(ScopeName::parse(rest)?),
            ("KILL_CLIENT", [id]) => Self::KillClient(id.parse().ok()?),
            ("DISABLE", [database]) => Self::Disable(database.clone()),
            ("ENABLE", [database]) => Self::Enable(database.clone()),
            ("RECONNECT", _) => Self::Reconnect(ScopeName::parse(rest)?),
            ("WAIT_CLOSE", _) => Self::WaitClose(ScopeName::parse(rest)?),
            ("RELOAD", []) => Self::Reload,
            ("SHUTDOWN", []) => Self::Shutdown(Shutdown::Now),
            ("SHUTDOWN", [mode]) => Self::Shutdown(match mode.to_ascii_uppercase().as_str() {
                "WAIT_FOR_SERVERS" => Shutdown::AfterTransactions,
                "WAIT_FOR_CLIENTS" => Shutdown::AfterClients,
                _ => return None,
            }),
            ("TENANT", _) => Self::Tenant(rest.to_vec()),
            _ => return None,
        })
    }

    /// The command tag that reports success.
    pub fn tag(&self) -> &'static str {
        match self {
            Self::Pause(_) => "PAUSE",
            Self::Resume(_) => "RESUME",
            Self::Kill(_) => "KILL",
            Self::KillClient(_) => "KILL_CLIENT",
            Self::Disable(_) => "DISABLE",
            Self::Enable(_) => "ENABLE",
            Self::Reconnect(_) => "RECONNECT",
            Self::WaitClose(_) => "WAIT_CLOSE",
            Self::Reload => "RELOAD",
            Self::Set { .. } => "SET",
            Self::Shutdown(_) => "SHUTDOWN",
            Self::Tenant(_) => "TENANT",
        }
    }
}

impl ScopeName {
    fn parse(words: &[String]) -> Option<Self> {
        match words {
            [] => Some(Self::All),
            [database] => Some(Self::Database(database.clone())),
            [keyword, name] if keyword.eq_ignore_ascii_case("tenant") => Some(Self::Tenant(name.clone())),
            _ => None,
        }
    }
}

fn is_driver_setting(setting: &str) -> bool {
    DRIVER_SETTINGS.iter().any(|known| known.eq_ignore_ascii_case(setting))
}

/// Reads `[SESSION] key = value` or `key TO value`, with or without blanks around the sign.
fn set(words: &[String]) -> Result<Command, PgError> {
    let is_scope =
        |word: &&String| word.eq_ignore_ascii_case("session") || word.eq_ignore_ascii_case("local");
    let text = words.iter().skip_while(is_scope).cloned().collect::<Vec<_>>().join(" ");
    let (key, rest) = text.split_at(text.find([' ', '=']).unwrap_or(text.len()));
    if is_driver_setting(key) {
        return Ok(Command::Driver(DriverCommand::Other("SET")));
    }
    let rest = rest.trim_start();
    let after_to =
        || rest.split_once(' ').filter(|(to, _)| to.eq_ignore_ascii_case("to")).map(|(_, value)| value);
    let value = rest.strip_prefix('=').or_else(after_to).ok_or_else(|| usage_error("SET key = value"))?;
    Ok(Command::Change(Change::Set { key: key.to_owned(), value: value.trim_start().to_owned() }))
}

fn usage_error(usage: &str) -> PgError {
    PgError::new(SqlState::SYNTAX_ERROR, format!("usage: {usage}"))
}

fn unknown(verb: &str) -> PgError {
    match HELP.iter().find(|(usage, _)| usage.split(' ').next() == Some(verb)) {
        Some((usage, _)) => usage_error(usage),
        None => PgError::new(SqlState::SYNTAX_ERROR, format!("the console has no command {verb:.64}"))
            .with_hint("SHOW HELP lists the commands."),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::words::split;
    use super::*;

    fn parse(text: &str) -> Result<Command, PgError> {
        Command::parse(&split(text)?[0])
    }

    #[test]
    fn keywords_ignore_case_and_names_keep_it() {
        let pause = |target| Ok(Command::Change(Change::Pause(target)));
        assert_eq!(parse("pause App"), pause(ScopeName::Database("App".into())));
        assert_eq!(parse("Pause Tenant acme;"), pause(ScopeName::Tenant("acme".into())));
        assert_eq!(parse("PAUSE tenant"), pause(ScopeName::Database("tenant".into())));
    }

    #[test]
    fn set_reads_every_spelling_of_an_assignment() {
        let expected = Command::Change(Change::Set { key: "max_clients".into(), value: "5".into() });
        for assignment in ["max_clients=5", "max_clients = '5'", "max_clients =5", "session max_clients to 5"]
        {
            assert_eq!(parse(&format!("set {assignment}")).unwrap(), expected, "{assignment}");
        }
    }

    #[test]
    fn what_drivers_open_with_is_no_change() {
        for text in [
            "SET extra_float_digits = 3",
            "SET application_name = 'PostgreSQL JDBC Driver'",
            "set time zone 'UTC'",
            "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
            "BEGIN READ WRITE",
            "SELECT pg_advisory_unlock_all()",
            "UNLISTEN *",
        ] {
            assert!(matches!(parse(text), Ok(Command::Driver(_))), "{text}");
        }
    }

    #[test]
    fn a_misused_command_is_answered_with_its_usage() {
        assert_eq!(parse("kill_client one").unwrap_err().message, "usage: KILL_CLIENT id");
        assert!(parse("shutdown soon").unwrap_err().message.contains("WAIT_FOR_CLIENTS"));
        assert_eq!(parse("vacuum").unwrap_err().message, "the console has no command VACUUM");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_quoted_name_arrives_unchanged(name in "\\PC*") {
            let command = parse(&format!("DISABLE \"{}\"", name.replace('"', "\"\"")));
            prop_assert_eq!(command, Ok(Command::Change(Change::Disable(name))));
        }
    }
}
