//! Follows a statement through views and functions to the tables whose rows it uses, and as whom.

mod relations;

use std::sync::Arc;

use foldhash::HashMap;

use super::catalog::{Object, Oid};
use super::code::Body;
use super::effects::Effects;
use super::exposure::{Cause, Fault};
use super::identifier::{Identifier, search_path};
use super::names::{Index, Reference, Use, UseTarget};
use super::roles::Rights;
use super::{Doubts, Model, Viewer};

/// Views and functions that nest deeper are not followed.
const MAX_DEPTH: usize = 48;

const PG_CATALOG: Oid = 11;

#[derive(Clone, Copy, Default)]
pub(super) struct Verdict<'a> {
    pub fault: Option<Fault>,
    pub needs_tenant: Option<&'a Arc<str>>,
    pub private: PrivateTables,
}

/// A table from each of the first two tenants' schemas that are reached. A statement may use one such schema at most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct PrivateTables([Option<(Oid, u32)>; 2]);

impl PrivateTables {
    fn of(schema: Oid, position: usize) -> Self {
        Self([Some((schema, position as u32)), None])
    }

    pub(super) fn and(self, other: Self) -> Self {
        let mut tables = self.0.into_iter().chain(other.0).flatten();
        let first = tables.next();
        Self([first, first.and_then(|first| tables.find(|it| it.0 != first.0))])
    }

    pub(super) fn positions(self) -> impl Iterator<Item = usize> {
        self.0.into_iter().flatten().map(|(_, position)| position as usize)
    }
}

impl Verdict<'_> {
    fn and(self, other: Self) -> Self {
        let certain = self.fault.filter(|fault| fault.cause.is_certain());
        let fault =
            certain.or(other.fault.filter(|fault| fault.cause.is_certain())).or(self.fault).or(other.fault);
        Self {
            fault,
            needs_tenant: self.needs_tenant.or(other.needs_tenant),
            private: self.private.and(other.private),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    /// The current user, as whom functions run.
    pub caller: Rights<'a>,
    /// Whose rights count for relations: inside a view, its owner's.
    pub reader: Rights<'a>,
    /// False after code has set the role. Only what holds for every role is then certain.
    pub is_role_known: bool,
    /// None after code has set it. Only what holds for every object of a name is then certain.
    pub path: Option<&'a str>,
    pub depth: usize,
    /// Inside a materialized view, whose rows were read earlier, under any policies and for any tenant.
    pub is_stored: bool,
    /// Inside a trigger, of which only the writes that it is sure to make count.
    pub in_trigger: bool,
}

impl Context<'_> {
    fn after(self, changes: Effects) -> Self {
        let path = self.path.filter(|_| !changes.has(Effects::CHANGES_PATH));
        Self { path, is_role_known: self.is_role_known && !changes.has(Effects::CHANGES_ROLE), ..self }
    }
}

/// A target, and all of a context that its verdict depends on.
type Question<'a> = (UseTarget, [Oid; 2], Option<&'a str>, [bool; 3]);

pub(super) struct Access<'a> {
    model: &'a Model,
    viewer: Viewer<'a>,
    pub doubts: Doubts<'a>,
    seen: HashMap<Question<'a>, Verdict<'a>>,
    pub verdict: Verdict<'a>,
}

impl<'a> Access<'a> {
    pub(super) fn new(model: &'a Model, viewer: &Viewer<'a>) -> Self {
        let (doubts, seen, verdict) = Default::default();
        Self { model, viewer: *viewer, doubts, seen, verdict }
    }

