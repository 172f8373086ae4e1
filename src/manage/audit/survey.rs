//! Works out from a snapshot which tables hold tenants' rows, and how far their policies confine a role.

use std::collections::{HashMap, HashSet};

use postgres_protocol::escape::escape_identifier;

use super::expression::{calls, has_from, is_subquery, mentions, operands, uncast, uses_column};
use super::snapshot::{Column, Command, Function, Policy, Relation, Role, Snapshot};

/// How well an expression keeps to the current tenant's rows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Confinement {
    Open,
    /// By a setting, which SQL can overwrite.
    Forgeable,
    /// By the seal, or by admitting no row.
    Firm,
}

/// The part of a policy that judges a row.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Clause {
    /// For rows that exist.
    Using,
    /// For rows that are written. A policy without it applies its USING.
    WithCheck,
}

/// Every way in which a row meets a policy.
const GATES: [(Command, Clause); 5] = [
    (Command::Select, Clause::Using),
    (Command::Insert, Clause::WithCheck),
    (Command::Update, Clause::Using),
    (Command::Update, Clause::WithCheck),
    (Command::Delete, Clause::Using),
];

pub(super) struct Survey<'a> {
    pub snapshot: &'a Snapshot,
    setting: String,
    /// The functions that tell the current tenant, by lower-case name, with how far they can be believed.
    helpers: HashMap<String, Confinement>,
    relations: HashMap<&'a str, &'a Relation>,
    tenant_columns: HashMap<&'a str, &'a Column>,
}

impl<'a> Survey<'a> {
    /// A relation holds tenants' rows if it has a column `column_name`, or a column that policies elsewhere
    /// show to be a tenant column.
    pub(super) fn new(snapshot: &'a Snapshot, tenant_setting: &str, column_name: &str) -> Self {
        let mut survey = Self {
            snapshot,
            setting: tenant_setting.to_lowercase(),
            helpers: HashMap::new(),
            relations: snapshot.relations.iter().map(|relation| (&*relation.name, relation)).collect(),
            tenant_columns: HashMap::new(),
        };
        survey.find_helpers();
        survey.find_tenant_columns(column_name);
        survey
    }

    fn find_helpers(&mut self) {
        loop {
            let before = self.helpers.clone();
            for function in &self.snapshot.functions {
                if let Some(trust) = self.tenant_source(&function.source) {
                    let known = self.helpers.entry(function.bare_name.to_lowercase()).or_insert(trust);
                    *known = trust.min(*known);
                }
            }
            if self.helpers == before {
                return;
            }
        }
    }

    fn find_tenant_columns(&mut self, column_name: &str) {
        let relations = &self.snapshot.relations;
        let compared = |table: &'a Relation| Some((&*table.name, self.compared_column(table)?));
        self.tenant_columns = relations.iter().filter_map(compared).collect();

        // The table of tenants itself is keyed by `id`, which says nothing about other columns of that name.
        let learned = self.tenant_columns.values().map(|column| &*column.name).filter(|name| *name != "id");
        let quoted = escape_identifier(column_name);
        let names: HashSet<&str> = learned.chain([column_name, &quoted]).collect();
        for relation in relations {
            let named = relation.columns.iter().find(|column| names.contains(&*column.name));
            if let Some(column) = named.or_else(|| self.inherited_column(relation)) {
                self.tenant_columns.entry(&relation.name).or_insert(column);
            }
        }
    }

    fn compared_column(&self, table: &'a Relation) -> Option<&'a Column> {
        let mut pending: Vec<&str> = table.policies.iter().flat_map(Policy::expressions).collect();
        while let Some(text) = pending.pop() {
            match [" OR ", " AND "].map(|operator| operands(text, operator)).into_iter().find(|o| o.len() > 1)
            {
                Some(parts) => pending.extend(parts),
                None => match self.comparison(text, table) {
                    Some((column, _)) if !has_from(text) => return Some(column),
                    _ => {}
                },
            }
        }
        None
    }

    /// The column that is, or refers to, the tenant column of another table.
    fn inherited_column(&self, table: &'a Relation) -> Option<&'a Column> {
        let from_parent = table.parent.as_deref().and_then(|parent| self.tenant_columns.get(parent));
        let by_reference = table.foreign_keys.iter().find_map(|key| {
            let target = self.tenant_columns.get(&*key.target)?;
            key.pairs.iter().find(|(_, there)| *there == target.name).map(|(here, _)| here)
        });
        table.column(from_parent.map(|column| &column.name).or(by_reference)?)
    }

    pub(super) fn relation(&self, name: &str) -> Option<&'a Relation> {
        self.relations.get(name).copied()
    }

    pub(super) fn tenant_column(&self, relation: &str) -> Option<&'a Column> {
        self.tenant_columns.get(relation).copied()
    }

    /// Tables and views with a tenant column, less those marked to be ignored.
    pub(super) fn tenant_relations(&self) -> impl Iterator<Item = (&'a Relation, &'a Column)> {
        let relations = self.snapshot.relations.iter().filter(|relation| !relation.ignored);
        relations.filter_map(|relation| Some((relation, self.tenant_column(&relation.name)?)))
    }

    pub(super) fn tenant_tables(&self) -> impl Iterator<Item = (&'a Relation, &'a Column)> {
        self.tenant_relations().filter(|(relation, _)| !relation.is_view())
    }

    pub(super) fn is_tenant_table(&self, relation: &Relation) -> bool {
        !relation.is_view() && !relation.ignored && self.tenant_columns.contains_key(&*relation.name)
    }

    pub(super) fn is_helper(&self, function: &Function) -> bool {
        self.tenant_source(&function.source).is_some()
    }

