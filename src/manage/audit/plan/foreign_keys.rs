//! Adds the tenant column to the foreign keys between tenant tables.

use super::indexes::Indexes;
use super::{Change, text, with_all_rows};
use crate::manage::audit::finding::{Finding, Kind, Severity};
use crate::manage::audit::inventory::Inventory;
use crate::manage::audit::snapshot::{Column, ForeignKey, Relation};
use crate::manage::audit::step::{Phase, code, literal};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Remedy {
    Replace,
    /// The key does something that one with the tenant column cannot, so it stays, and a second one checks the tenant.
    AddBeside,
    /// It is unsure whose the rows are, or the key is on periods.
    ByHand,
    /// It names another tenant as such, as a key to a parent company does.
    Unneeded,
}

pub(super) struct Unscoped<'a> {
    pub key: &'a ForeignKey,
    table: &'a Relation,
    here: &'a Column,
    target: &'a Relation,
    there: &'a Column,
    remedy: Remedy,
}

pub(super) fn unscoped<'a>(inventory: &'a Inventory<'a>) -> Vec<Unscoped<'a>> {
    let of_table = |(table, here): (&'a Relation, &'a Column)| {
        table.foreign_keys.iter().filter(|key| !key.ignored).filter_map(move |key| {
            let target = inventory.relation(key.target)?;
            let there = inventory.tenant_column(target)?;
            let mut found = Unscoped { key, table, here, target, there, remedy: Remedy::Replace };
            found.remedy = found.choose_remedy(inventory);
            (!table.foreign_keys.iter().any(|other| found.is_scoped_by(other))).then_some(found)
        })
    };
    inventory.tenant_tables().flat_map(of_table).collect()
}

