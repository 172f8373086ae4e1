//! Plans the changes to columns, keys and indexes, once for both `check` and `adopt`.
//!
//! Each change is written twice: as plain SQL for the finding's fix, and as steps that hold no lock for long.
//! PostgreSQL checks constraints without row security, so a key that omits the tenant tells of other tenants' rows.

mod columns;
mod foreign_keys;
mod indexes;
mod review;
mod text;
mod unique_keys;

use std::collections::HashSet;

use self::indexes::Indexes;
use super::finding::{Finding, Severity};
use super::inventory::Inventory;
use super::snapshot::{Relation, RelationKind};
use super::step::Step;

/// The two forms of a change.
#[derive(Default)]
struct Change {
    sql: Vec<String>,
    steps: Vec<Step>,
}

impl Change {
    fn push(&mut self, sql: String, step: Step) {
        self.sql.push(sql);
        self.steps.push(step);
    }

    fn mends(self, finding: Finding) -> Finding {
        Finding { fix: self.sql.join("\n"), steps: Some(self.steps), ..finding }
    }
}

/// In an order in which the fixes can be applied. Each index is built by the first that needs it.
pub(super) fn findings(inventory: &Inventory<'_>) -> Vec<Finding> {
    let mut findings = columns::findings(inventory);
    let keys = foreign_keys::unscoped(inventory);
    let mut indexes = Indexes::new(inventory, keys.iter().filter(|it| it.is_replaced()).map(|it| it.key));
    findings.extend(keys.iter().map(|key| key.finding(inventory, &mut indexes)));
    for (table, column) in inventory.tenant_tables().filter(|(table, _)| table.kind == RelationKind::Table) {
        let unique =
            table.indexes.iter().filter_map(|it| unique_keys::finding(&mut indexes, table, column, it));
        let mut own: Vec<Finding> = unique.collect();
        own.extend(indexes.leading(table, column));
        if inventory.sure_column(table).is_none() {
            own.iter_mut().for_each(|finding| finding.steps = None);
        }
        findings.extend(own);
    }
    findings.iter_mut().enumerate().for_each(|(order, finding)| finding.order = order);
    findings
}

/// The script for a database with these findings.
pub(super) fn steps(inventory: &Inventory<'_>, mut findings: Vec<Finding>) -> Vec<Step> {
    findings.sort();
    findings.retain(|finding| finding.severity != Severity::Note || finding.steps.is_some());
    let steps_of = |finding: Finding| match finding.steps {
        Some(steps) => steps,
        None => vec![review::decision(&finding)],
    };
    let mut steps: Vec<Step> = findings.into_iter().flat_map(steps_of).collect();
    steps.extend(columns::resumed(inventory));
    steps.extend(review::items(inventory));
    steps.sort_by_key(|step| (step.phase, step.rank));
    let mut seen = HashSet::new();
    steps.retain(|step| seen.insert(step.clone()));
    steps
}

/// Makes `sql` see every row of `tables`. Forced row security hides them even from the validation of a foreign key.
fn with_all_rows(inventory: &Inventory<'_>, tables: &[&Relation], sql: String) -> String {
    let mut forced: Vec<_> = tables.iter().flat_map(|it| inventory.tree(it)).filter(|it| it.forced).collect();
    forced.sort_by_key(|table| table.oid);
    forced.dedup_by_key(|table| table.oid);
    let each = |action: &str| {
        let lines = forced.iter().map(|it| format!("ALTER TABLE {} {action} ROW LEVEL SECURITY;\n", it.name));
        lines.collect::<String>()
    };
    match forced.is_empty() {
        true => sql,
        false => format!(
            "BEGIN; SET LOCAL landlord.past_guard = on;\n{}{sql}\n{}COMMIT;",
            each("NO FORCE"),
            each("FORCE")
        ),
    }
}
