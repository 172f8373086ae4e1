//! Reads every function and stored expression into the graph.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::catalog::{Catalog, Function, Oid, Source, Volatility};
use super::effects::Effects;
use super::expression::{Expression, SET_CONFIG};
use super::graph::Graph;
use super::names::{Names, Node, Reference, TYPE_INPUT, Use, UseTarget};
use super::scan::{Language, Scanner};
use super::settings::{Assignment, Duration, Findings};
use super::{OWN_SCHEMAS, compiled};
use crate::protocol::statement::Dialect;

/// A function's body or a view's query.
#[derive(Default)]
pub(super) struct Body {
    pub findings: Findings,
    /// The relations and functions that it surely means.
    pub targets: Vec<UseTarget>,
}

#[derive(Default)]
pub(super) struct Code {
    /// By position in the catalog's lists.
    pub functions: HashMap<usize, Body>,
    pub views: HashMap<usize, Body>,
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
            Source::Aggregate(parts) => parts.iter().for_each(|part| self.call(node, *part)),
            Source::Interpreted => body.findings.effects = Effects::INTERPRETED,
            Source::TooLong => body.findings.effects = Effects::DYNAMIC,
            Source::Library(path) => {
                body.findings.effects = compiled::extension(path, &function.name, function.volatility);
                if let Some(name) = compiled::setting_changed_by(path, &function.name) {
                    let assignment = Assignment { name: Some(name.to_owned()), duration: Duration::Session };
                    body.findings.assign(&assignment, &self.names.tenant_setting);
                }
            }
        }
        // PostgreSQL undoes a SET LOCAL of what the function's own SET clause names.
        if function.setting(&self.names.tenant_setting).is_some() {
            body.findings.effects = body.findings.effects.without(Effects::SETS_TENANT_LOCALLY);
        }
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

    fn scan(&mut self, node: Node, text: &str, language: Language) -> Body {
        let (mut findings, mut uses) = (Findings::default(), Vec::new());
        let mut seen = foldhash::HashSet::default();
        let mut visit = |found: Use| uses.extend(seen.insert(found).then_some(found));
        Scanner::new(self.names, (text.as_bytes(), Dialect::default(), language), &mut findings, &mut visit)
            .run();
        uses.iter().for_each(|found| self.names.each_node(found.target, |to| self.graph.link(node, to)));
        Body { findings, targets: uses.iter().filter(|it| it.is_certain).map(|it| it.target).collect() }
    }

    /// Links `node` to what `expression` uses.
    fn follow(&mut self, node: Node, expression: &Expression) -> Body {
        let names = self.names;
        let mut body = Body::default();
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
