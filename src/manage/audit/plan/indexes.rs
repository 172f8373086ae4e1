//! Keeps count of the indexes that the plan builds, so that each is built once.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Change, text};
use crate::manage::audit::finding::{Finding, Kind, Severity};
use crate::manage::audit::inventory::Inventory;
use crate::manage::audit::snapshot::{Column, ForeignKey, Index, Relation};
use crate::manage::audit::step::{Phase, Step, code, literal};
use crate::protocol::model::catalog::Oid;

/// Primary keys that refer to primary keys are followed this far.
const MAX_DEPTH: usize = 8;

/// What becomes of an index.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scoping<'a> {
    Unneeded,
    Concurrent,
    /// PostgreSQL cannot build its successor while writes go on.
    UnderLock,
    /// A failed build left it invalid.
    Drop,
    /// This foreign key of that table needs it as it is.
    Referenced(&'a str, &'a str),
    GroupsAView,
    /// Its access method takes only one column.
    SingleColumn,
}

/// Where the scoped form of a unique index comes from.
pub(super) enum Successor {
    /// It is built under this name, which is not quoted.
    Own(String),
    /// Another index is the same.
    Shared,
}

pub(super) struct Indexes<'a> {
    inventory: &'a Inventory<'a>,
    /// For an index, a foreign key that will go on using it, and that key's table.
    referenced: HashMap<Oid, (&'a str, &'a str)>,
    /// Relations and indexes, by schema and name.
    names: HashSet<(&'a str, String)>,
    /// The names of the unique indexes that are planned, by table and definition.
    planned: HashMap<(Oid, String), String>,
    /// The tables that get a whole index which leads with the tenant column.
    led: HashSet<Oid>,
}

