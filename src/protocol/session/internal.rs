//! The pooler's own statements. Every name in them is qualified, so no `search_path` reaches them, and every
//! value is a parameter, so none shows in `pg_stat_activity`.

use crate::protocol::sender;

/// Every statement and portal that the pooler names starts with this.
pub(super) const PREFIX: &[u8] = b"landlord_";

/// An unknown setting, which a check of the tenant tries to use so as to fail.
pub(super) const TENANT_CHANGED: &str = "tenant_changed_unseen";

/// A statement that is prepared once on each server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum InternalStatement {
    Begin,
    /// For a block that may follow a Parse, whose snapshot forbids choosing an isolation level.
    BareBegin,
    Commit,
    ResetAll,
    ResetRole,
    CloseAll,
    Unlisten,
    DiscardTemp,
    DiscardSequences,
    DiscardPlans,
    /// [`clear_text`] with no, one and two more settings.
    Clear,
    ClearAnd1,
    ClearAnd2,
    /// Setting and expected id. Fails with [`TENANT_CHANGED`] if it has another.
    CheckTenant,
    /// The same, but only if the transaction has written.
    CheckWriter,
    /// A name.
    Reset,
    /// Setting, id, and whether for the transaction only.
    Context,
    /// The same, and the seal.
    SealedContext,
    /// Name, value, and whether for the transaction only. Text travels as UTF-8 in `bytea`, whatever the
    /// client's encoding.
    Set,
    Show,
    /// The settings that the session has set, and with NULL those of modules that it has not. The
    /// third column tells which take a privilege to set.
    ShowChanged,
    ShowPins,
    ShowChannels,
    /// The tenant's id in hex, and its seal.
    MarkSender,
    /// How many transactions the backend has begun.
    ShowTransactionNumber,
}

fn name(number: u8) -> [u8; 10] {
    let mut name = *b"landlord_a";
    name[9] += number;
    name
}

impl InternalStatement {
    pub(super) fn name(self) -> [u8; 10] {
        name(self as u8)
    }

    pub(super) fn text(self, source: StatementListSource) -> String {
        source.fill(match self {
            // A default of SERIALIZABLE DEFERRABLE that someone left could make a bare BEGIN wait.
            Self::Begin => "BEGIN ISOLATION LEVEL READ COMMITTED",
            Self::BareBegin => "BEGIN",
            Self::Commit => "COMMIT",
            Self::ResetAll => "RESET ALL",
            Self::ResetRole => "RESET ROLE",
            Self::CloseAll => "CLOSE ALL",
            Self::Unlisten => "UNLISTEN *",
            Self::DiscardTemp => "DISCARD TEMP",
            Self::DiscardSequences => "DISCARD SEQUENCES",
            Self::DiscardPlans => "DISCARD PLANS",
Self::Clear | Self::ClearAnd1 | Self::ClearAnd2 => return clear_text(self as usize - Self::Clear as usize, None),
            Self::CheckTenant => {
                "SELECT WHERE CASE WHEN COALESCE(pg_catalog.current_setting($1, true), '') OPERATOR(pg_catalog.=) $2 \
                 THEN false ELSE pg_catalog.set_config('tenant_changed_unseen', '', true) IS NULL END"
            }
            Self::CheckWriter => {
                "SELECT WHERE CASE WHEN COALESCE(pg_catalog.current_setting($1, true), '') OPERATOR(pg_catalog.=) $2 \
                 OR pg_catalog.pg_current_xact_id_if_assigned() IS NULL \
                 THEN false ELSE pg_catalog.set_config('tenant_changed_unseen', '', true) IS NULL END"
            }
            Self::Reset => "SELECT WHERE pg_catalog.set_config(pg_catalog.convert_from($1, 'UTF8'), NULL, false) IS NULL",
            Self::Context => "SELECT WHERE pg_catalog.set_config($1, $2, $3) IS NULL",
            Self::SealedContext => {
                "SELECT WHERE pg_catalog.set_config($1, $2, $3) IS NULL \
                 OR pg_catalog.set_config('landlord.seal', $4, $3) IS NULL"
            }
            Self::Set => {
                "SELECT WHERE pg_catalog.set_config(\
                 pg_catalog.convert_from($1, 'UTF8'), pg_catalog.convert_from($2, 'UTF8'), $3) IS NULL"
            }
            Self::Show => {
                "SELECT $1::pg_catalog.bytea, pg_catalog.convert_to(\
                 pg_catalog.current_setting(pg_catalog.convert_from($1, 'UTF8'), true), 'UTF8')"
            }
            Self::ShowChanged => {
                "SELECT pg_catalog.convert_to(name, 'UTF8'), \
                 CASE WHEN source OPERATOR(pg_catalog.=) 'session' \
                   THEN pg_catalog.convert_to(pg_catalog.current_setting(name), 'UTF8') END, \
                 context OPERATOR(pg_catalog.<>) 'user' \
                 FROM pg_catalog.pg_show_all_settings() \
                 WHERE source OPERATOR(pg_catalog.=) 'session' OR name OPERATOR(pg_catalog.~~) '%.%'"
            }
            Self::ShowPins => {
                "SELECT EXISTS (SELECT FROM pg_catalog.pg_depend \
                   WHERE refclassid OPERATOR(pg_catalog.=) 'pg_catalog.pg_namespace'::pg_catalog.regclass \
                   AND refobjid OPERATOR(pg_catalog.=) pg_catalog.pg_my_temp_schema()), \
                 EXISTS (SELECT FROM pg_catalog.pg_cursor() WHERE is_holdable), \
                 EXISTS (SELECT FROM pg_catalog.pg_lock_status() WHERE locktype OPERATOR(pg_catalog.=) 'advisory' \
                   AND pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid()), \
                 EXISTS (SELECT FROM {statements} WHERE from_sql)"
            }
            Self::ShowChannels => "SELECT pg_catalog.convert_to(pg_catalog.pg_listening_channels(), pg_catalog.getdatabaseencoding())",
            Self::MarkSender => {
                return format!("SELECT WHERE {} IS NULL", sender::call("$1::pg_catalog.text", "$2::pg_catalog.text"));
            }
            Self::ShowTransactionNumber => {
                "SELECT pg_catalog.split_part(virtualtransaction, '/', 2) FROM pg_catalog.pg_lock_status() \
                 WHERE pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid() LIMIT 1"
            }
        })
    }
}

