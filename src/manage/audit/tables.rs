//! Findings about row security on tenant tables.

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::finding::{Finding, Kind, Severity};
use super::inventory::Inventory;
use super::roles::revoke;
use super::snapshot::{Column, Relation, RelationKind, Role, holders};
use super::target::AuditLogin;
use crate::protocol::model::Leak;

pub(super) struct Table<'a> {
    pub inventory: &'a Inventory<'a>,
    pub target: &'a AuditLogin,
    pub login: &'a Role,
    pub table: &'a Relation,
    pub column: &'a Column,
}

impl Table<'_> {
    pub(super) fn findings(&self) -> Vec<Finding> {
        let mut findings: Vec<Finding> = self.ownership().into_iter().chain(self.grants()).collect();
        if self.table.row_security {
            findings.extend(self.not_forced().into_iter().chain(self.no_policy()).chain(self.policies()));
        } else {
            findings.extend(self.no_row_security());
        }
        findings
    }

    fn protect(&self) -> String {
        let [table, column] = [&self.table.name, &self.column.bare_name].map(|name| escape_literal(name));
        let call = format!("SELECT landlord.protect({table}, {column});");
        match self.inventory.snapshot.landlord {
            Some(_) => call,
            None => format!("{}\n{call}", self.target.install_step()),
        }
    }

    fn ownership(&self) -> Option<Finding> {
        let name = &self.table.name;
        let owner = self.inventory.snapshot.role(&self.table.owner).filter(|owner| owner.is_acting)?;
        let problem = format!(
            "the server role has the rights of its owner {}, who can turn row security off",
            owner.name
        );
        let fix = if owner.is_login {
            let grant = format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {name} TO {};", owner.name);
            format!("ALTER TABLE {name} OWNER TO CURRENT_USER;\n{grant}")
        } else {
            revoke(owner, self.login)
        };
        Some(Kind::OwningRole.found(Severity::Grave, name, problem, fix))
    }

    fn grants(&self) -> impl Iterator<Item = Finding> {
        let truncate = "TRUNCATE ignores policies, so any tenant can delete every tenant's rows";
        let trigger = "any tenant can attach a trigger, which would see other tenants' writes";
        let privileges = [
            (Kind::TruncateGrant, Severity::Grave, "TRUNCATE", truncate),
            (Kind::TriggerGrant, Severity::Warning, "TRIGGER", trigger),
        ];
        privileges.into_iter().filter_map(|(kind, severity, privilege, problem)| {
            let (name, roles) = (&self.table.name, holders(&self.table.grants, privilege)?);
            Some(kind.found(severity, name, problem, format!("REVOKE {privilege} ON {name} FROM {roles};")))
        })
    }

    fn no_row_security(&self) -> Option<Finding> {
        let Relation { name, parent, reachable, kind, .. } = self.table;
        let severity = Severity::grave_if(*reachable);
        if *kind == RelationKind::ForeignTable {
            let problem = "a foreign table cannot have row security";
            let fix = format!("REVOKE ALL ON {name} FROM PUBLIC, {};", self.login.name);
            return reachable.then(|| Kind::NoRowSecurity.found(severity, name, problem, fix));
        }
        Some(match parent {
            Some(parent) => {
                let problem = format!(
                    "it has no row security, and a query that names it skips the policies of {parent}"
                );
                Kind::UnprotectedPartition.found(severity, name, problem, self.protect())
            }
            None => {
                let problem = format!("it has the tenant column {} but no row security", self.column.name);
                Kind::NoRowSecurity.found(severity, name, problem, self.protect())
            }
        })
    }

    fn not_forced(&self) -> Option<Finding> {
        let name = &self.table.name;
        let problem = "row security is not forced, so the owner and the owner's views and functions skip it";
        let fix = format!("ALTER TABLE {name} FORCE ROW LEVEL SECURITY;");
        (!self.table.forced).then(|| Kind::NotForced.found(Severity::Warning, name, problem, fix))
    }

    fn no_policy(&self) -> Option<Finding> {
        let problem = "no permissive policy applies to the server role, so no tenant can use it";
        let denies_all = self.inventory.admissions(self.table, self.login).is_empty();
        // A partition that is only reached through its parent needs no policy of its own.
        let has_none =
            || self.inventory.snapshot.catalog.policies.iter().all(|it| it.relation != self.table.oid);
        (denies_all && (self.table.reachable || self.table.parent.is_none() && has_none()))
            .then(|| Kind::NoPolicy.found(Severity::Warning, &self.table.name, problem, self.protect()))
    }

    fn policies(&self) -> Vec<Finding> {
        let roles = self.inventory.snapshot.acting_roles();
        let admissions = roles.flat_map(|role| self.inventory.admissions(self.table, role));
        let leaks: Vec<_> = admissions.filter_map(|(policy, leak)| Some((policy, leak?))).collect();
        let finding = |&(policy, _): &(&str, Leak)| match leaks.contains(&(policy, Leak::Open)) {
            true => self.open(&escape_identifier(policy)),
            false => self.forgeable(),
        };
        leaks.iter().map(finding).collect()
    }

    fn open(&self, policy: &str) -> Finding {
        let Relation { name, reachable, .. } = self.table;
        let problem =
            format!("policy {policy} admits rows whatever their tenant; permissive policies add up");
        let fix = format!("DROP POLICY {policy} ON {name};\n{}", self.protect());
        Kind::OpenPolicy.found(Severity::grave_if(*reachable), name, problem, fix)
    }

    /// Grave once there is a seal key, because the operator then believes that forgery fails.
    fn forgeable(&self) -> Finding {
        let has_key = self.target.keys.is_some();
        let problem =
            format!("its policies believe {}, which injected SQL can overwrite", self.target.tenant_setting);
        let first = if has_key {
            ""
        } else {
            "-- Set seal_key in the configuration, reload, and run landlord install.\n"
        };
        let fix = format!("{first}{}", self.protect());
        Kind::ForgeablePolicy.found(
            Severity::grave_if(has_key && self.table.reachable),
            &self.table.name,
            problem,
            fix,
        )
    }
}