    pub(super) fn context(&self) -> Option<Context<'a>> {
        let catalog = &self.model.catalog;
        let caller = self.model.roles.named(catalog, self.viewer.role)?;
        let path = self.viewer.search_path.unwrap_or_else(|| caller.default_path(catalog));
        let (path, is_role_known) = (Some(path).filter(|_| !self.doubts.path), !self.doubts.role);
        Some(Context {
            caller,
            reader: caller,
            is_role_known,
            path,
            depth: 0,
            is_stored: false,
            in_trigger: false,
        })
    }

    /// Adds something that the statement itself uses.
    pub(super) fn visit(&mut self, found: Use) {
        if let Some(context) = self.context() {
            let context = context.after(found.viewer_changes);
            let named = Verdict { fault: self.shadowed(found.target, context), ..Verdict::default() };
            self.verdict = self.verdict.and(self.target(found.target, context)).and(named);
        }
    }

    /// A shared tenant table, named with its schema, while the path starts in a tenant's schema with one of that name.
    fn shadowed(&self, target: UseTarget, context: Context<'a>) -> Option<Fault> {
        let UseTarget::Relation(Reference::Name(name, schema @ Some(_)), _) = target else { return None };
        let Model { names, tenancy, .. } = self.model;
        let first = self.schemas(context.path?, context).next();
        let own = first.filter(|schema| tenancy.private_schemas.contains(schema))?;
        let own = names.relations.members(name, Some(own)).find(|at| tenancy.tables.contains_key(at))?;
        let named = names.relations.members(name, schema).next()?;
        let table = tenancy.tables.get(&named)?;
        (table.is_certain() && !table.is_private && !table.is_ignored)
            .then(|| Fault { through: Some(own), ..Fault::new(named, Cause::Shadowed) })
    }

    /// What the statement can reach under a name with no schema, leaving out the schemas that it does not search.
    pub(super) fn effects_on_path(&self, found: Use) -> Option<Effects> {
        let Model { names, closure, .. } = self.model;
        let context = self.context()?.after(found.viewer_changes);
        let in_schema = |schema| match found.target {
            UseTarget::Relation(Reference::Name(name, None), command) => {
                Some(UseTarget::Relation(Reference::Name(name, Some(schema)), command))
            }
            UseTarget::Function(Reference::Name(name, None)) => {
                Some(UseTarget::Function(Reference::Name(name, Some(schema))))
            }
            _ => None,
        };
        let mut schemas = self.schemas(context.path?, context).chain([PG_CATALOG]);
        schemas
            .try_fold(Effects::NONE, |effects, it| Some(effects | closure.of(names, in_schema(it)?).effects))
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
            UseTarget::Relation(Reference::Name(name, None), _) if self.is_temporary(name) => {
                Verdict::default()
            }
            UseTarget::Relation(Reference::Name(name, schema), command) => {
                let object = |at| UseTarget::Relation(Reference::Object(at), command);
                self.any_of((&names.relations, name, schema), object, context)
            }
            UseTarget::Function(Reference::Object(position)) => {
                self.once(target, context, |access| access.function(position, context))
            }
            UseTarget::Function(Reference::Name(name, schema)) => {
                let object = |at| UseTarget::Function(Reference::Object(at));
                self.any_of((&names.functions, name, schema), object, context)
            }
            UseTarget::Other(_) => Verdict::default(),
        }
    }

    fn is_temporary(&self, name: usize) -> bool {
        self.doubts.temporary.iter().any(|it| self.model.names.relations.name(it.bytes()) == Some(name))
    }

    /// Where a name may mean several objects, such as overloads, only what holds for all of them is certain.
    fn any_of(
        &mut self,
        (index, name, schema): (&Index, usize, Option<Oid>),
        object: impl Fn(usize) -> UseTarget,
        context: Context<'a>,
    ) -> Verdict<'a> {
        let schema = match (schema, context.path) {
            (None, Some(path)) => match self.resolve(index, name, (path, context)) {
                None => return Verdict::default(),
                found => found,
            },
            _ => schema,
        };
        let mut verdicts = index.members(name, schema).map(|at| self.target(object(at), context));
        let mut verdict = verdicts.next().unwrap_or_default();
        while (verdict.fault.is_some() || verdict.needs_tenant.is_some() || verdict.private.0[0].is_some())
            && let Some(other) = verdicts.next()
        {
            verdict = Verdict {
                fault: other.fault.filter(|fault| fault.cause.is_certain()).and(verdict.fault),
                needs_tenant: other.needs_tenant.and(verdict.needs_tenant),
                private: PrivateTables::default(),
            };
        }
        verdict
    }

    fn once(
        &mut self,
        target: UseTarget,
        context: Context<'a>,
        work: impl FnOnce(&mut Self) -> Verdict<'a>,
    ) -> Verdict<'a> {
        let roles = [context.caller.role.oid, context.reader.role.oid];
        let key =
            (target, roles, context.path, [context.is_role_known, context.is_stored, context.in_trigger]);
        if let Some(verdict) = self.seen.get(&key) {
            return *verdict;
        }
        self.seen.insert(key, Verdict::default());
        let verdict = work(self);
        self.seen.insert(key, verdict);
        verdict
    }

    fn schemas(&self, path: &'a str, context: Context<'a>) -> impl Iterator<Item = Oid> + use<'a> {
        let names = &self.model.names;
        search_path(path).filter_map(move |schema: Identifier| match schema.bytes() {
            b"$user" => names.schemas.get(context.caller.role.name.as_bytes()).copied(),
            name => names.schemas.get(name).copied(),
        })
    }

    /// The first schema on the path that has an object of this name.
    fn resolve(&self, index: &Index, name: usize, (path, context): (&'a str, Context<'a>)) -> Option<Oid> {
        let Model { roles, catalog, .. } = self.model;
        let has_it = |schema: &Oid| index.members(name, Some(*schema)).next().is_some();
        let may_use = |oid: &Oid| {
            !context.is_role_known
                || roles.schema(catalog, *oid).is_some_and(|it| context.caller.are_granted(&it.users))
        };
        let listed = || self.schemas(path, context);
        let implied = Some(PG_CATALOG).filter(|schema| has_it(schema) && listed().all(|it| it != *schema));
        implied.or_else(|| listed().filter(has_it).find(may_use))
    }

    fn function(&mut self, position: usize, mut context: Context<'a>) -> Verdict<'a> {
        let Model { catalog, code, roles, names, marks, .. } = self.model;
        let function = &catalog.functions[position];
        let body = code.functions.get(&position);
        let Some(body) = body.filter(|it| !(context.in_trigger && it.findings.has_branches)) else {
            return Verdict::default();
        };
        if let Some(owner) = roles.with_oid(catalog, function.owner).filter(|_| function.is_security_definer)
        {
            (context.caller, context.is_role_known) = (owner, true);
        }
        (context.reader, context.path) = (context.caller, function.setting("search_path").or(context.path));
        let changes = self.model.effects_of(function.oid)
            | Effects::CHANGES_ROLE.when(function.setting("role").is_some());
        context = context.after(changes);
        let mut verdict = self.body(body, context);
        // A function that looks at the tenant may have its own answer to there being none.
        let checks_tenant = body.findings.has_branches && self.reads(body, Effects::READS_TENANT);
        if checks_tenant || function.setting(&names.tenant_setting).is_some() {
            verdict.needs_tenant = None;
        }
        let is_ignored = marks.ignored.contains(&Object::Function(function.oid));
        if is_ignored || function.is_security_definer || checks_tenant {
            verdict.private = PrivateTables::default();
        }
        verdict.fault = match verdict.fault {
            fault if context.is_stored => fault,
            _ if is_ignored => None,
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
}
