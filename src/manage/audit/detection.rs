//! Guesses the tenant column of a database in which the configured one marks no table.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::finding::{Finding, Kind, Severity};
use super::inventory::Inventory;
use super::ownership::stem;
use super::snapshot::{Relation, RelationKind, Snapshot};
use super::target::{AuditLogin, Sharing};
use crate::protocol::model::{Evidence, Model};

/// What applications call a tenant, and what they call something that is only sometimes one.
const USUAL: [&str; 8] =
    ["tenant", "account", "organization", "organisation", "org", "company", "workspace", "team"];
const OCCASIONAL: [&str; 6] = ["customer", "client", "shop", "store", "site", "project"];
const PEOPLE: [&str; 5] = ["user", "author", "creator", "created_by", "updated_by"];

/// A likely tenant column, and the number of tables that have it.
pub(crate) struct Suggestion {
    /// Not quoted.
    pub column: String,
    pub tables: usize,
}

/// Whether it is where a framework records its migrations.
pub(super) fn is_version_table(table: &Relation) -> bool {
    let name = table.bare_name.to_lowercase();
    let others = ["ar_internal_metadata", "alembic_version", "flyway_schema_history", "goose_db_version"];
    name.contains("migrations") || name.starts_with("databasechangelog") || others.contains(&&*name)
}

/// The column that most of the model's tenant tables have or, if there is none, the best guess.
pub(super) fn tenant_column(snapshot: &Snapshot, model: &Model) -> Option<Suggestion> {
    let known = model.tenant_tables().filter(|it| it.evidence == Evidence::Owner && it.column != "id");
    best(known.map(|table| table.column), |_, tables| tables).or_else(|| guess(snapshot))
}

fn guess(snapshot: &Snapshot) -> Option<Suggestion> {
    let tables = snapshot.relations.iter().filter(|it| it.kind == RelationKind::Table && it.parent.is_none());
    let names = tables.flat_map(|table| {
        let referring: BTreeSet<_> =
            table.foreign_keys.iter().flat_map(|key| &key.pairs).map(|it| &it.0).collect();
        let columns = table.columns.iter().filter(move |column| {
            referring.contains(&column.name)
                || stem(&column.bare_name).is_some()
                || USUAL.contains(&&*column.bare_name)
        });
        columns.map(|column| &*column.bare_name).filter(|name| *name != "id")
    });
    best(names, |name, tables| match &*stem(name).unwrap_or_else(|| name.to_owned()) {
        word if USUAL.contains(&word) => 8 * tables,
        word if OCCASIONAL.contains(&word) => 3 * tables,
        _ if tables < 2 => 0,
        word if PEOPLE.contains(&word) => tables,
        _ => 2 * tables,
    })
}

/// The name with the highest score, which is worked out from the number of times that it occurs.
fn best<'a>(
    names: impl Iterator<Item = &'a str>,
    score: impl Fn(&str, usize) -> usize,
) -> Option<Suggestion> {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    let scored = counts.into_iter().map(|(name, tables)| (score(name, tables), Reverse(name), tables));
    let (_, Reverse(name), tables) = scored.filter(|(score, ..)| *score > 0).max()?;
    Some(Suggestion { column: name.to_owned(), tables })
}

/// An audit that found nothing to audit must not pass for a clean one.
pub(super) fn no_tenant_table(inventory: &Inventory<'_>, target: &AuditLogin) -> Option<Finding> {
    let Inventory { snapshot, model, .. } = inventory;
    let tables =
        || snapshot.relations.iter().filter(|it| !it.is_view() && !it.in_extension && !is_version_table(it));
    let is_declared = |table: &Relation| inventory.is_ignored(table) || model.is_common(table.oid);
    if model.tenant_tables().any(|it| !it.is_private)
        || tables().next().is_some() && tables().all(is_declared)
    {
        return None;
    }
    let suggestion = guess(snapshot).filter(|it| it.column != target.tenant_column);
    let fix = match (target.sharing, suggestion) {
        (Sharing::None, _) | (Sharing::NoTenantYet, None) => return None,
        (_, Some(Suggestion { column, tables })) => format!(
            "-- The likely column, in {tables} of the tables: set tenant_column = {} in [databases.{}].",
            toml::Value::from(column.replace(char::is_control, " ")),
            target.database
        ),
        (Sharing::Tables, None) => format!(
            "-- Set tenant_column in [databases.{}], or add that column to the tables: see docs/adopting.md.\n\
             -- If tenants are meant to share every table, put landlord:common in the comment of the schema.",
            target.database
        ),
    };
    let problem = format!(
        "tenants share this database, but no table has the column {} or a policy on the tenant, so nothing is isolated",
        target.tenant_column
    );
    Some(Kind::NoTenantTable.found(Severity::Grave, &target.url.database, problem, fix))
}
