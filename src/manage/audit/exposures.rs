//! Makes sure that whatever the pooler would refuse is a grave finding.

use std::collections::HashSet;

use super::finding::{Finding, Kind, Severity};
use super::inventory::Inventory;
use crate::protocol::model::{Cause, Exposure};

/// Adds the exposures that no grave finding covers, as of a table that tenants reach only through a view.
pub(super) fn complete(inventory: &Inventory<'_>, findings: &mut Vec<Finding>) {
    let grave = || findings.iter().filter(|finding| finding.severity == Severity::Grave);
    let is_privileged = grave().any(|finding| finding.kind == Kind::PrivilegedRole);
    let covered: HashSet<&str> = grave().map(|finding| &*finding.object).collect();
    let exposures = inventory.snapshot.acting_roles().flat_map(|it| inventory.model.exposures(&it.bare_name));
    let exposures = exposures.filter(|it| !(is_privileged && it.cause == Cause::RoleBypasses));
    let mut missing: Vec<Finding> = exposures.map(|exposure| finding(inventory, exposure)).collect();
    missing.retain(|finding| !covered.contains(&*finding.object));
    for new in missing {
        match findings.iter_mut().find(|old| (old.kind, &old.object) == (new.kind, &new.object)) {
            Some(warning) => warning.severity = Severity::Grave,
            None => findings.push(new),
        }
    }
}

fn finding(inventory: &Inventory<'_>, exposure: Exposure) -> Finding {
    let kind = match exposure.cause {
        Cause::UnprotectedChild => Kind::UnprotectedPartition,
        Cause::NotForced => Kind::NotForced,
        Cause::RoleBypasses => Kind::PrivilegedRole,
        Cause::OpenPolicy => Kind::OpenPolicy,
        Cause::ViewOwnerBypasses => Kind::BypassingView,
        Cause::MaterializedView => Kind::MaterializedView,
        _ => Kind::NoRowSecurity,
    };
    let name = inventory.relation(exposure.oid).map_or(&exposure.relation, |relation| &relation.name);
    // A line break in a name would end the comment.
    let fix = format!("-- {}", exposure.fix.replace(['\n', '\r'], " "));
    kind.found(Severity::Grave, name, format!("it {}", exposure.problem), fix)
}
