//! Findings about the server role: what it is, and what it may use.

use std::collections::BTreeSet;

use super::finding::{Finding, Kind, Severity};
use super::snapshot::{Role, Snapshot, holders};
use super::step::{Phase, Step};
use super::target::AuditLogin;

/// Predefined roles that reach the data files, and with them every row and the seal key.
const FILE_ROLES: [&str; 3] = ["pg_read_server_files", "pg_write_server_files", "pg_execute_server_program"];

pub(super) fn privileged(snapshot: &Snapshot, login: &Role) -> Vec<Finding> {
    let finding = |role: &Role| {
        let attributes = role.attributes.join(" and ");
        let (problem, fix) = if role.is_login && !attributes.is_empty() {
            let fix = format!("ALTER ROLE {} NO{};", role.name, role.attributes.join(" NO"));
            (format!("the server role has {attributes}, which gets round every policy"), fix)
        } else if !attributes.is_empty() || FILE_ROLES.contains(&&*role.name) {
            (
                format!("the server role can become {}, which gets round every policy", role.name),
                revoke(role, login),
            )
        } else {
            return None;
        };
        Some(Kind::PrivilegedRole.found(Severity::Grave, &role.name, problem, fix))
    };
    snapshot.acting_roles().filter_map(finding).collect()
}

/// SQL that takes from the server role its membership of `role`.
pub(super) fn revoke(role: &Role, login: &Role) -> String {
    format!("REVOKE {} FROM {};", role.granted_through.join(", "), login.name)
}

/// One decision, for all that the server role owns itself.
pub(super) fn split_owner(snapshot: &Snapshot, login: &Role) -> Step {
    let owned = snapshot.relations.iter().filter(|relation| relation.owner == login.name);
    let schemas = Vec::from_iter(owned.map(|it| &*it.schema).collect::<BTreeSet<_>>()).join(", ");
    let role = &login.name;
    Phase::Decide.step(format!(
        "[owning-role] The server role {role} owns tenant tables, so a tenant's SQL could turn row security off.\n\
         As a superuser, split the owner from the server role. Then run migrations as the new role, and print a new script.\n  \
         CREATE ROLE app_owner LOGIN PASSWORD '...';\n  \
         BEGIN;\n  \
         REASSIGN OWNED BY {role} TO app_owner;\n  \
         GRANT USAGE ON SCHEMA {schemas} TO {role};\n  \
         GRANT USAGE, CREATE ON SCHEMA {schemas} TO app_owner;\n  \
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schemas} TO {role};\n  \
         GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schemas} TO {role};\n  \
         ALTER DEFAULT PRIVILEGES FOR ROLE app_owner GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO {role};\n  \
         ALTER DEFAULT PRIVILEGES FOR ROLE app_owner GRANT USAGE ON SEQUENCES TO {role};\n  \
         COMMIT;"
    ))
}

/// Without a key, every table that the script protects is a `forgeable-policy`.
pub(super) fn no_seal_key(target: &AuditLogin) -> Option<Step> {
    let text = "[forgeable-policy] There is no seal_key, so injected SQL can choose its tenant.\n  \
                Set one in the configuration, reload, and run landlord install.";
    target.keys.is_none().then(|| Phase::Decide.step(text))
}

pub(super) fn seal(snapshot: &Snapshot, target: &AuditLogin, login: &Role) -> Option<Finding> {
    let Some(installed) = snapshot.landlord.as_ref().filter(|installed| installed.sealed) else {
        let problem = "seal_key is set, but the database does not verify seals";
        let finding =
            Kind::SealNotInstalled.found(Severity::Grave, "landlord", problem, target.install_step());
        return target.keys.is_some().then_some(finding);
    };
    let owner = snapshot.role(&installed.owner).filter(|owner| owner.is_acting)?;
    let problem = format!("the server role has the rights of {}, who can read the seal key", owner.name);
    let mend = if owner.is_login {
        format!("REASSIGN OWNED BY {} TO CURRENT_USER;", owner.name)
    } else {
        revoke(owner, login)
    };
    Some(Kind::SealKeyReadable.found(
        Severity::Grave,
        "landlord",
        problem,
        mend + "\n-- Then rotate the key.",
    ))
}

pub(super) fn outdated(snapshot: &Snapshot, target: &AuditLogin) -> Option<Finding> {
    let mut policies = snapshot.catalog.policies.iter();
    let is_outdated = snapshot.landlord.as_ref()?.names_login.is_none()
        || policies.any(|policy| policy.name == "landlord_tenant" && policy.is_permissive);
    let problem = "it or a table that it protects is at version 1, where a later policy can open the table";
    is_outdated
        .then(|| Kind::OutdatedSchema.found(Severity::Note, "landlord", problem, target.install_step()))
}

/// `search_path` only says where to look first; privileges on schemas are what keeps a tenant out.
pub(super) fn schemas(snapshot: &Snapshot, target: &AuditLogin, login: &Role) -> Vec<Finding> {
    let mut findings = Vec::new();
    for schema in snapshot.schemas.iter().filter(|schema| schema.may_use) {
        let revoke = |privilege| {
            let roles = holders(&schema.grants, privilege).unwrap_or_else(|| login.name.clone());
            format!("REVOKE {privilege} ON SCHEMA {} FROM {roles};", schema.name)
        };
        let is_own = target.own_schemas.contains(&schema.bare_name);
        if !is_own && target.schemas.contains(&schema.bare_name) {
            let problem =
                format!("{} can use this schema, which belongs to another role's tenant", login.name);
            findings.push(Kind::SharedSchema.found(Severity::Grave, &schema.name, problem, revoke("USAGE")));
        } else if is_own && target.is_shared {
            let problem = format!("every tenant that runs as {} can name this tenant's schema", login.name);
            let fix = format!("-- Give the tenant a server role of its own, then:\n{}", revoke("USAGE"));
            findings.push(Kind::SharedSchema.found(Severity::Warning, &schema.name, problem, fix));
        } else if !is_own && schema.may_create {
            let problem = "a tenant's SQL can plant a table or function here for other tenants to use";
            findings.push(Kind::MayCreate.found(Severity::Note, &schema.name, problem, revoke("CREATE")));
        }
    }
    findings
}

pub(super) fn hardening(snapshot: &Snapshot, target: &AuditLogin, login: &Role) -> Option<Finding> {
    let problem =
        "tenants that share this role can read each other's query text and cancel each other's queries";
    let fix = format!("{} --harden", target.install_step());
    (snapshot.sees_activity && target.is_shared)
        .then(|| Kind::NotHardened.found(Severity::Note, &login.name, problem, fix))
}