impl<'a> Indexes<'a> {
    pub(super) fn new<'k>(
        inventory: &'a Inventory<'a>,
        replaced: impl Iterator<Item = &'k ForeignKey>,
    ) -> Self {
        let replaced: HashSet<Oid> = replaced.map(|key| key.oid).collect();
        let (mut referenced, mut names) = (HashMap::new(), HashSet::new());
        for table in &inventory.snapshot.relations {
            let kept = table.foreign_keys.iter().filter(|key| !replaced.contains(&key.oid));
            referenced.extend(kept.map(|key| (key.index, (&*key.name, &*table.name))));
            let own = table.indexes.iter().map(|it| &it.bare_name).chain([&table.bare_name]);
            names.extend(own.map(|name| (&*table.schema, name.clone())));
        }
        Self { inventory, referenced, names, planned: HashMap::new(), led: HashSet::new() }
    }

    pub(super) fn scoping(&self, table: &Relation, column: &Column, index: &Index) -> Scoping<'a> {
        let method = text::after_table(&index.definition);
        let is_scoped = index.columns.contains(&column.name);
        // Where a tenant has one row, a key such as the subdomain is there to tell tenants apart.
        if !index.unique || index.ignored || index.inherited || is_scoped || table.is_keyed_by(column) {
            return Scoping::Unneeded;
        }
        match self.referenced.get(&index.oid) {
            _ if index.primary && self.is_surrogate(table, &index.columns, 0) => Scoping::Unneeded,
            _ if !index.valid && index.constraint.is_none() => Scoping::Drop,
            Some((key, table)) => Scoping::Referenced(key, table),
            None if index.groups_a_view => Scoping::GroupsAView,
            None if method.starts_with("USING hash") || method.starts_with("USING spgist") => {
                Scoping::SingleColumn
            }
            None if index.exclusion || index.deferrable || index.primary && table.is_partitioned => {
                Scoping::UnderLock
            }
            None => Scoping::Concurrent,
        }
    }

    /// Whether a primary key's values are made up by a program and mean nothing, or only refer to such keys.
    fn is_surrogate(&self, table: &Relation, key: &[String], depth: usize) -> bool {
        let is_made_up =
            |it: &Column| it.is_generated || it.bare_name == "id" || key.len() == 1 && it.type_name == "uuid";
        let parent = |name: &String| {
            table.foreign_keys.iter().find_map(|foreign| {
                let (_, to) = foreign.pairs.iter().find(|(from, _)| from == name)?;
                let target = self.inventory.relation(foreign.target)?;
                let is_shared = self.inventory.tenant_column(target).is_none();
                let is_primary = target.primary_column().is_some_and(|it| it.name == *to);
                let to = std::slice::from_ref(to);
                (is_shared || is_primary && depth < MAX_DEPTH && self.is_surrogate(target, to, depth + 1))
                    .then_some(is_shared)
            })
        };
        let are_shared = || key.iter().map(parent).collect::<Option<Vec<bool>>>();
        key.iter().filter_map(|name| table.column(name)).any(is_made_up)
            || are_shared().is_some_and(|it| it.contains(&false))
    }

    /// Plans the unique index that `key` needs once it has the tenant column.
    pub(super) fn for_foreign_key(
        &mut self,
        change: &mut Change,
        (table, column): (&Relation, &Column),
        key: &ForeignKey,
    ) {
        let columns: Vec<&str> =
            [&column.name].into_iter().chain(key.pairs.iter().map(|it| &it.1)).map(|it| &**it).collect();
        let old = table.indexes.iter().find(|it| it.oid == key.index);
        if let Some(old) = old.filter(|old| self.scoping(table, column, old) == Scoping::Concurrent) {
            self.successor(change, table, column, old);
            return;
        }
        let wanted: BTreeSet<&str> = columns.iter().copied().collect();
        let serves = |it: &Index| {
            it.unique
                && it.whole
                && !it.deferrable
                && !it.exclusion
                && wanted == it.columns.iter().map(|it| &**it).collect()
        };
        let definition = format!("USING btree ({})", columns.join(", "));
        if table.indexes.iter().any(serves) || self.planned.contains_key(&(table.oid, definition.clone())) {
            return;
        }
        let start = format!("{}_{}", table.bare_name, columns.join("_").replace('"', ""));
        let name = self.free_name(table, &start, "_key", &definition);
        let sql = format!(
            "{}CREATE UNIQUE INDEX {} ON {} {definition};",
            drop_invalid(table, &name),
            text::quoted(&name),
            table.name
        );
        change.push(sql, build(table, &name, "UNIQUE INDEX", &definition, &[]));
        self.planned.insert((table.oid, definition), name);
        self.led.insert(table.oid);
    }

    /// Plans `old` with the tenant column in front, unless that is planned or there already.
    pub(super) fn successor(
        &mut self,
        change: &mut Change,
        table: &Relation,
        column: &Column,
        old: &Index,
    ) -> Successor {
        let definition = text::led_by(&column.name, text::after_table(&old.definition));
        let name = text::name(&old.bare_name, "_by_tenant");
        let is_same = |it: &&Index| {
            it.unique && it.valid && !it.deferrable && text::after_table(&it.definition) == definition
        };
        let planned = self.planned.get(&(table.oid, definition.clone()));
        let is_built = table.indexes.iter().any(|it| it.valid && it.bare_name == name);
        if is_built || planned == Some(&name) {
            return Successor::Own(name);
        }
        if (planned.is_some() || table.indexes.iter().any(|it| is_same(&it)))
            && !old.primary
            && !old.replica_identity
        {
            return Successor::Shared;
        }
        let mut options = vec![
            format!("replaces => {}", literal(&old.name)),
            format!("col => {}", literal(&column.bare_name)),
        ];
        let (quoted, on) = (text::quoted(&name), &table.name);
        let sql = match old.constraint.as_ref().filter(|_| table.is_partitioned) {
            // PostgreSQL cannot make a constraint of a partitioned index afterwards.
            Some(constraint) => {
                let constraint = text::led_by(&column.name, &constraint.definition);
                options.push(format!("as_constraint => {}", literal(&constraint)));
                format!("ALTER TABLE {on} ADD CONSTRAINT {quoted} {constraint};")
            }
            None => {
                format!("{}CREATE UNIQUE INDEX {quoted} ON {on} {definition};", drop_invalid(table, &name))
            }
        };
        change.push(sql, build(table, &name, "UNIQUE INDEX", &definition, &options));
        self.planned.insert((table.oid, definition), name.clone());
        self.led.extend(old.whole.then_some(table.oid));
        Successor::Own(name)
    }

    pub(super) fn leading(&mut self, table: &Relation, column: &Column) -> Option<Finding> {
        let leads = |index: &Index| index.whole && index.columns.first() == Some(&column.name);
        // A partition gets its indexes from its parent, where the finding belongs.
        if table.parent.is_some() || self.led.contains(&table.oid) || table.indexes.iter().any(leads) {
            return None;
        }
        let definition = format!("USING btree ({})", column.name);
        let name =
            self.free_name(table, &format!("{}_{}", table.bare_name, column.bare_name), "_idx", &definition);
        let drop = drop_invalid(table, &name);
        let concurrently = if table.is_partitioned || !drop.is_empty() { "" } else { " CONCURRENTLY" };
        let fix = format!(
            "{drop}CREATE INDEX{concurrently} {} ON {} ({});",
            text::quoted(&name),
            table.name,
            column.name
        );
        let problem = format!(
            "no index leads with {}, so a tenant's queries may scan every tenant's rows",
            column.name
        );
        let finding = Kind::NoTenantIndex.found(Severity::Warning, &table.name, problem, fix);
        Some(finding.by([build(table, &name, "INDEX", &definition, &[])]))
    }

    /// A name that nothing has, or only a failed build of the same index.
    fn free_name(&mut self, table: &Relation, start: &str, suffix: &str, definition: &str) -> String {
        let schema = self.inventory.relation(table.oid).map_or("", |it| &*it.schema);
        let mut name = text::name(start, suffix);
        for number in 1.. {
            let has_failed = |it: &Index| {
                it.bare_name == name && !it.valid && text::after_table(&it.definition) == definition
            };
            if table.indexes.iter().any(has_failed) || self.names.insert((schema, name.clone())) {
                break;
            }
            name = text::name(start, &format!("{suffix}{number}"));
        }
        name
    }
}

fn drop_invalid(table: &Relation, name: &str) -> String {
    let invalid = table.indexes.iter().find(|it| !it.valid && it.bare_name == name);
    invalid.map_or(String::new(), |it| format!("DROP INDEX {};\n", it.name))
}

fn build(table: &Relation, name: &str, kind: &str, definition: &str, options: &[String]) -> Step {
    let [table, name, kind] = [&table.name, name, kind].map(literal);
    let options: String = options.iter().map(|option| format!(", {option}")).collect();
    Phase::Indexes.step(format!(
        "SELECT pg_temp.build_index({table}, {name}, {kind},{}{options}) \\gexec",
        code(definition)
    ))
}
