//! Reads every function and stored expression into the graph.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::catalog::{Catalog, Command, Function, Oid, Source, Volatility};
use super::effects::Effects;
use super::expression::{Expression, SET_CONFIG};
use super::graph::Graph;
use super::identifier::Identifier;
use super::names::{Index, Names, Node, Reference, TYPE_INPUT, Use, UseTarget};
use super::scan::{Language, Scanner, without_escapes};
use super::settings::{Assignment, Duration, Findings, NewValue};
use super::{OWN_SCHEMAS, compiled};
use crate::protocol::statement::Dialect;

/// A function's body or a view's query.
#[derive(Default)]
pub(super) struct Body {
    pub findings: Findings,
    /// The relations and functions that it surely means.
    pub targets: Vec<UseTarget>,
    /// The functions that decide which rows a view shows.
    pub filters: Vec<Oid>,
    /// Whether a constant does.
    pub filters_by_constant: bool,
}

#[derive(Default)]
pub(super) struct Code {
    /// By position in the catalog's lists.
    pub functions: HashMap<usize, Body>,
    pub views: HashMap<usize, Body>,
    /// The rules that answer a write with a query, and the triggers that have no condition, by relation.
    pub queries: HashMap<(usize, Command), Vec<Body>>,
    pub triggers: HashMap<(usize, Command), Vec<usize>>,
    /// Every custom setting that is read or set.
    pub settings: BTreeSet<String>,
}

impl Code {
    pub(super) fn read(catalog: &Catalog, names: &Names) -> (Self, Graph) {
        let mut builder = Builder { catalog, names, graph: Graph::new(names), code: Self::default() };
        let own_schemas = OWN_SCHEMAS.map(|name| names.schemas.get(name.as_bytes()).copied());
        for (position, function) in catalog.functions.iter().enumerate() {
            if own_schemas.contains(&Some(function.schema)) {
                builder.own_function(position, function);
            } else {
                builder.function(position, function);
            }
        }
        builder.link_relations();
        builder.link_types();
        (builder.code, builder.graph)
    }
}

pub(super) struct Builder<'a> {
    pub catalog: &'a Catalog,
    pub names: &'a Names,
    pub graph: Graph,
    pub code: Code,
}