impl Unscoped<'_> {
    pub(super) fn is_replaced(&self) -> bool {
        self.remedy == Remedy::Replace
    }

    fn choose_remedy(&self, inventory: &Inventory<'_>) -> Remedy {
        let Self { key, here, there, table, target, .. } = self;
        let actions = self.actions();
        let is_sure = [table, target].iter().all(|it| inventory.sure_column(it).is_some());
        if key.pairs.iter().any(|(from, to)| *from == here.name || *to == there.name) {
            Remedy::Unneeded
        } else if !is_sure || target.indexes.iter().any(|it| it.oid == key.index && it.exclusion) {
            Remedy::ByHand
        } else if actions.contains(" ON UPDATE SET ")
            || actions.contains(" MATCH FULL") && key.pairs.len() > 1
            || actions.contains(" ON DELETE SET ") && inventory.snapshot.catalog.major_version < 15
        {
            Remedy::AddBeside
        } else {
            Remedy::Replace
        }
    }

    /// Whether `other`, which may be the key itself, keeps its rows within their tenant for good.
    fn is_scoped_by(&self, other: &ForeignKey) -> bool {
        let is_half_done = self.is_replaced() && other.bare_name == self.new_name();
        other.target == self.key.target
            && other.joins(&self.here.name, &self.there.name)
            && (other.name == self.key.name || other.pairs.len() == self.key.pairs.len() + 1)
            && self.key.pairs.iter().all(|(from, to)| other.joins(from, to))
            && (other.valid || !self.key.valid)
            && !is_half_done
    }

    fn new_name(&self) -> String {
        text::name(&self.key.bare_name, "_by_tenant")
    }

    /// What follows `FOREIGN KEY (..) REFERENCES target(..)`.
    fn actions(&self) -> &str {
        let definition = self.key.definition.trim_end_matches(" NOT VALID");
        text::unquoted(definition, ')').nth(1).map_or("", |at| &definition[at + 1..])
    }

    fn definition(&self) -> String {
        let (from, to): (Vec<&str>, Vec<&str>) =
            self.key.pairs.iter().map(|(from, to)| (&**from, &**to)).unzip();
        let (from, to) = (from.join(", "), to.join(", "));
        let mut actions = self.actions().replace(" MATCH FULL", "");
        for action in [" ON DELETE SET NULL", " ON DELETE SET DEFAULT"] {
            // Without a list of columns it would change the tenant column too.
            if !actions.contains(&format!("{action} (")) {
                actions = actions.replace(action, &format!("{action} ({from})"));
            }
        }
        if self.remedy == Remedy::AddBeside {
            actions = " DEFERRABLE INITIALLY DEFERRED".to_owned();
        }
        let (here, target, there) = (&self.here.name, &self.target.name, &self.there.name);
        format!("FOREIGN KEY ({here}, {from}) REFERENCES {target} ({there}, {to}){actions}")
    }

    fn crossing_rows(&self) -> String {
        format!(
            "SELECT child.* FROM {} AS child JOIN {} AS parent ON {} WHERE (child.{} = parent.{}) IS NOT TRUE",
            self.table.own_rows(),
            self.target.own_rows(),
            self.key.condition("child"),
            self.here.name,
            self.there.name
        )
    }

    pub(super) fn finding(&self, inventory: &Inventory<'_>, indexes: &mut Indexes<'_>) -> Finding {
        let object = format!("{} ON {}", self.key.name, self.table.name);
        let problem = format!(
            "a row can refer to another tenant's row in {}, and learn that it exists",
            self.target.name
        );
        let found =
            |severity, fix: &str| Kind::ForeignKeyWithoutTenant.found(severity, &object, &problem, fix);
        let ignore = "put landlord:ignore in the key's comment.";
        match self.remedy {
            Remedy::Unneeded => found(Severity::Note, &format!("-- If that is meant, {ignore}")),
            Remedy::ByHand => {
                found(Severity::Warning, &format!("-- Add the tenant column to both sides, or {ignore}"))
            }
            Remedy::Replace | Remedy::AddBeside => {
                let mut change = Change::default();
                indexes.for_foreign_key(&mut change, (self.target, self.there), self.key);
                self.scope(inventory, &mut change);
                change.mends(found(Severity::Warning, ""))
            }
        }
    }

    fn scope(&self, inventory: &Inventory<'_>, change: &mut Change) {
        let (table, old, new_name, definition) =
            (&self.table.name, &self.key.name, self.new_name(), self.definition());
        let new = text::quoted(&new_name);
        let subject =
            [table, &self.here.bare_name, &self.key.bare_name, &self.target.name].map(|it| literal(it));
        let mut verify = [&subject[..], &[code(&self.crossing_rows())]].concat();
        let mut scope = [&subject[..], &[literal(&new_name), code(&definition)]].concat();

        let is_left_over = self.table.foreign_keys.iter().any(|it| it.bare_name == new_name);
        let drop = if is_left_over { format!("DROP CONSTRAINT {new}, ") } else { String::new() };
        let add = format!("{definition}{};", if self.key.valid { "" } else { " NOT VALID" });
        let sql = if self.is_replaced() {
            let comment = self.key.comment.as_deref().map(literal);
            let comment = comment
                .map_or(String::new(), |it| format!("\nCOMMENT ON CONSTRAINT {old} ON {table} IS {it};"));
            scope.push(code(&format!(
                "ALTER TABLE {table} DROP CONSTRAINT {old};\n    ALTER TABLE {table} RENAME CONSTRAINT {new} TO {old};{comment}"
            )));
            format!(
                "ALTER TABLE {table} {drop}DROP CONSTRAINT {old},\n    ADD CONSTRAINT {old} {add}{comment}"
            )
        } else {
            verify.push(literal(&new_name));
            format!("ALTER TABLE {table} {drop}ADD CONSTRAINT {new} {add}")
        };
        let phase = if self.here.not_null && self.there.not_null { Phase::Preflight } else { Phase::Verify };
        change.steps.push(phase.call("require_same_tenant", &verify));
        let sql = with_all_rows(inventory, &[self.table, self.target], sql);
        change.push(sql, Phase::ForeignKeys.call("scope_foreign_key", &scope));
    }
}
