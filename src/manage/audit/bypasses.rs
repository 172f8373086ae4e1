//! Findings about views and functions that get round sound policies.

use std::collections::BTreeMap;

use super::finding::{Finding, Kind, Severity};
use super::inventory::Inventory;
use super::roles::revoke;
use super::snapshot::{Function, Relation, RelationKind, Role};
use super::step::{Phase, Topic};
use crate::protocol::model::Dependency;
use crate::protocol::model::catalog::{Object, Oid};

const MENDED: &str = "-- Forced row security on that table mends this too.";

fn is_ignored(inventory: &Inventory<'_>, function: &Function) -> bool {
    inventory.model.is_ignored(Object::Function(function.oid))
}

pub(super) fn immutable_helpers(inventory: &Inventory<'_>) -> Vec<Finding> {
    let finding = |function: &Function| {
        let (severity, problem) = match inventory.model.hidden_dependency(function.oid)? {
            Dependency::Tenant => (
                Severity::Grave,
                "it depends on the tenant but is IMMUTABLE, so a cached plan keeps the first tenant's value",
            ),
            _ if function.in_extension || is_ignored(inventory, function) => return None,
            Dependency::Session => (
                Severity::Warning,
                "it is IMMUTABLE but reads a setting or runs unknown code, so a cached plan keeps its first value",
            ),
            Dependency::Database => (
                Severity::Note,
                "it is IMMUTABLE but reads a table or calls a function that is not, so its plans are not shared",
            ),
        };
        let name = &function.name;
        Some(Kind::ImmutableHelper.found(severity, name, problem, format!("ALTER FUNCTION {name} STABLE;")))
    };
    inventory.snapshot.functions.iter().filter_map(finding).collect()
}

/// Whoever can redefine a view or function runs code in the transactions of every tenant that uses it.
pub(super) fn replaceable(inventory: &Inventory<'_>, login: &Role) -> Vec<Finding> {
    let snapshot = inventory.snapshot;
    let finding = |keyword: &str, name: &str, owner: &str, severity| {
        let owner = snapshot.role(owner).filter(|owner| owner.is_acting)?;
        let problem =
            format!("the server role has the rights of its owner {}, who can redefine it", owner.name);
        let fix = if owner.is_login {
            format!("ALTER {keyword} {name} OWNER TO CURRENT_USER;")
        } else {
            revoke(owner, login)
        };
        Some(Kind::OwningRole.found(severity, name, problem, fix))
    };
    let views = inventory.relations().filter(|view| view.kind == RelationKind::View);
    let views = views.filter_map(|view| finding("VIEW", &view.name, &view.owner, Severity::Warning));
    let functions = snapshot.functions.iter().filter(|function| !is_ignored(inventory, function));
    let functions = functions.filter_map(|function| {
        let severity = Severity::grave_if(inventory.model.reads_tenant(function.oid));
        finding("ROUTINE", &function.name, &function.owner, severity)
    });
    views.chain(functions).collect()
}

pub(super) fn views(inventory: &Inventory<'_>, login: &Role) -> Vec<Finding> {
    let relations = &inventory.snapshot.relations;
    // A view reads with its owner's rights, so it carries a tenant to views that the tenant cannot name.
    let granted = relations.iter().filter(|relation| relation.reachable && relation.is_view());
    let reached = follow(inventory, granted, |view| {
        view.kind == RelationKind::View && !view.security_invoker && !inventory.is_ignored(view)
    });
    let finding = |view: &Relation| match view.kind {
        RelationKind::View => plain_view(inventory, view, reached.contains_key(&view.oid)),
        RelationKind::MaterializedView if reached.contains_key(&view.oid) => {
            materialized_view(inventory, view, login)
        }
        _ => None,
    };
    inventory.relations().filter_map(finding).collect()
}

fn plain_view(inventory: &Inventory<'_>, view: &Relation, reached: bool) -> Option<Finding> {
    let Relation { name, owner, .. } = view;
    let role = inventory.snapshot.role(owner).filter(|_| reached && !view.security_invoker)?;
    let reads = || view.reads.iter().filter_map(|oid| inventory.relation(*oid));
    // An exemption is for the current user, and so does nothing for the owner of a view.
    let is_open = |table: &Relation| inventory.model.is_open_to(table.oid, role.oid, false);
    let open = reads().filter(|table| inventory.tenant_column(table).is_some() && is_open(table));
    let table = open.min_by_key(|table| is_mended_by_protecting(table, role))?;
    let problem = format!("it reads {} as its owner {owner}, whom no policy confines", table.name);
    let found = |fix: &str| Kind::BypassingView.found(Severity::Grave, name, &problem, fix);
    let invoker = format!("ALTER VIEW {name} SET (security_invoker = true);");
    Some(match inventory.snapshot.catalog.major_version {
        _ if is_mended_by_protecting(table, role) => found(MENDED).by([]),
        ..15 => found(&format!(
            "-- With row security forced on the table:\nALTER VIEW {name} OWNER TO {};",
            table.owner
        )),
        // Its readers would lose it, if they may not read what it reads.
        _ if reads().any(|it| !it.readable) => found(&invoker),
        _ => found(&invoker).by([Phase::Privileges.if_owner(name, &invoker)]),
    })
}

