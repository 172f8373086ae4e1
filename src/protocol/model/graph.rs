//! The closure: each object may do whatever the objects that it reaches may do.

use std::sync::Arc;

use foldhash::HashMap;

use super::OWN_SCHEMAS;
use super::catalog::{Catalog, Command, Function, Source, Volatility};
use super::effects::Effects;
use super::names::{Names, Node, TYPE_INPUT, UseTarget};
use super::settings::Findings;

/// The custom settings past this many share the last bit of [`Summary::settings`].
const LAST_BIT: usize = u64::BITS as usize - 1;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Summary {
    pub effects: Effects,
    /// A bit for each custom setting that may be changed for the session.
    settings: u64,
}

impl Summary {
    pub(super) fn add(&mut self, other: Self) {
        self.effects |= other.effects;
        self.settings |= other.settings;
    }
}

/// What each node does by itself, and which others it reaches.
pub(super) struct Graph {
    nodes: Vec<Summary>,
    /// Each is the node that is reached, and then the node that reaches it.
    edges: Vec<(u32, u32)>,
    settings: HashMap<Arc<str>, usize>,
}

impl Graph {
    pub(super) fn new(names: &Names) -> Self {
        let nodes = vec![Summary::default(); names.node_count()];
        let mut graph = Self { nodes, edges: Vec::new(), settings: HashMap::default() };
        for index in [&names.relations, &names.functions, &names.types, &names.operators] {
            index.edges().for_each(|(from, to)| graph.link(from, to));
        }
        graph
    }

    pub(super) fn link(&mut self, from: Node, to: Node) {
        self.edges.push((to as u32, from as u32));
    }

    pub(super) fn mark(&mut self, node: Node, effects: Effects) {
        self.nodes[node].effects |= effects;
    }

    pub(super) fn record(&mut self, node: Node, findings: &Findings) {
        self.mark(node, findings.effects);
        for name in &findings.sets {
            let next = self.settings.len();
            self.nodes[node].settings |=
                1 << LAST_BIT.min(*self.settings.entry(Arc::from(&**name)).or_insert(next));
        }
    }

    pub(super) fn close(mut self, catalog: &Catalog, names: &Names) -> Closure {
        self.edges.sort_unstable();
        self.edges.dedup();
        let mut settings = Vec::from_iter(self.settings);
        settings.sort_unstable_by_key(|(_, bit)| *bit);
        let settings = settings.into_iter().map(|(name, _)| name).collect();
        let mut closure = Closure {
            nodes: self.nodes,
            edges: self.edges,
            sequence_edges: Vec::new(),
            settings,
            within_dynamic_sql: Effects::NONE,
        };
        closure.spread((0..closure.nodes.len()).collect());
        closure.find_private_plans(catalog, names);
        let functions = (0..catalog.functions.len())
            .filter(|at| !matches!(catalog.functions[*at].source, Source::BuiltIn));
        let relations =
            (0..catalog.relations.len()).map(|at| names.relations.node(at, Command::Select as usize));
        let types = (0..catalog.types.len()).map(|at| names.types.node(at, TYPE_INPUT));
        for node in functions.map(|at| names.functions.node(at, 0)).chain(relations).chain(types) {
            closure.within_dynamic_sql |= closure.nodes[node].effects & Effects::UNDETECTABLE;
        }
        closure
    }
}

/// Whether a function with these `effects` is IMMUTABLE although its result varies.
pub(super) fn is_misdeclared(function: &Function, effects: Effects) -> bool {
    function.volatility == Volatility::Immutable
        && !matches!(function.source, Source::BuiltIn | Source::Aggregate(_))
        && effects.has(Effects::VARIES)
}

pub(super) struct Closure {
    nodes: Vec<Summary>,
    edges: Vec<(u32, u32)>,
    /// Those that may lead to a sequence, the other way round.
    sequence_edges: Vec<(u32, u32)>,
    settings: Vec<Arc<str>>,
    /// What some code in the database does that no probe would find. Dynamic SQL and unknown code may call it.
    pub within_dynamic_sql: Effects,
}

impl Closure {
    pub fn has_notifying_code(&self, catalog: &Catalog, names: &Names) -> bool {
        let is_written = |at: &usize| !matches!(catalog.functions[*at].source, Source::BuiltIn);
        let mut written = (0..catalog.functions.len()).filter(is_written);
        written.any(|at| self.nodes[names.functions.node(at, 0)].effects.has(Effects::NOTIFIES))
    }