impl Builder<'_> {
    /// Those that are IMMUTABLE are so on purpose. `landlord.folded_key()` depends on the server connection alone,
    /// and `landlord.is_exempt()` on the role, for each of which PostgreSQL plans anew.
    fn own_function(&mut self, position: usize, function: &Function) {
        const TRIGGERS: [Oid; 2] = [2279, 3838];
        let effects = match function.volatility {
            _ if &*function.name == "tenant_id" => {
                // Only the sealed version needs its owner's rights, to read the key.
                let unsealed = Effects::READS_TENANT_UNSEALED.when(!function.is_security_definer);
                Effects::VARIES | Effects::READS_SETTING | Effects::READS_TENANT | unsealed
            }
            Volatility::Immutable => Effects::NONE,
            Volatility::Volatile if !TRIGGERS.contains(&function.result) => {
                Effects::VARIES | Effects::WRITES | Effects::CHANGES_SCHEMA
            }
            _ => Effects::VARIES,
        };
        self.graph.mark(self.names.functions.node(position, 0), effects);
    }

    fn function(&mut self, position: usize, function: &Function) {
        let node = self.names.functions.node(position, 0);
        let mut body = Body::default();
        match &function.source {
            Source::BuiltIn => {
                return self.graph.mark(node, compiled::built_in(&function.name, function.volatility));
            }
            Source::Sql(text) => body = self.scan(node, text, Language::Sql),
            Source::PlPgSql(text) => body = self.scan(node, text, Language::PlPgSql),
            Source::Parsed(expression) => body = self.follow(node, expression),
            Source::Aggregate(parts) | Source::Alias(parts) => {
                parts.iter().for_each(|part| self.call(node, *part))
            }
            Source::Interpreted => body.findings.effects = Effects::INTERPRETED,
            Source::TooLong => body.findings.effects = Effects::DYNAMIC,
            Source::Library(path) => {
                body.findings.effects = compiled::extension(path, &function.name, function.volatility);
                if let Some(name) = compiled::setting_changed_by(path, &function.name) {
                    let assignment = Assignment {
                        name: Some(name.to_owned()),
                        duration: Duration::Session,
                        value: NewValue::Computed,
                    };
                    body.findings.assign(&assignment, &self.names.tenant_setting);
                }
            }
        }
        apply_set_clauses(function, &mut body.findings, &self.names.tenant_setting);
        body.findings.effects |=
            Effects::PROCESS_MEMORY.when(self.has_ambiguous_types(function, &body.findings));
        self.record(node, &body.findings);
        self.graph.mark(node, Effects::VARIES.when(function.volatility != Volatility::Immutable));
        if let Some(defaults) = &function.defaults {
            self.attach(node, defaults);
        }
        function
            .arguments
            .iter()
            .chain([&function.result])
            .for_each(|oid| self.use_type(node, *oid, TYPE_INPUT));
        self.code.functions.insert(position, body);
    }

    /// PL/pgSQL looks up the types of variables once for each process, under the path of its first caller. A copy of
    /// a function in each tenant's schema has one tenant's path every time.
    fn has_ambiguous_types(&self, function: &Function, findings: &Findings) -> bool {
        let Names { relations, types, functions, .. } = self.names;
        let is_copy =
            functions.name(function.name.as_bytes()).is_some_and(|it| functions.is_in_several_schemas(it));
        let is_ambiguous = |index: &Index, name: &Identifier| {
            index.name(name.bytes()).is_some_and(|name| {
                index.is_in_several_schemas(name)
                    && !(is_copy && index.members(name, Some(function.schema)).next().is_some())
            })
        };
        function.setting("search_path").is_none()
            && findings.declared.iter().any(|name| is_ambiguous(relations, name) || is_ambiguous(types, name))
    }

    fn scan(&mut self, node: Node, text: &str, language: Language) -> Body {
        let (mut findings, mut uses) = (Findings::default(), Vec::new());
        let mut seen = foldhash::HashSet::default();
        let mut visit =
            |found: Use| uses.extend(seen.insert((found.target, found.is_certain)).then_some(found));
        let text = without_escapes(text.as_bytes(), Dialect::default());
        Scanner::new(self.names, (&text, Dialect::default(), language), &mut findings, &mut visit).run();
        uses.iter().for_each(|found| self.names.each_node(found.target, |to| self.graph.link(node, to)));
        let targets = uses.iter().filter(|it| it.is_certain).map(|it| it.target).collect();
        Body { findings, targets, ..Body::default() }
    }

    /// Links `node` to what `expression` uses.
    fn follow(&mut self, node: Node, expression: &Expression) -> Body {
        let names = self.names;
        let mut body = Body {
            filters: expression.filters.clone(),
            filters_by_constant: expression.filters_by_constant,
            ..Body::default()
        };
        (body.findings.effects, body.findings.has_branches) = (expression.effects, expression.has_branches);
        expression.reads.iter().for_each(|name| body.findings.read(name, &names.tenant_setting));
        expression.assignments.iter().for_each(|it| body.findings.assign(it, &names.tenant_setting));
        expression.domains.iter().for_each(|oid| self.use_type(node, *oid, TYPE_INPUT));
        expression.sequences.iter().for_each(|oid| self.advance(node, *oid));
        let functions = expression.functions.iter().map(|oid| {
            names.functions.position(*oid).map(|position| UseTarget::Function(Reference::Object(position)))
        });
        let relations = expression.relations.iter().map(|(oid, command)| {
            names
                .relations
                .position(*oid)
                .map(|position| UseTarget::Relation(Reference::Object(position), *command))
        });
        for target in functions.chain(relations) {
            body.findings.effects |= match target {
                None => Effects::UNKNOWN,
                Some(UseTarget::Relation(..)) => Effects::VARIES,
                Some(_) => Effects::NONE,
            };
            target.inspect(|target| names.each_node(*target, |to| self.graph.link(node, to)));
            body.targets.extend(target);
        }
        body
    }

    /// Has `node` do all that `expression` does.
    pub(super) fn attach(&mut self, node: Node, expression: &Expression) -> Body {
        let body = self.follow(node, expression);
        self.record(node, &body.findings);
        body
    }

    fn record(&mut self, node: Node, findings: &Findings) {
        self.graph.record(node, findings);
        self.graph.mark(node, findings.tenant_change());
        self.code.settings.extend(findings.mentions.iter().cloned());
    }

    /// Has `node` call a function with arguments that cannot be seen.
    pub(super) fn call(&mut self, node: Node, function: Oid) {
        match self.names.functions.position(function) {
            _ if function == SET_CONFIG => self.graph.mark(node, Effects::SETS_COMPUTED_NAME),
            Some(position) => self.graph.link(node, self.names.functions.node(position, 0)),
            None => self.graph.mark(node, Effects::UNKNOWN),
        }
    }

    pub(super) fn use_type(&mut self, node: Node, oid: Oid, slot: usize) {
        if let Some(position) = self.names.types.position(oid) {
            self.graph.link(node, self.names.types.node(position, slot));
        }
    }
}

fn apply_set_clauses(function: &Function, findings: &mut Findings, tenant_setting: &str) {
    // PostgreSQL undoes the clause, and any SET LOCAL of the same name, when the function returns.
    if let Some(value) = function.setting(tenant_setting) {
        findings.effects = findings.effects.without(Effects::SETS_TENANT_LOCALLY);
        findings.effects |= Effects::SURELY_SETS_TENANT | Effects::HIDES_TENANT;
        findings.tenants.push(NewValue::Constant(value.as_bytes().into()));
    }
    let is_temporary = function.setting("search_path").is_some_and(super::identifier::begins_with_temporary);
    findings.effects |=
        Effects::TEMP_OBJECT.when(is_temporary && findings.effects.has(Effects::CHANGES_SCHEMA));
}
