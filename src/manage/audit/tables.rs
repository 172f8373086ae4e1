//! Findings about row security on tenant tables.

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::finding::{Finding, Kind, Severity};
use super::inventory::{Inventory, Origin};
use super::roles::{revoke, split_owner};
use super::snapshot::{Column, Relation, RelationKind, Role, holders};
use super::step::{Phase, literal};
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

    fn has_tenant_policy(&self) -> bool {
        let mut policies = self.inventory.snapshot.catalog.policies.iter();
        policies.any(|it| it.relation == self.table.oid && it.name == "landlord_tenant")
    }

    /// Has the script mend `finding` by protecting the table, unless it is unsure whose the rows are.
    fn by_protecting(&self, finding: Finding) -> Finding {
        if self.inventory.sure_column(self.table).is_none() {
            return finding;
        }
        let subject = [literal(&self.table.name), literal(&self.column.bare_name)];
        if self.table.row_security && self.has_tenant_policy() {
            let again = format!("SELECT landlord.protect({});", subject.join(", "));
            return finding.by([Phase::Protect.briefly(&self.table.name, &again)]);
        }
        let mut steps = vec![Phase::Protect.call("protect", &subject)];
        if self.inventory.backfills.iter().all(|it| it.table.oid != self.table.oid) {
            steps.push(Phase::Preflight.call("require_tenant", &subject));
        }
        finding.by(steps)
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
        let finding = Kind::OwningRole.found(Severity::Grave, name, problem, fix);
        Some(if owner.is_login { finding.by([split_owner(self.inventory.snapshot, owner)]) } else { finding })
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
            let fix = format!("REVOKE {privilege} ON {name} FROM {roles};");
            Some(kind.found(severity, name, problem, &fix).by([Phase::Privileges.if_owner(name, &fix)]))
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
        if let Some(parent) = parent {
            let problem =
                format!("it has no row security, and a query that names it skips the policies of {parent}");
            let finding = Kind::UnprotectedPartition.found(severity, name, problem, self.protect());
            let follows_parent =
                self.inventory.snapshot.relation_named(parent).is_some_and(|parent| {
                    !parent.row_security && self.inventory.sure_column(parent).is_some()
                });
            return Some(if follows_parent { finding.by([]) } else { self.by_protecting(finding) });
        }
        let problem = match self.inventory.origin(self.table) {
            Some(Origin::Tenants) => "it lists the tenants themselves, and has no row security".to_owned(),
            Some(Origin::Missing) => {
                "its rows belong to tenants' rows, and it has no row security".to_owned()
            }
            _ => format!("it has the tenant column {} but no row security", self.column.name),
        };
        Some(self.by_protecting(Kind::NoRowSecurity.found(severity, name, problem, self.protect())))
    }

    fn not_forced(&self) -> Option<Finding> {
        let name = &self.table.name;
        let problem = "row security is not forced, so the owner and the owner's views and functions skip it";
        let fix = format!("ALTER TABLE {name} FORCE ROW LEVEL SECURITY;");
        let finding = Kind::NotForced.found(Severity::Warning, name, problem, &fix);
        (!self.table.forced).then(|| finding.by([Phase::Protect.briefly(name, &fix)]))
    }

    fn no_policy(&self) -> Option<Finding> {
        let problem = "no permissive policy applies to the server role, so no tenant can use it";
        let denies_all = self.inventory.admissions(self.table, self.login).is_empty();
        // A partition that is only reached through its parent needs no policy of its own.
        let has_none =
            || self.inventory.snapshot.catalog.policies.iter().all(|it| it.relation != self.table.oid);
        (denies_all && (self.table.reachable || self.table.parent.is_none() && has_none()))
            .then(|| Kind::NoPolicy.found(Severity::Warning, &self.table.name, problem, self.protect()))
            // Policies for other roles may be meant to keep tenants out.
            .map(|it| if has_none() || self.has_tenant_policy() { self.by_protecting(it) } else { it })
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
        self.by_protecting(Kind::OpenPolicy.found(Severity::grave_if(*reachable), name, problem, fix))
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
        let severity = Severity::grave_if(has_key && self.table.reachable);
        let finding = Kind::ForgeablePolicy.found(severity, &self.table.name, problem, fix);
        if has_key { self.by_protecting(finding) } else { finding.by([]) }
    }
}
