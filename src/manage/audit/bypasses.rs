//! Findings about views and functions that get round sound policies.

use std::collections::BTreeMap;

use super::expression::{calls, mentions};
use super::finding::{Finding, Kind, Severity};
use super::roles::revoke;
use super::snapshot::{Function, Relation, RelationKind, Role};
use super::survey::Survey;

pub(super) fn immutable_helpers(survey: &Survey<'_>) -> Vec<Finding> {
    let problem =
        "it depends on the tenant but is IMMUTABLE, so a cached plan keeps the first tenant's value";
    let finding = |Function { name, .. }: &Function| {
        Kind::ImmutableHelper.found(Severity::Grave, name, problem, format!("ALTER FUNCTION {name} STABLE;"))
    };
    survey.immutable_helpers().map(finding).collect()
}

/// Whoever can redefine a view or function runs code in the transactions of every tenant that uses it.
pub(super) fn replaceable(survey: &Survey<'_>, login: &Role) -> Vec<Finding> {
    let snapshot = survey.snapshot;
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
    let views = snapshot.relations.iter().filter(|view| view.kind == RelationKind::View && !view.ignored);
    let views = views.filter_map(|view| finding("VIEW", &view.name, &view.owner, Severity::Warning));
    let functions = snapshot.functions.iter().filter(|function| !function.ignored).filter_map(|function| {
        finding("ROUTINE", &function.name, &function.owner, Severity::grave_if(survey.is_helper(function)))
    });
    views.chain(functions).collect()
}

pub(super) fn views(survey: &Survey<'_>, login: &Role) -> Vec<Finding> {
    let relations = &survey.snapshot.relations;
    // A view reads with its owner's rights, so it carries a tenant to views that the tenant cannot name.
    let granted = relations.iter().filter(|relation| relation.reachable && relation.is_view());
    let reached = follow(survey, granted, |view| {
        view.kind == RelationKind::View && !view.security_invoker && !view.ignored
    });
    let finding = |view: &Relation| match view.kind {
        RelationKind::View => plain_view(survey, view, reached.contains_key(&*view.name)),
        RelationKind::MaterializedView if reached.contains_key(&*view.name) => {
            materialized_view(survey, view, login)
        }
        _ => None,
    };
    relations.iter().filter(|view| !view.ignored).filter_map(finding).collect()
}

fn plain_view(survey: &Survey<'_>, view: &Relation, reached: bool) -> Option<Finding> {
    let Relation { name, owner, .. } = view;
    let role = survey.snapshot.role(owner).filter(|_| reached && !view.security_invoker)?;
    let mut tables = view.reads.iter().filter_map(|name| survey.relation(name));
    let table = tables.find(|table| is_open_to(survey, role, table))?;
    let problem = format!("it reads {} as its owner {owner}, whom no policy confines", table.name);
    let fix = match survey.snapshot.major_version {
        ..15 => {
            format!("-- With row security forced on the table:\nALTER VIEW {name} OWNER TO {};", table.owner)
        }
        _ => format!("ALTER VIEW {name} SET (security_invoker = true);"),
    };
    Some(Kind::BypassingView.found(Severity::Grave, name, problem, fix))
}

fn materialized_view(survey: &Survey<'_>, view: &Relation, login: &Role) -> Option<Finding> {
    let table = follow(survey, [view], |_| true).into_values().find(|table| survey.is_tenant_table(table))?;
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
    Some(Kind::MaterializedView.found(Severity::Grave, &view.name, problem, fix))
}

/// `start`, and whatever is read by those of them that `descend` accepts, and so on.
fn follow<'a>(
    survey: &Survey<'a>,
    start: impl IntoIterator<Item = &'a Relation>,
    descend: impl Fn(&Relation) -> bool,
) -> BTreeMap<&'a str, &'a Relation> {
    let (mut seen, mut pending) = (BTreeMap::new(), Vec::from_iter(start));
    while let Some(relation) = pending.pop() {
        if seen.insert(&*relation.name, relation).is_none() && descend(relation) {
            pending.extend(relation.reads.iter().filter_map(|name| survey.relation(name)));
        }
    }
    seen
}

fn is_open_to<'a>(survey: &Survey<'a>, role: &Role, table: &'a Relation) -> bool {
    survey.is_tenant_table(table) && (!table.row_security || survey.bypasses(role, table))
}

pub(super) fn definers(survey: &Survey<'_>) -> Vec<Finding> {
    let finding = |function: &Function| {
        let Function { name, owner, .. } = function;
        let role = survey.snapshot.role(owner)?;
        let source = with_callees(survey, function);
        let is_named = |relation: &&Relation| mentions(&source, &relation.bare_name.to_lowercase());
        // Dynamic SQL may name anything.
        let is_dynamic = mentions(&source, "execute") || mentions(&source, "query_to_xml");
        let named = survey.snapshot.relations.iter().filter(|relation| is_dynamic || is_named(relation));
        let table =
            follow(survey, named, |_| true).into_values().find(|table| is_open_to(survey, role, table))?;
        let problem = format!("it can reach {} as its owner {owner}, whom no policy confines", table.name);
        Some(Kind::SecurityDefiner.found(
            Severity::Grave,
            name,
            problem,
            format!("ALTER ROUTINE {name} SECURITY INVOKER;"),
        ))
    };
    let functions = survey.snapshot.functions.iter();
    functions.filter(|f| f.security_definer && f.callable && !f.ignored).filter_map(finding).collect()
}

/// The source of `function` and of all that it calls.
fn with_callees(survey: &Survey<'_>, function: &Function) -> String {
    let mut found = vec![function];
    let mut next = 0;
    while let Some(caller) = found.get(next).copied() {
        for name in calls(&caller.source) {
            for callee in survey.snapshot.functions.iter().filter(|f| f.bare_name.eq_ignore_ascii_case(name))
            {
                if found.iter().all(|known| known.name != callee.name) {
                    found.push(callee);
                }
            }
        }
        next += 1;
    }
    found.iter().map(|function| &*function.source).collect::<Vec<_>>().join("\n")
}
