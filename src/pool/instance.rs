//! What a new session finds: which running PostgreSQL it has reached, in which state, and with which defaults.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::postgres::dial::{DialError, ask_until_error};
use crate::postgres::net::Stream;

/// Tells one running PostgreSQL from another, and from itself after a restart.
pub(super) const STARTED_SQL: &str = "(date_part('epoch', pg_postmaster_start_time()) * 1000)::int8";
/// A primary's timeline, in hexadecimal. It fails where the WAL functions do, as on Aurora.
pub(super) const TIMELINE_SQL: &str =
    "CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END";

/// What ALTER ROLE and ALTER DATABASE have set for this session.
const DEFAULTS_SQL: &str = "SELECT string_agg(setconfig::text, ' ' ORDER BY setdatabase, setrole) \
    FROM pg_db_role_setting \
    WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database())) \
    AND setrole IN (0, (SELECT oid FROM pg_roles WHERE rolname = session_user))";

#[derive(Clone, Debug)]
pub(super) struct Instance {
    /// In milliseconds since 1970.
    pub(super) started: i64,
    /// The address and port that it knows itself by, whatever proxy stands in front.
    address: String,
    pub(super) is_standby: bool,
    /// Also by `default_transaction_read_only`.
    pub(super) is_read_only: bool,
    /// A hash of the settings that the role and the database give a session.
    pub(super) defaults: u64,
    timeline: Option<u32>,
}

impl Instance {
    pub(super) async fn read(stream: &mut Stream) -> Result<Self, DialError> {
        let sql = format!(
            "SET LOCAL search_path = pg_catalog; \
             SELECT {STARTED_SQL}, concat(inet_server_addr(), ' ', current_setting('port')), \
             pg_is_in_recovery(), current_setting('transaction_read_only'); {DEFAULTS_SQL}; SELECT {TIMELINE_SQL}"
        );
        let columns = ask_until_error(stream, &sql).await?;
        Self::of(&columns).ok_or_else(|| DialError::Protocol("a strange reply to the server check".into()))
    }

    fn of(columns: &[Option<String>]) -> Option<Self> {
        let [Some(started), Some(address), Some(standby), Some(read_only), rest @ ..] = columns else {
            return None;
        };
        let mut defaults = DefaultHasher::new();
        rest.first().hash(&mut defaults);
        Some(Self {
            started: started.parse().ok()?,
            address: address.clone(),
            is_standby: standby == "t",
            is_read_only: read_only == "on",
            defaults: defaults.finish(),
            timeline: rest.get(1).and_then(|text| u32::from_str_radix(text.as_deref()?, 16).ok()),
        })
    }

    /// Whether this one proves that the primary `old` is no more: it was promoted in its place, or restarted.
    /// Any other difference may come from a balancer that leads to several servers.
    pub(super) fn replaces(&self, old: &Self) -> bool {
        let was_promoted = self.timeline.zip(old.timeline).is_some_and(|(new, old)| new > old);
        let was_restarted = self.address == old.address && self.started > old.started;
        !old.is_standby && self.started != old.started && (was_promoted || was_restarted)
    }
}
