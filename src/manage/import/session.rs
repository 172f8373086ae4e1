//! `connect_query`, and the other settings that say what a server session is.

use super::Import;
use super::databases::DatabaseEntry;
use super::ini::Settings;
use crate::protocol::statement::{session_assignment, split_file};

/// Settings that mean something else, or nothing, at startup.
const NOT_AT_STARTUP: [&str; 6] = [
    "session_authorization",
    "client_encoding",
    "seed",
    "transaction_isolation",
    "transaction_read_only",
    "transaction_deferrable",
];

/// How the statements of a `server_reset_query` begin if they do no more than Landlord's own reset.
const RESETS: [&str; 7] = [
    "discard ",
    "reset ",
    "deallocate ",
    "close ",
    "unlisten ",
    "set session authorization default",
    "select pg_advisory_unlock_all()",
];

impl Import<'_> {
    /// The pooler empties its tenant setting for a direct user, so that must not be one that a `connect_query` sets.
    pub(super) fn avoid_tenant_setting_clash(&mut self, databases: &[DatabaseEntry<'_>]) {
        if databases.iter().any(|(_, own)| startup_options(own).contains("-c app.tenant_id=")) {
            self.draft.key(
                "tenant_setting",
                "app.unused_tenant_id",
                "leaves app.tenant_id to each url's options",
            );
            self.remarks
                .push("connect_query sets app.tenant_id; remove tenant_setting when you add tenants".into());
        }
    }
}

/// The URL's `options`. A startup setting is the session's default, so no reset takes it away.
pub(super) fn startup_options(own: &Settings) -> String {
    let given = |name: &str| Some((name.to_owned(), own.text(name)?.to_owned()));
    let mut settings: Vec<_> = ["datestyle", "timezone"].into_iter().filter_map(given).collect();
    let statements = split_file(own.text("connect_query").unwrap_or_default());
    let statements =
        statements.iter().filter(|statement| !statement.text.trim().eq_ignore_ascii_case("select 1"));
    let is_option =
        |(name, _): &(String, String)| !NOT_AT_STARTUP.contains(&&**name) && !name.contains(['=', '-']);
    match statements.map(|statement| session_assignment(&statement.text).filter(is_option)).collect() {
        Some::<Vec<_>>(assignments) => settings.extend(assignments),
        None => own.leave_unresolved(
            "connect_query",
            "it does more than SET constants, and no SQL is run on a new connection; \
             get its effect from ALTER ROLE … SET, or from options= or another role in the url",
        ),
    }
    if own.word("client_encoding").is_some_and(|name| !["utf8", "utf-8", "unicode"].contains(&&*name)) {
        own.leave_unresolved(
            "client_encoding",
            "each client's own is used; have the clients ask for this one",
        );
    }
    let option = |(name, value): &(String, String)| {
        let escape = |c: char| (c == '\\' || c.is_ascii_whitespace()).then_some('\\').into_iter().chain([c]);
        format!("-c {}", format!("{name}={value}").chars().flat_map(escape).collect::<String>())
    };
    settings.iter().map(option).collect::<Vec<_>>().join(" ")
}

pub(super) fn check_reset_query(globals: &Settings) {
    let query = globals.word("server_reset_query").unwrap_or_default();
    let is_reset = |text: &str| RESETS.iter().any(|start| text.starts_with(start));
    if split_file(&query).iter().all(|statement| is_reset(&statement.text)) {
        globals
            .remark("server_reset_query", "not needed: a server is always reset before another user gets it");
    } else {
        let fix = "it does more than reset, and is not run; put what it sets in options= in each url";
        globals.leave_unresolved("server_reset_query", fix);
    }
}
