//! What a table, a view or a rule shows to whoever uses it.

use super::{Access, Context, PrivateTables, Verdict};
use crate::protocol::model::Model;
use crate::protocol::model::catalog::{Command, Object, Oid, PUBLIC, Relation, RelationKind};
use crate::protocol::model::code::Body;
use crate::protocol::model::effects::Effects;
use crate::protocol::model::exposure::{Cause, Fault};
use crate::protocol::model::names::{Reference, UseTarget};
use crate::protocol::model::policies::{Confinement, Gate, Subject, Trust, parents};
use crate::protocol::model::roles::Rights;
use crate::protocol::model::tenancy::Table;

impl<'a> Access<'a> {
    pub(super) fn relation(
        &mut self,
        position: usize,
        command: Command,
        context: Context<'a>,
    ) -> Verdict<'a> {
        let Model { catalog, tenancy, code, .. } = self.model;
        let (relation, reader) = (&catalog.relations[position], context.reader);
        let may_read = context.is_stored
            || !context.is_role_known
            || reader.include(relation.owner)
            || reader.are_granted(relation.grantees.iter().filter(|it| !relation.inserters.contains(it)))
            || reader.are_granted(tenancy.column_grantees(catalog, position));
        let may_use = may_read || command == Command::Insert && reader.are_granted(&*relation.inserters);
        let target = UseTarget::Relation(Reference::Object(position), command);
        let mut verdict = match (tenancy.tables.get(&position), code.views.get(&position)) {
            // PostgreSQL refuses it, and says why.
            _ if !may_use => return Verdict::default(),
            _ if command == Command::Truncate => {
                self.once(target, context, |it| it.truncate(position, context))
            }
            (Some(table), _) if context.is_stored => {
                let cause =
                    if table.is_certain() { Cause::MaterializedView } else { Cause::PossibleTenantTable };
                let is_shared = !table.is_private && !table.is_ignored;
                Verdict { fault: is_shared.then(|| Fault::new(position, cause)), ..Verdict::default() }
            }
            (Some(table), _) => self.table(position, table, command, context),
            (_, Some(query)) => self.once(target, context, |it| it.view(position, query, command, context)),
            _ => Verdict::default(),
        };
        // Adding rows to a log that cannot be read shows nothing.
        verdict.fault.take_if(|_| !may_read);
        if self.model.is_open_and_private(position, reader) {
            verdict.private = verdict.private.and(PrivateTables::of(relation.schema, position));
        }
        if command == Command::Select {
            return verdict;
        }
        let context = Context { in_trigger: true, ..context };
        verdict.and(self.attached(position, command, context))
    }

    /// What a write does through the relation's rules and triggers.
    fn attached(&mut self, position: usize, command: Command, context: Context<'a>) -> Verdict<'a> {
        let Model { catalog, code, roles, .. } = self.model;
        let inner = Context { depth: context.depth + 1, ..context };
        let mut verdict = Verdict::default();
        for trigger in code.triggers.get(&(position, command)).into_iter().flatten() {
            let needs_tenant =
                self.target(UseTarget::Function(Reference::Object(*trigger)), inner).needs_tenant;
            verdict.needs_tenant = verdict.needs_tenant.or(needs_tenant);
        }
        for query in code.queries.get(&(position, command)).into_iter().flatten() {
            let reader = roles.with_oid(catalog, catalog.relations[position].owner).unwrap_or(context.reader);
            let inner = Context { reader, in_trigger: false, ..context };
            let found = self.body(query, inner);
            verdict = verdict.and(self.seen_through(position, query, found, inner));
        }
        verdict
    }

    fn truncate(&mut self, position: usize, context: Context<'a>) -> Verdict<'a> {
        let tenancy = &self.model.tenancy;
        if tenancy.tables.get(&position).is_some_and(|it| it.is_certain() && !it.is_private && !it.is_ignored)
        {
            return Verdict { fault: Some(Fault::new(position, Cause::Truncate)), ..Verdict::default() };
        }
        let inner = Context { depth: context.depth + 1, ..context };
        tenancy.dependents.get(&position).into_iter().flatten().fold(Verdict::default(), |verdict, table| {
            verdict.and(self.target(UseTarget::Relation(Reference::Object(*table), Command::Truncate), inner))
        })
    }

    fn table(
        &mut self,
        position: usize,
        table: &'a Table,
        command: Command,
        context: Context<'a>,
    ) -> Verdict<'a> {
        let Model { catalog, roles, .. } = self.model;
        let may_be_exempt = context.caller.role.oid == context.reader.role.oid;
        let reader = Subject { rights: context.reader, may_be_exempt, server_role: &roles.server_role };
        let mut verdict = Verdict::default();
        verdict.fault =
            self.model.bypass(position, reader.rights).map(|it| Fault::new(position, it)).or_else(|| {
                let (confinement, policy) = table.policies.confinement(catalog, reader, command);
                let needs_tenant = match confinement {
                    Confinement::Trusted => self.needs_parents(position, table, (reader, command), context),
                    _ => confinement == Confinement::ToTenant,
                };
                verdict.needs_tenant = table.name.as_ref().filter(|_| needs_tenant && context.is_role_known);
                let shows_rows =
                    || table.policies.confinement(catalog, reader, Command::Select).0 == Confinement::Open;
                let cause = match confinement {
                    Confinement::Open if command != Command::Insert || shows_rows() => Cause::OpenPolicy,
                    Confinement::Open | Confinement::Unreadable => Cause::UnreadablePolicy,
                    _ => return None,
                };
                Some(Fault { through: Some(policy), ..Fault::new(position, cause) })
            });
        let holds_for_any_role = |fault: Fault| match (fault.cause, fault.through) {
            (Cause::OpenPolicy, Some(policy)) => catalog.policies[policy].roles.contains(&PUBLIC),
            (cause, _) => !matches!(cause, Cause::RoleBypasses | Cause::NotForced),
        };
        verdict.fault = match verdict.fault {
            _ if table.is_private || table.is_ignored => None,
            // A new row stays in the table that is named.
            _ if table.has_heir && command == Command::Insert => None,
            Some(fault) if !context.is_role_known && !holds_for_any_role(fault) => None,
            Some(fault) if fault.cause.is_certain() && !table.is_certain() => {
                Some(Fault::new(position, Cause::PossibleTenantTable))
            }
            fault => fault,
        };
        verdict.needs_tenant.take_if(|_| context.in_trigger && command == Command::Select);
        verdict
    }

    /// Whether each policy that admits rows does so only for a tenant, or by a row of a table that needs one.
    fn needs_parents(
        &mut self,
        position: usize,
        table: &'a Table,
        (reader, command): (Subject<'a>, Command),
        context: Context<'a>,
    ) -> bool {
        let Model { catalog, names, .. } = self.model;
        let inner = Context { depth: context.depth + 1, in_trigger: false, ..context };
        let mut needs_tenant = |parent: Oid| {
            let parent = names.relations.position(parent).filter(|parent| *parent != position);
            parent.is_some_and(|parent| {
                let target = UseTarget::Relation(Reference::Object(parent), Command::Select);
                let work = |it: &mut Self| it.target(target, inner);
                // The key is that of no other question, and ends a cycle of policies.
                self.once(UseTarget::Other(parent), inner, work).needs_tenant.is_some()
            })
        };
        table.policies.admissions(catalog, reader, Gate::of(command), Trust::Setting).all(
            |(confinement, policy)| {
                confinement >= Confinement::ToTenant
                    || parents(&catalog.policies[policy], command).any(&mut needs_tenant)
            },
        )
    }

    fn view(&mut self, position: usize, query: &Body, command: Command, context: Context<'a>) -> Verdict<'a> {
        let Model { catalog, roles, tenancy, .. } = self.model;
        let view = &catalog.relations[position];
        let is_stored = view.kind == RelationKind::MaterializedView;
        let owner = roles.with_oid(catalog, view.owner).unwrap_or(context.reader);
        let inner = Context {
            caller: if is_stored { owner } else { context.caller },
            reader: if view.is_security_invoker { context.caller } else { owner },
            depth: context.depth + 1,
            // In a tenant's own schema it holds that tenant's rows, if policies confine its owner.
            is_stored: context.is_stored || is_stored && !tenancy.private_schemas.contains(&view.schema),
            is_role_known: context.is_role_known || !view.is_security_invoker,
            ..context
        };
        let mut tables = query.targets.iter().filter(|target| matches!(target, UseTarget::Relation(..)));
        let is_redirected = command != Command::Select && tenancy.redirected.contains(&position);
        let mut verdict = match (tables.next(), tables.next()) {
            _ if is_redirected && command == Command::Insert => Verdict::default(),
            (Some(UseTarget::Relation(only, _)), None) if command != Command::Select && !is_redirected => {
                self.target(UseTarget::Relation(*only, command), inner)
            }
            _ => self.body(query, inner),
        };
        verdict.needs_tenant.take_if(|_| is_stored);
        if context.is_stored && !is_stored {
            verdict
        } else {
            self.seen_through(position, query, verdict, inner)
        }
    }

    /// Puts down to a view or a rule what was found in its `query`, which runs in the context `inner`.
    fn seen_through(
        &mut self,
        position: usize,
        query: &Body,
        mut verdict: Verdict<'a>,
        inner: Context<'a>,
    ) -> Verdict<'a> {
        let Model { catalog, marks, tenancy, .. } = self.model;
        let view = &catalog.relations[position];
        let is_stored = view.kind == RelationKind::MaterializedView;
        let is_own_copy = is_stored && tenancy.private_schemas.contains(&view.schema);
        let (is_ignored, filters) =
            (marks.ignored.contains(&Object::Relation(view.oid)), self.filters(query));
        let through_view = |fault: Fault, cause| Fault { cause, through: Some(position), ..fault };
        verdict.fault = match verdict.fault {
            _ if is_ignored => None,
            // Its constants may well pick that tenant's rows.
            Some(fault) if is_own_copy && query.filters_by_constant => {
                Some(through_view(fault, Cause::FilteringView))
            }
            Some(fault) if !fault.cause.is_certain() => Some(fault),
            Some(fault) if is_stored => Some(through_view(fault, Cause::MaterializedView)),
            Some(fault) if filters => Some(through_view(fault, Cause::FilteringView)),
            Some(fault @ Fault { cause: Cause::RoleBypasses | Cause::NotForced | Cause::OpenPolicy, .. })
                if inner.reader.role.oid != inner.caller.role.oid && self.is_bound(fault, inner) =>
            {
                Some(through_view(fault, Cause::ViewOwnerBypasses))
            }
            fault => fault,
        };
        if is_ignored || filters && !is_stored {
            verdict.private = PrivateTables::default();
        }
        verdict
    }

    /// Whether the tenant plays a part in `query`, or a setting or unreadable code decides which rows it shows.
    fn filters(&self, query: &Body) -> bool {
        let is_filter = |oid: &Oid| self.model.effects_of(*oid).has(Effects::READS_SETTING | Effects::OPAQUE);
        self.reads(query, Effects::READS_TENANT) || query.filters.iter().any(is_filter)
    }

    /// Whether the table's policies would confine the caller, if its rights counted instead of a view's owner's.
    fn is_bound(&mut self, fault: Fault, inner: Context<'a>) -> bool {
        let table = &self.model.tenancy.tables[&fault.table];
        let verdict =
            self.table(fault.table, table, Command::Select, Context { reader: inner.caller, ..inner });
        verdict.fault.is_none_or(|it| !it.cause.is_certain())
    }
}

impl Model {
    /// Whether a relation holds rows in a tenant's own schema, and no policy keeps `reader` from them.
    fn is_open_and_private(&self, position: usize, reader: Rights<'_>) -> bool {
        let relation = &self.catalog.relations[position];
        self.tenancy.private_schemas.contains(&relation.schema)
            && !matches!(relation.kind, RelationKind::View | RelationKind::Sequence)
            && !self.marks.ignored.contains(&Object::Relation(relation.oid))
            && self.bypass(position, reader).is_some()
    }

    /// Why no policy of a table applies to `reader`, if none does.
    pub(in crate::protocol::model) fn bypass(&self, position: usize, reader: Rights<'_>) -> Option<Cause> {
        let Relation { kind, has_row_security, forces_row_security, owner, .. } =
            self.catalog.relations[position];
        match kind {
            RelationKind::RemoteTable | RelationKind::FileTable => Some(Cause::ForeignTable),
            _ if !has_row_security && self.tenancy.children.contains(&position) => {
                Some(Cause::UnprotectedChild)
            }
            _ if !has_row_security => Some(Cause::NoRowSecurity),
            _ if reader.role.is_superuser || reader.role.bypasses_row_security => Some(Cause::RoleBypasses),
            _ => (!forces_row_security && reader.include(owner)).then_some(Cause::NotForced),
        }
    }
}