    /// Functions whose result the planner may keep in a plan, although it depends on the tenant.
    pub(super) fn immutable_helpers(&self) -> impl Iterator<Item = &'a Function> {
        let policies = self.snapshot.relations.iter().flat_map(|relation| &relation.policies);
        let in_policies: HashSet<&str> = policies.flat_map(Policy::expressions).flat_map(calls).collect();
        self.snapshot.functions.iter().filter(move |function| {
            let reads_settings = mentions(&function.source, "current_setting");
            function.immutable
                && (self.is_helper(function) || reads_settings && in_policies.contains(&*function.bare_name))
        })
    }

    /// Whether `text` reads the current tenant, and if so how far its weakest source can be believed.
    fn tenant_source(&self, text: &str) -> Option<Confinement> {
        let text = text.to_lowercase();
        let sealed = self.snapshot.landlord.as_ref().is_some_and(|installed| installed.sealed);
        let ours = if sealed { Confinement::Firm } else { Confinement::Forgeable };
        let rest = text.replace("landlord.tenant_id(", "(");
        let direct = [
            mentions(&text, "landlord.tenant_id").then_some(ours),
            mentions(&rest, &self.setting).then_some(Confinement::Forgeable),
        ];
        direct
            .into_iter()
            .flatten()
            .chain(calls(&rest).filter_map(|name| self.helpers.get(name).copied()))
            .min()
    }

    /// Reads `text` as `column = the tenant`, either way round.
    fn comparison(&self, text: &str, table: &'a Relation) -> Option<(&'a Column, Confinement)> {
        let [left, right] = operands(text, " = ")[..] else { return None };
        [(left, right), (right, left)].into_iter().find_map(|(column, value)| {
            let column = table.column(uncast(column)).filter(|column| !uses_column(value, &column.name))?;
            Some((column, self.tenant_source(value)?))
        })
    }

    fn judge(&self, text: &str, table: &'a Relation) -> Confinement {
        let judged = |operator| {
            let parts = operands(text, operator);
            (parts.len() > 1).then(|| parts.into_iter().map(|part| self.judge(part, table)))
        };
        // Whether a role is exempt is for `admissions` to say.
        if text == "false" || text.starts_with("landlord.is_exempt(") && operands(text, " ").len() == 1 {
            Confinement::Firm
        } else if is_subquery(text) {
            self.judge_lookup(text, table)
        } else if let Some(parts) = judged(" OR ") {
            parts.min().unwrap_or(Confinement::Open)
        } else if let Some(parts) = judged(" AND ") {
            parts.max().unwrap_or(Confinement::Open)
        } else if let Some((_, trust)) = self.comparison(text, table) {
            trust
        } else {
            self.judge_lookup(text, table)
        }
    }

    /// A test that hands the row to a query or a function is given the benefit of the doubt, if the tenant
    /// plays a part in it. The probe then tries it.
    fn judge_lookup(&self, text: &str, table: &'a Relation) -> Confinement {
        let is_call = operands(text, " ").len() == 1;
        let uses_row = table.columns.iter().any(|column| uses_column(text, &column.name));
        if !uses_row || !(is_call || has_from(text)) {
            return Confinement::Open;
        }
        let is_other_protected =
            |other: &Relation| other.row_security && other.name != table.name && mentions(text, &other.name);
        let through_table =
            self.snapshot.relations.iter().any(is_other_protected).then_some(Confinement::Firm);
        self.tenant_source(text).or(through_table).unwrap_or(Confinement::Open)
    }

    /// The permissive policies of `table` that let `role` through, each with its weakest confinement once
    /// the restrictive ones have had their say.
    pub(super) fn admissions(&self, table: &'a Relation, role: &Role) -> Vec<(&'a Policy, Confinement)> {
        let at_gate = |policy: &Policy, (command, clause): (Command, Clause)| {
            let text =
                policy.check.as_ref().filter(|_| clause == Clause::WithCheck).or(policy.using.as_ref());
            let covered = [Command::All, command].contains(&policy.command);
            text.filter(|_| covered).map(|text| self.judge(text, table))
        };
        let applying = || table.policies.iter().filter(|policy| policy.applies_to(role));
        let is_server =
            role.is_acting && self.snapshot.landlord.as_ref().is_some_and(|l| l.names_login == Some(true));
        let is_exempt = !is_server
            && applying()
                .any(|p| p.permissive && p.using.as_deref() == Some("true") && p.roles != ["PUBLIC"]);
        let is_lifted =
            |p: &Policy| is_exempt && p.expressions().any(|text| text.contains("landlord.is_exempt("));
        let floor = |gate| {
            applying().filter(|p| !p.permissive && !is_lifted(p)).filter_map(|p| at_gate(p, gate)).max()
        };
        let narrowed = |policy, gate| at_gate(policy, gate).and_then(|own| Some(own).max(floor(gate)));
        let weakest = |policy| GATES.into_iter().filter_map(|gate| narrowed(policy, gate)).min();
        applying()
            .filter(|policy| policy.permissive)
            .filter_map(|policy| Some((policy, weakest(policy)?)))
            .collect()
    }

    /// Whether `role` sees every row of a table that has row security.
    pub(super) fn bypasses(&self, role: &Role, table: &'a Relation) -> bool {
        let is_open = |(policy, confinement): &(&Policy, Confinement)| {
            !policy.ignored && *confinement == Confinement::Open
        };
        role.has("SUPERUSER")
            || role.has("BYPASSRLS")
            || !table.forced && role.inherits.contains(&table.owner)
            || self.admissions(table, role).iter().any(is_open)
    }
}