    /// Passes what `changed` nodes do to all that reach them. A node can only gain bits, so cycles end.
    fn spread(&mut self, mut changed: Vec<Node>) {
        while let Some(node) = changed.pop() {
            let summary = self.nodes[node];
            if summary == Summary::default() {
                continue;
            }
            let start = self.edges.partition_point(|(to, _)| (*to as Node) < node);
            for (_, from) in self.edges[start..].iter().take_while(|(to, _)| *to as Node == node) {
                let from = *from as Node;
                let before = self.nodes[from];
                self.nodes[from].add(summary);
                changed.extend((self.nodes[from] != before).then_some(from));
            }
        }
    }

    fn mark(&mut self, nodes: Vec<Node>, effects: Effects) {
        nodes.iter().for_each(|node| self.nodes[*node].effects |= effects);
        self.spread(nodes);
    }

    /// The planner calls an IMMUTABLE function once, and keeps the result in the plan.
    fn find_private_plans(&mut self, catalog: &Catalog, names: &Names) {
        let functions =
            || catalog.functions.iter().enumerate().map(|(at, it)| (names.functions.node(at, 0), it));
        let misdeclared = functions().filter(|(node, it)| is_misdeclared(it, self.nodes[*node].effects));
        self.mark(misdeclared.map(|(node, _)| node).collect(), Effects::PRIVATE_PLAN);

        // PostgreSQL plans a domain's constraints once for each process, and DISCARD PLANS leaves them.
        let domains = catalog.types.iter().enumerate().filter(|(_, it)| it.checks.is_some());
        let domains = domains.map(|(at, _)| names.types.node(at, TYPE_INPUT));
        let private = domains.filter(|node| self.nodes[*node].effects.has(Effects::PRIVATE_PLAN)).collect();
        self.mark(private, Effects::PROCESS_MEMORY);

        let mut keeps_plans = vec![false; self.nodes.len()];
        for (node, function) in functions() {
            keeps_plans[node] = match function.source {
                Source::PlPgSql(_) | Source::Interpreted | Source::TooLong => true,
                Source::Sql(_) | Source::Parsed(_) => catalog.major_version >= 18,
                _ => false,
            };
        }
        let is_cached = |(to, from): &&(u32, u32)| {
            keeps_plans[*from as Node] && self.nodes[*to as Node].effects.has(Effects::PRIVATE_PLAN)
        };
        let caching = self.edges.iter().filter(is_cached).map(|(_, from)| *from as Node).collect();
        self.mark(caching, Effects::CACHES_PRIVATE_PLANS);
        let own_schemas = OWN_SCHEMAS.map(|name| names.schemas.get(name.as_bytes()).copied());
        let keeping =
            functions().filter(|(node, it)| keeps_plans[*node] && !own_schemas.contains(&Some(it.schema)));
        self.mark(keeping.map(|(node, _)| node).collect(), Effects::KEEPS_PLANS);
    }

    /// The last step, after which most edges are dropped. `tables` are positions in the catalog's list.
    pub(super) fn mark_tenant_rows(&mut self, names: &Names, tables: impl Iterator<Item = usize>) {
        let nodes =
            tables.flat_map(|at| Command::ALL.map(|command| names.relations.node(at, command as usize)));
        self.mark(nodes.collect(), Effects::TENANT_ROWS);
        let leads_to_one =
            |(to, _): &(u32, u32)| self.nodes[*to as Node].effects.has(Effects::USES_SEQUENCES);
        let edges = std::mem::take(&mut self.edges);
        self.sequence_edges =
            edges.iter().copied().filter(leads_to_one).map(|(to, from)| (from, to)).collect();
        self.sequence_edges.sort_unstable();
    }

    /// The nodes that this one reaches and that may use a sequence.
    pub(super) fn towards_sequences(&self, node: Node) -> impl Iterator<Item = Node> {
        let start = self.sequence_edges.partition_point(|(from, _)| (*from as Node) < node);
        self.sequence_edges[start..]
            .iter()
            .take_while(move |(from, _)| *from as Node == node)
            .map(|(_, to)| *to as Node)
    }

    pub(super) fn of(&self, names: &Names, target: UseTarget) -> Summary {
        let mut summary = Summary::default();
        names.each_node(target, |node| summary.add(self.nodes[node]));
        summary
    }

    pub(super) fn settings(&self, summary: Summary) -> impl Iterator<Item = &Arc<str>> {
        let candidates = if summary.settings == 0 { &[][..] } else { &self.settings };
        let is_set = move |(bit, _): &(usize, _)| summary.settings & 1 << LAST_BIT.min(*bit) != 0;
        candidates.iter().enumerate().filter(is_set).map(|(_, name)| name)
    }
}
