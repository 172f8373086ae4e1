//! What is known of functions that have no source to read: PostgreSQL's own, and those of extensions.

use super::catalog::Volatility;
use super::effects::Effects;

/// Libraries whose volatile functions leave nothing in the session.
const HARMLESS: &str = "_int btree_gin btree_gist citext cube earthdistance fuzzystrmatch hstore insert_username \
    ltree moddatetime pg_buffercache pg_stat_statements pg_trgm pg_uuidv7 pgcrypto pgstattuple postgis seg sslinfo \
    tsm_system_rows tsm_system_time unaccent uuid vector";

/// Libraries that keep connections or variables in the server process.
const STATEFUL: &str = "dblink http orafce pg_background pg_curl pg_variables plv8 session_variable set_user";

pub(super) fn built_in(name: &str, volatility: Volatility) -> Effects {
    // Only a rare overload of these is not immutable, and a call in a function's text may mean any overload.
    let varies = volatility != Volatility::Immutable && !matches!(name, "length" | "generate_series");
    let own = match name {
        "pg_advisory_lock"
        | "pg_advisory_lock_shared"
        | "pg_try_advisory_lock"
        | "pg_try_advisory_lock_shared" => Effects::SESSION_LOCK,
        _ if name.contains("_advisory_xact_lock") && name.starts_with("pg_") => Effects::TRANSACTION_LOCK,
        "pg_advisory_unlock" | "pg_advisory_unlock_shared" | "pg_advisory_unlock_all" => Effects::FREES,
        "nextval" | "setval" => Effects::USES_SEQUENCES | Effects::WRITES,
        "currval" | "lastval" => Effects::READS_SEQUENCES,
        "setseed" => Effects::SEEDS,
        "pg_notify" => Effects::NOTIFIES | Effects::WRITES,
        "current_setting" => Effects::READS_SETTING,
        "pg_backup_start" | "pg_start_backup" | "pg_replication_origin_session_setup" => {
            Effects::PROCESS_MEMORY | Effects::WRITES
        }
        // A temporary slot lasts as long as the process.
        _ if name.ends_with("al_replication_slot") => Effects::PROCESS_MEMORY | Effects::WRITES,
        "ts_stat" | "ts_rewrite" if volatility == Volatility::Volatile => Effects::DYNAMIC,
        _ if name.contains("_to_xml") => Effects::DYNAMIC,
        "lo_get" | "lo_open" | "lo_close" | "lo_lseek" | "lo_lseek64" | "lo_tell" | "lo_tell64" => {
            Effects::NONE
        }
        "lowrite" | "txid_current" | "pg_current_xact_id" | "pg_logical_emit_message" => Effects::WRITES,
        _ => Effects::WRITES.when(name.starts_with("lo_")),
    };
    own | Effects::VARIES.when(varies)
}

/// The setting that an extension's function changes for the session.
pub(super) fn setting_changed_by(path: &str, name: &str) -> Option<&'static str> {
    (library(path) == "pg_trgm" && name == "set_limit").then_some("pg_trgm.similarity_threshold")
}

pub(super) fn extension(path: &str, name: &str, volatility: Volatility) -> Effects {
    let library = library(path);
    let is_among = |list: &str| list.split(' ').any(|known| known == library);
    let kept = Effects::UNREADABLE | Effects::PROCESS_MEMORY;
    match (library, name) {
        ("dblink", "dblink_connect" | "dblink_connect_u") => kept | Effects::CONNECTS,
        ("dblink", "dblink_disconnect") => kept | Effects::DISCONNECTS,
        _ if is_among(STATEFUL) || library.ends_with("_fdw") => kept,
        ("isn", "isn_weak") => Effects::PROCESS_MEMORY,
        ("tablefunc", _) | ("pgxml", "xpath_table") => Effects::DYNAMIC,
        ("tcn", _) => Effects::NOTIFIES | Effects::WRITES,
        ("autoinc", _) => Effects::USES_SEQUENCES | Effects::WRITES,
        _ => Effects::UNREADABLE.when(volatility == Volatility::Volatile && !is_among(HARMLESS)),
    }
}

/// `postgis` from `$libdir/postgis-3`.
fn library(path: &str) -> &str {
    let file = path.rsplit('/').next().unwrap_or(path);
    file.split(['-', '.']).next().unwrap_or(file)
}
