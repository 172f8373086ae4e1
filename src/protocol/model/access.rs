//! Follows a statement through views and functions to the tables whose rows it uses, and as whom.

use std::sync::Arc;

use foldhash::HashMap;

use super::catalog::{Command, Object, Oid, Relation, RelationKind};
use super::code::Body;
use super::effects::Effects;
use super::exposure::{Cause, Fault};
use super::identifier::{Identifier, search_path};
use super::names::{Index, Reference, UseTarget};
use super::policies::{Confinement, Subject};
use super::roles::Rights;
use super::tenancy::Table;
use super::{Model, Viewer};

/// Views and functions that nest deeper are not followed.
const MAX_DEPTH: usize = 48;

const PG_CATALOG: Oid = 11;

#[derive(Clone, Copy, Default)]
pub(super) struct Verdict<'a> {
    pub fault: Option<Fault>,
    pub needs_tenant: Option<&'a Arc<str>>,
}

impl Verdict<'_> {
    fn and(self, other: Self) -> Self {
        let certain = self.fault.filter(|fault| fault.cause.is_certain());
        let fault =
            certain.or(other.fault.filter(|fault| fault.cause.is_certain())).or(self.fault).or(other.fault);
        Self { fault, needs_tenant: self.needs_tenant.or(other.needs_tenant) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    /// The current user, as whom functions run.
    pub caller: Rights<'a>,
    /// Whose rights count for relations: inside a view, its owner's.
    pub reader: Rights<'a>,
    pub path: &'a str,
    pub depth: usize,
    /// Inside a materialized view, whose rows were read earlier, under any policies and for any tenant.
    pub is_stored: bool,
}

pub(super) struct Access<'a> {
    model: &'a Model,
    viewer: Viewer<'a>,
    /// What was found for each target and context.
    seen: HashMap<(UseTarget, Oid, Oid, &'a str, bool), Verdict<'a>>,
    pub verdict: Verdict<'a>,
}

impl<'a> Access<'a> {
    pub(super) fn new(model: &'a Model, viewer: &Viewer<'a>) -> Self {
        Self { model, viewer: *viewer, seen: HashMap::default(), verdict: Verdict::default() }
    }

    pub(super) fn context(&self) -> Option<Context<'a>> {
        let catalog = &self.model.catalog;
        let caller = self.model.roles.named(catalog, self.viewer.role)?;
        let path = self.viewer.search_path.unwrap_or_else(|| caller.default_path(catalog));
        Some(Context { caller, reader: caller, path, depth: 0, is_stored: false })
    }

    /// Adds something that the statement itself uses.
    pub(super) fn visit(&mut self, target: UseTarget) {
        if let Some(context) = self.context() {
            self.verdict = self.verdict.and(self.target(target, context));
        }
    }

    pub(super) fn target(&mut self, target: UseTarget, context: Context<'a>) -> Verdict<'a> {
        let Model { names, closure, .. } = self.model;
        if context.depth > MAX_DEPTH || !closure.of(names, target).effects.has(Effects::TENANT_ROWS) {
            return Verdict::default();
        }
        match target {
            UseTarget::Relation(Reference::Object(position), command) => {
                self.relation(position, command, context)
            }
            UseTarget::Relation(Reference::Name(name, schema), command) => {
                let schema = schema.or_else(|| self.resolve(&names.relations, name, context));
                let position = schema.and_then(|_| names.relations.members(name, schema).next());
                position.map(|position| self.relation(position, command, context)).unwrap_or_default()
            }
            UseTarget::Function(Reference::Object(position)) => {
                self.once(target, context, |access| access.function(position, context))
            }
            UseTarget::Function(Reference::Name(name, schema)) => {
                let Some(schema) = schema.or_else(|| self.resolve(&names.functions, name, context)) else {
                    return Verdict::default();
                };
                self.once(target, context, |access| access.overloads(name, schema, context))
            }
            UseTarget::Other(_) => Verdict::default(),
        }
    }

    fn once(
        &mut self,
        target: UseTarget,
        context: Context<'a>,
        work: impl FnOnce(&mut Self) -> Verdict<'a>,
    ) -> Verdict<'a> {
        let key = (target, context.caller.role.oid, context.reader.role.oid, context.path, context.is_stored);
        if let Some(verdict) = self.seen.get(&key) {
            return *verdict;
        }
        self.seen.insert(key, Verdict::default());
        let verdict = work(self);
        self.seen.insert(key, verdict);
        verdict
    }

    /// The first schema on the path that has an object of this name.
    fn resolve(&self, index: &Index, name: usize, context: Context<'a>) -> Option<Oid> {
        let Model { names, roles, catalog, .. } = self.model;
        let has_it = |schema: &Oid| index.members(name, Some(*schema)).next().is_some();
        let may_use =
            |oid: &Oid| roles.schema(catalog, *oid).is_some_and(|it| context.caller.are_granted(&it.users));
        let oid = |schema: Identifier| match schema.bytes() {
            b"$user" => names.schemas.get(context.caller.role.name.as_bytes()).copied(),
            name => names.schemas.get(name).copied(),
        };
        let listed = || search_path(context.path).filter_map(oid);
        let implied = Some(PG_CATALOG).filter(|schema| has_it(schema) && listed().all(|it| it != *schema));
        implied.or_else(|| listed().filter(has_it).find(may_use))
    }

    /// Which overload is meant is not known, so only what holds for all of them is certain.
    fn overloads(&mut self, name: usize, schema: Oid, context: Context<'a>) -> Verdict<'a> {
        let members = self.model.names.functions.members(name, Some(schema));
        let verdicts = members.map(|at| self.target(UseTarget::Function(Reference::Object(at)), context));
        let in_both = |one: Verdict<'a>, other: Verdict<'a>| Verdict {
            fault: other.fault.filter(|fault| fault.cause.is_certain()).and(one.fault),
            needs_tenant: other.needs_tenant.and(one.needs_tenant),
        };
        verdicts.reduce(in_both).unwrap_or_default()
    }

    fn function(&mut self, position: usize, mut context: Context<'a>) -> Verdict<'a> {
        let Model { catalog, code, roles, names, marks, .. } = self.model;
        let function = &catalog.functions[position];
        let Some(body) = code.functions.get(&position).filter(|_| function.setting("role").is_none()) else {
            return Verdict::default();
        };
        if function.is_security_definer {
            context.caller = roles.with_oid(catalog, function.owner).unwrap_or(context.caller);
        }
        (context.reader, context.path) =
            (context.caller, function.setting("search_path").unwrap_or(context.path));
        let mut verdict = self.body(body, context);
        // A function that looks at the tenant may have its own answer to there being none.
        let checks_tenant = body.findings.has_branches && self.reads(body, Effects::READS_TENANT);
        if checks_tenant || function.setting(&names.tenant_setting).is_some() {
            verdict.needs_tenant = None;
        }
        verdict.fault = match verdict.fault {
            fault if context.is_stored => fault,
            _ if marks.ignored.contains(&Object::Function(function.oid)) => None,
            Some(fault) if function.is_security_definer && fault.cause.is_certain() => {
                Some(Fault { cause: Cause::SecurityDefiner, through: Some(position), ..fault })
            }
            fault => fault,
        };
        verdict
    }

    fn body(&mut self, body: &Body, context: Context<'a>) -> Verdict<'a> {
        let inner = Context { depth: context.depth + 1, ..context };
        body.targets
            .iter()
            .fold(Verdict::default(), |verdict, target| verdict.and(self.target(*target, inner)))
    }

    /// Whether `body`, or a function that it calls, reads a setting in the way that `effects` names.
    fn reads(&self, body: &Body, effects: Effects) -> bool {
        let Model { names, closure, .. } = self.model;
        let mut calls = body.targets.iter().filter(|target| matches!(target, UseTarget::Function(_)));
        body.findings.effects.has(effects) || calls.any(|call| closure.of(names, *call).effects.has(effects))
    }

    fn relation(&mut self, position: usize, command: Command, context: Context<'a>) -> Verdict<'a> {
        let Model { catalog, tenancy, code, .. } = self.model;
        let relation = &catalog.relations[position];
        let reader = context.reader;
        let may_use = reader.include(relation.owner)
            || reader.are_granted(&relation.grantees)
            || reader.are_granted(tenancy.column_grantees(catalog, position));
        let target = UseTarget::Relation(Reference::Object(position), command);
        match (tenancy.tables.get(&position), code.views.get(&position)) {
            // PostgreSQL refuses it, and says why.
            _ if !may_use && !context.is_stored => Verdict::default(),
            _ if command == Command::Truncate => {
                self.once(target, context, |it| it.truncate(position, context))
            }
            (Some(table), _) if context.is_stored => {
                let cause =
                    if table.is_certain() { Cause::MaterializedView } else { Cause::PossibleTenantTable };
                let is_shared = !table.is_private && !table.is_ignored;
                Verdict { fault: is_shared.then(|| Fault::new(position, cause)), needs_tenant: None }
            }
            (Some(table), _) => {
                // An exemption is for the current user, which only code that runs as its owner changes.
                let may_be_exempt =
                    context.caller.role.oid == reader.role.oid && reader.role.name != self.viewer.role;
                self.table(position, table, command, Subject { rights: reader, may_be_exempt })
            }
            (_, Some(query)) => self.once(target, context, |it| it.view(position, query, command, context)),
            _ => Verdict::default(),
        }
    }

    fn truncate(&mut self, position: usize, context: Context<'a>) -> Verdict<'a> {
        let tenancy = &self.model.tenancy;
        if tenancy.tables.get(&position).is_some_and(|it| it.is_certain() && !it.is_private && !it.is_ignored)
        {
            return Verdict { fault: Some(Fault::new(position, Cause::Truncate)), needs_tenant: None };
        }
        let inner = Context { depth: context.depth + 1, ..context };
        tenancy.dependents.get(&position).into_iter().flatten().fold(Verdict::default(), |verdict, table| {
            verdict.and(self.target(UseTarget::Relation(Reference::Object(*table), Command::Truncate), inner))
        })
    }

    fn table(&self, position: usize, table: &'a Table, command: Command, reader: Subject<'a>) -> Verdict<'a> {
        let catalog = &self.model.catalog;
        let mut verdict = Verdict::default();
        verdict.fault = self
            .model
            .bypass(position, reader.rights)
            .map(|cause| Fault::new(position, cause))
            .or_else(|| {
                let (confinement, policy) = table.policies.confinement(catalog, reader, command);
                verdict.needs_tenant = table.name.as_ref().filter(|_| confinement == Confinement::ToTenant);
                let shows_rows =
                    || table.policies.confinement(catalog, reader, Command::Select).0 == Confinement::Open;
                let cause = match confinement {
                    Confinement::Open if command != Command::Insert || shows_rows() => Cause::OpenPolicy,
                    Confinement::Open | Confinement::Unreadable => Cause::UnreadablePolicy,
                    _ => return None,
                };
                Some(Fault { through: Some(policy), ..Fault::new(position, cause) })
            });
        verdict.fault = match verdict.fault {
            _ if table.is_private || table.is_ignored => None,
            Some(fault) if fault.cause.is_certain() && !table.is_certain() => {
                Some(Fault::new(position, Cause::PossibleTenantTable))
            }
            fault => fault,
        };
        verdict
    }

    fn view(&mut self, position: usize, query: &Body, command: Command, context: Context<'a>) -> Verdict<'a> {
        let Model { catalog, roles, tenancy, marks, .. } = self.model;
        let view = &catalog.relations[position];
        let is_stored = view.kind == RelationKind::MaterializedView;
        let owner = roles.with_oid(catalog, view.owner).unwrap_or(context.reader);
        let inner = Context {
            caller: if is_stored { owner } else { context.caller },
            reader: if view.is_security_invoker { context.caller } else { owner },
            depth: context.depth + 1,
            is_stored: is_stored || context.is_stored,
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
        let through_view = |fault: Fault, cause| Fault { cause, through: Some(position), ..fault };
        verdict.fault = match verdict.fault {
            fault if context.is_stored && !is_stored => fault,
            _ if marks.ignored.contains(&Object::Relation(view.oid)) => None,
            _ if is_stored && tenancy.private_schemas.contains(&view.schema) => None,
            Some(fault) if !fault.cause.is_certain() => Some(fault),
            Some(fault) if is_stored => Some(through_view(fault, Cause::MaterializedView)),
            Some(fault) if self.reads(query, Effects::READS_SETTING) => {
                Some(through_view(fault, Cause::FilteringView))
            }
            Some(fault @ Fault { cause: Cause::RoleBypasses | Cause::NotForced | Cause::OpenPolicy, .. })
                if inner.reader.role.oid != context.caller.role.oid
                    && self.is_bound(fault, context.caller) =>
            {
                Some(through_view(fault, Cause::ViewOwnerBypasses))
            }
            fault => fault,
        };
        verdict.needs_tenant.take_if(|_| is_stored);
        verdict
    }

    /// Whether the table's policies would confine `rights`, if they counted instead of a view's owner's.
    fn is_bound(&self, fault: Fault, rights: Rights<'a>) -> bool {
        let table = &self.model.tenancy.tables[&fault.table];
        let subject = Subject { rights, may_be_exempt: false };
        self.table(fault.table, table, Command::Select, subject).fault.is_none_or(|it| !it.cause.is_certain())
    }
}

impl Model {
    /// Why no policy of a table applies to `reader`, if none does.
    pub(super) fn bypass(&self, position: usize, reader: Rights<'_>) -> Option<Cause> {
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
