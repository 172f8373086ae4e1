//! Puts together what one statement does by itself and what the objects that it uses do.

use std::sync::Arc;

use super::access::{Access, Verdict};
use super::effects::Effects;
use super::graph::Summary;
use super::identifier::begins_with_temporary;
use super::names::Use;
use super::reach::TemporaryTables;
use super::scan::{Language, Scanner, without_escapes};
use super::settings::Findings;
use super::{Doubts, Model, Reach, UnprotectedTables, Viewer};
use crate::protocol::statement::Dialect;

impl Model {
    /// What one statement may do.
    pub(crate) fn classify(
        &self,
        statement: &[u8],
        dialect: Dialect,
        viewer: &Viewer<'_>,
        doubts: Doubts<'_>,
    ) -> Reach {
        let (mut own, mut reached, mut setters) = (Findings::default(), Summary::default(), Vec::new());
        let mut access = Access::new(self, viewer);
        access.doubts = doubts;
        let mut visit = |found: Use| {
            let mut summary = self.closure.of(&self.names, found.target);
            // Nothing would undo a pin for the sake of a namesake in another schema.
            if summary.effects.has(Effects::PINS_UNSEEN)
                && let Some(on_path) = access.effects_on_path(found)
            {
                summary.effects = summary.effects.without(Effects::PINS_UNSEEN.without(on_path));
            }
            reached.add(summary);
            if found.is_certain && summary.effects.has(Effects::TENANT_ROWS) {
                access.visit(found);
            }
            if found.is_certain && summary.effects.has(Effects::SURELY_SETS_TENANT) {
                setters.push(found.target);
            }
        };
        let text = without_escapes(statement, dialect);
        Scanner::new(&self.names, (&text, dialect, Language::Statement), &mut own, &mut visit).run();

        let effects = self.effects(&own, reached.effects, viewer);
        let mut reach = Reach { effects, ..Reach::default() };
        if effects.has(Effects::SURELY_SETS_TENANT) && !own.is_only_planned && !own.is_temporary_view {
            reach.tenant_change = self.tenant_change(&own, setters, effects).map(Arc::new);
        }
        self.judge(&mut reach, access.verdict);
        reach.needs_tenant.take_if(|_| own.is_temporary_view);
        let Findings { sets, temporary_tables: created, dropped_tables: dropped, .. } = own;
        if !created.is_empty() || !dropped.is_empty() {
            reach.temporary = Some(Arc::new(TemporaryTables { created, dropped }));
        }
        let settings = self.closure.settings(reached).cloned();
        settings.chain(sets.into_iter().map(Arc::from)).for_each(|name| reach.add_setting(name));
        reach
    }

    fn effects(&self, own: &Findings, reached: Effects, viewer: &Viewer<'_>) -> Effects {
        let mut effects =
            own.effects | own.tenant_change() | reached | Effects::UNKNOWN.when(!self.is_read());
        effects |=
            self.closure.within_dynamic_sql.when(effects.has(Effects::DYNAMIC_SQL | Effects::UNKNOWN_NAME));
        if effects.has(Effects::CHANGES_SCHEMA)
            && (effects.has(Effects::CHANGES_PATH) || viewer.search_path.is_some_and(begins_with_temporary))
        {
            effects |= Effects::TEMP_OBJECT;
        }
        let only_by_running = Effects::PINS_UNSEEN | Effects::DISCONNECTS | Effects::CHANGES_VIEWER;
        effects.without(only_by_running.when(own.is_only_planned))
    }

    fn judge(&self, reach: &mut Reach, verdict: Verdict<'_>) {
        if self.unprotected_tables == UnprotectedTables::Refuse {
            let fault = verdict.fault.filter(|fault| fault.cause.is_certain());
            reach.exposure = fault.map(|fault| Arc::new(self.describe(fault)));
            reach.private_tables = verdict.private;
        }
        reach.needs_tenant = verdict.needs_tenant.cloned();
    }

    /// The same statement, where the model may be out of date or its text is not known.
    pub(crate) fn suspect(&self, reach: Reach) -> Reach {
        Reach { effects: reach.effects | Effects::UNKNOWN | self.closure.within_dynamic_sql, ..reach }
    }
}