/// Whether forced row security, which the table is yet to get, will confine the owner of a view or function.
fn is_mended_by_protecting(table: &Relation, owner: &Role) -> bool {
    !(owner.bypasses_policies() || table.row_security && table.forced)
}

fn materialized_view(inventory: &Inventory<'_>, view: &Relation, login: &Role) -> Option<Finding> {
    let table = follow(inventory, [view], |_| true)
        .into_values()
        .find(|table| inventory.tenant_column(table).is_some())?;
    let problem = format!("it holds a copy of rows from {}, and cannot have row security", table.name);
    let mut roles: Vec<&str> = view.grants.iter().map(|grant| &*grant.role).chain([&*login.name]).collect();
    roles.sort_unstable();
    roles.dedup();
    let fix = if view.reachable {
        format!("REVOKE ALL ON {} FROM {};", view.name, roles.join(", "))
    } else {
        format!(
            "-- Views expose it. Mark each that filters by tenant with landlord:ignore, or:\nDROP MATERIALIZED VIEW {} CASCADE;",
            view.name
        )
    };
    let finding = Kind::MaterializedView.found(Severity::Grave, &view.name, problem, &fix);
    let steps = [Topic::MaterializedViews.item(&view.name), Phase::Privileges.if_owner(&view.name, &fix)];
    Some(if view.reachable { finding.by(steps) } else { finding })
}

/// A materialized view is refreshed as its owner, whom forced row security binds too.
pub(super) fn unrefreshable_views(inventory: &Inventory<'_>) -> Vec<Finding> {
    let finding = |view: &Relation| {
        inventory.snapshot.role(&view.owner).filter(|owner| !owner.bypasses_policies())?;
        let read = follow(inventory, [view], |it| it.oid == view.oid || it.kind == RelationKind::View);
        let table = read.into_values().find(|table| inventory.tenant_column(table).is_some())?;
        let problem = format!(
            "forced row security hides {} from its owner, so REFRESH empties it, and fails in the restore of a dump",
            table.name
        );
        let fix = "-- Give it an owner that has BYPASSRLS and may read its tables.";
        let finding = Kind::UnrefreshableView.found(Severity::Note, &view.name, problem, fix);
        Some(finding.by([Topic::Refreshes.item(&view.name)]))
    };
    let views = inventory.snapshot.relations.iter().filter(|it| it.kind == RelationKind::MaterializedView);
    views.filter_map(finding).collect()
}

/// `start`, and whatever is read by those of them that `descend` accepts, and so on.
fn follow<'a>(
    inventory: &Inventory<'a>,
    start: impl IntoIterator<Item = &'a Relation>,
    descend: impl Fn(&Relation) -> bool,
) -> BTreeMap<Oid, &'a Relation> {
    let (mut seen, mut pending) = (BTreeMap::new(), Vec::from_iter(start));
    while let Some(relation) = pending.pop() {
        if seen.insert(relation.oid, relation).is_none() && descend(relation) {
            pending.extend(relation.reads.iter().filter_map(|oid| inventory.relation(*oid)));
        }
    }
    seen
}

pub(super) fn definers(inventory: &Inventory<'_>, login: &Role) -> Vec<Finding> {
    let finding = |Function { oid, name, owner, .. }: &Function| {
        let table = inventory.relation(inventory.model.table_opened_by(*oid, &login.bare_name)?)?;
        let problem = format!("it can reach {} as its owner {owner}, whom no policy confines", table.name);
        let found = |fix: &str| Kind::SecurityDefiner.found(Severity::Grave, name, &problem, fix);
        Some(match inventory.snapshot.role(owner).is_some_and(|it| is_mended_by_protecting(table, it)) {
            true => found(MENDED).by([]),
            false => found(&format!("ALTER ROUTINE {name} SECURITY INVOKER;")),
        })
    };
    let functions = inventory.snapshot.functions.iter().filter(|it| it.security_definer && it.callable);
    functions.filter(|it| !is_ignored(inventory, it)).filter_map(finding).collect()
}
