//! The views that SHOW offers. One line defines a column: its name, its type and its value.

mod connections;
mod exposures;
mod pgbouncer_keys;
mod pools;
mod process;
mod statements;
mod stats;
mod tenants;

use std::collections::HashMap;
use std::hash::Hash;

use super::table::{Field, Rows, SqlType, Value};
use crate::config::suggest;
use crate::protocol::wire::{PgError, SqlState};
use crate::proxy::state::State;

/// Each view's name and what it shows.
const VIEWS: &[(&str, &str, &dyn AnyView)] = &[
    ("TENANTS", "Each tenant's limits, clients, servers and queue", &tenants::TENANTS),
    ("TIERS", "Each tier's limits and load", &tenants::TIERS),
    ("TOP", "Who used the most server time in the last minute", &tenants::TOP),
    ("USAGE", "What each tenant has used since the start", &tenants::USAGE),
    ("STATEMENTS", "Each tenant's heaviest statements, by server time", &statements::STATEMENTS),
    ("ACTIVITY", "Clients that hold a server or wait for one, and why", &connections::ACTIVITY),
    ("CLIENTS", "Client connections", &connections::CLIENTS),
    ("SERVERS", "Server connections", &connections::SERVERS),
    ("POOLS", "Clients and servers of each pool", &pools::POOLS),
    ("DATABASES", "Where each pool connects, and its limits", &pools::DATABASES),
    ("USERS", "Logins and their connections", &pools::USERS),
    ("EXPOSURES", "Tables and views that show other tenants' rows, or may", &exposures::EXPOSURES),
    ("STATS", "Totals and averages by database", &stats::STATS),
    ("STATS_TOTALS", "Totals by database", &stats::STATS_TOTALS),
    ("STATS_AVERAGES", "Averages over the last minute by database", &stats::STATS_AVERAGES),
    ("TOTALS", "Totals and averages of all databases together", &stats::TOTALS),
    ("LISTS", "How many there are of each thing", &process::LISTS),
    ("CONFIG", "The settings in force", &process::CONFIG),
    ("STATE", "Whether the pooler is paused or stopping, and its links", &process::STATE),
    ("VERSION", "Landlord's version", &process::VERSION),
    ("HELP", "This list", &process::HELP),
];

/// A column's name, its type, and how to read it from a row's source.
type Column<T> = (&'static str, SqlType, fn(&T) -> Value);

struct View<T: 'static> {
    collect_rows: fn(&State) -> Vec<T>,
    columns: &'static [Column<T>],
}

/// A [`View`] with its row type erased, so that all views fit in one list.
pub(super) trait AnyView: Sync {
    fn fields(&self) -> Vec<Field>;

    /// A snapshot of all rows, or of one tenant's.
    fn rows(&self, state: &State, tenant: Option<&str>) -> Rows;

    fn has_tenant(&self) -> bool {
        self.fields().iter().any(|field| field.name == "tenant")
    }
}

impl<T: Send> AnyView for View<T> {
    fn fields(&self) -> Vec<Field> {
        self.columns.iter().map(|&(name, kind, _)| Field { name, kind }).collect()
    }

    fn rows(&self, state: &State, tenant: Option<&str>) -> Rows {
        let (mut sources, columns) = ((self.collect_rows)(state), self.columns);
        if let Some((tenant, (.., read))) =
            tenant.map(Value::text).zip(columns.iter().find(|it| it.0 == "tenant"))
        {
            sources.retain(|source| read(source) == tenant);
        }
        Box::new(
            sources.into_iter().map(move |source| columns.iter().map(|(.., read)| read(&source)).collect()),
        )
    }
}

/// The view of this upper-case name, if it can be narrowed to `tenant`.
pub(super) fn find(name: &str, tenant: Option<&str>) -> Result<&'static dyn AnyView, PgError> {
    let Some(&(.., view)) = VIEWS.iter().find(|view| view.0 == name) else {
        let hint = suggest(name, VIEWS.iter().map(|view| view.0));
        let refusal = PgError::new(SqlState::UNDEFINED_OBJECT, format!("the console has no view {name:.64}"));
        return Err(refusal.with_hint(hint.unwrap_or_else(|| "SHOW HELP lists the views.".into())));
    };
    if tenant.is_some() && !view.has_tenant() {
        return Err(PgError::new(
            SqlState::SYNTAX_ERROR,
            format!("SHOW {name} cannot be narrowed to a tenant"),
        ));
    }
    Ok(view)
}

/// For a count that PgBouncer has and that is always zero here.
fn zero<T>(_: &T) -> Value {
    Value::Int(0)
}

/// For something that PgBouncer reports and Landlord does not track.
fn null<T>(_: &T) -> Value {
    Value::Null
}

/// A function that tells how often a key occurs among `keys`.
fn count_by<K: Eq + Hash>(keys: impl Iterator<Item = K>) -> impl Fn(&K) -> usize {
    let mut counts = HashMap::new();
    keys.for_each(|key| *counts.entry(key).or_insert(0) += 1);
    move |key| counts.get(key).copied().unwrap_or(0)
}