/// Frees advisory locks, resets the role and the seed, and sets the next context. Its parameters are a seed, the
/// tenant setting, the id, and `extras` more pairs of name and value.
///
/// With a `source` it is *the guard*, which also vouches for the named statements, and takes their number as a last
/// parameter. SQL can replace any named statement, ours included, but not the unnamed one, which is where the guard
/// is kept. If SQL has prepared any, or their number is wrong, it fails, and the client's statement, which follows
/// without a Sync, is skipped. The subquery gives one false row only if all is well: none for too few statements,
/// and a true one or several otherwise. An aggregate would read better, and costs PostgreSQL more.
pub(super) fn clear_text(extras: usize, source: Option<StatementListSource>) -> String {
    let setting = source.map_or("$2".to_owned(), |source| {
        let list = source.fill("{statements}");
        format!(
            "CASE WHEN (SELECT from_sql FROM {list} WITH ORDINALITY \
               WHERE from_sql OR ordinality OPERATOR(pg_catalog.>=) ${}) IS FALSE THEN $2 \
             ELSE 'the prepared statements of the pooler were changed' END",
            4 + 2 * extras
        )
    });
    let mut text = format!(
        "SELECT WHERE pg_catalog.pg_advisory_unlock_all() IS NULL OR pg_catalog.setseed($1) IS NULL \
         OR pg_catalog.set_config('role', NULL, false) IS NULL OR pg_catalog.set_config({setting}, $3, false) IS NULL"
    );
    for name in (4..).step_by(2).take(extras) {
        text += &format!(" OR pg_catalog.set_config(${name}, ${}, false) IS NULL", name + 1);
    }
    text
}

/// Where the server's role can list its prepared statements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StatementListSource {
    #[default]
    Catalog,
    /// The hardening script has hidden their texts, and left this in its place.
    Hardened,
}

impl StatementListSource {
    fn fill(self, text: &str) -> String {
        let function = match self {
            Self::Catalog => "pg_catalog.pg_prepared_statement()",
            Self::Hardened => "landlord.prepared_statements()",
        };
        text.replace("{statements}", function)
    }
}

/// Which of the statements a server has.
#[derive(Clone, Copy, Default)]
pub(super) struct InternalSet(u32);

impl InternalSet {
    /// Returns whether it was missing.
    pub(super) fn insert(&mut self, statement: InternalStatement) -> bool {
        let missing = self.0 & 1 << statement as u8 == 0;
        self.0 |= 1 << statement as u8;
        missing
    }

    pub(super) fn remove(&mut self, statement: InternalStatement) {
        self.0 &= !(1 << statement as u8);
    }

    pub(super) fn names(self) -> impl Iterator<Item = [u8; 10]> {
        (0..u32::BITS as u8).filter(move |number| self.0 & 1 << number != 0).map(name)
    }

    pub(super) fn len(self) -> usize {
        self.0.count_ones() as usize
    }
}
