//! Finds objects by name or oid, and numbers them as the nodes of one graph.
//!
//! A name with no schema has a node of its own, which reaches every object of that name. What a statement may do
//! thus never depends on `search_path`, and a thousand identical schemas cost one look-up.

use foldhash::HashMap;

use super::catalog::{Catalog, Command, FIRST_USER_OID, Function, Inputs, Oid};
use super::effects::Effects;
use super::identifier::Qualified;

pub(super) type Node = usize;

/// What any query may reach: casts and operators that need no user's type, and that need not be written out.
pub(super) const ANY_QUERY: Node = 0;
pub(super) const EVENT_TRIGGERS: Node = 1;

/// A type's node for the casts and operators that apply to its values.
pub(super) const TYPE_VALUE: usize = 0;
/// A type's node for making a new value, which also runs a domain's constraints.
pub(super) const TYPE_INPUT: usize = 1;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Reference {
    /// The object at this position in the catalog's list.
    Object(usize),
    /// The objects that have the name of this number, in one schema or in any.
    Name(usize, Option<Oid>),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum UseTarget {
    Relation(Reference, Command),
    Function(Reference),
    Other(Node),
}

/// Something that code uses.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub target: UseTarget,
    /// Whether the code surely means it, so that a refusal may rest on it.
    pub is_certain: bool,
    /// What the code before it did to the role and the path.
    pub viewer_changes: Effects,
}

/// The objects of one kind. Each, and each name, has `slots` nodes.
#[derive(Default)]
pub(super) struct Index {
    first_node: Node,
    slots: usize,
    count: usize,
    by_oid: HashMap<Oid, usize>,
    by_name: HashMap<Box<[u8]>, usize>,
    /// For each name, the schemas and positions of its objects, in order.
    members: Vec<Vec<(Oid, usize)>>,
}

impl Index {
    fn new<'a>(first_node: Node, slots: usize, objects: impl Iterator<Item = (Oid, Oid, &'a str)>) -> Self {
        let mut index = Self { first_node, slots, ..Self::default() };
        for (oid, schema, name) in objects {
            let name = *index.by_name.entry(name.as_bytes().into()).or_insert_with(|| {
                index.members.push(Vec::new());
                index.members.len() - 1
            });
            index.members[name].push((schema, index.count));
            index.by_oid.insert(oid, index.count);
            index.count += 1;
        }
        index.members.iter_mut().for_each(|members| members.sort_unstable());
        index
    }

    pub(super) fn end(&self) -> Node {
        self.name_node(self.members.len(), 0)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(super) fn position(&self, oid: Oid) -> Option<usize> {
        self.by_oid.get(&oid).copied()
    }

    pub(super) fn name(&self, name: &[u8]) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub(super) fn node(&self, position: usize, slot: usize) -> Node {
        self.first_node + position * self.slots + slot
    }

    /// The object whose node this is, if it is one of these.
    pub(super) fn position_of(&self, node: Node) -> Option<usize> {
        node.checked_sub(self.first_node)?.checked_div(self.slots).filter(|position| *position < self.count)
    }

    pub(super) fn name_node(&self, name: usize, slot: usize) -> Node {
        self.node(self.count + name, slot)
    }

    pub(super) fn members(&self, name: usize, schema: Option<Oid>) -> impl Iterator<Item = usize> {
        let all = &self.members[name][..];
        let start = schema.map_or(0, |schema| all.partition_point(|(known, _)| *known < schema));
        let is_wanted = move |(known, _): &&(Oid, usize)| schema.is_none_or(|schema| schema == *known);
        all[start..].iter().take_while(is_wanted).map(|(_, position)| *position)
    }

    pub(super) fn is_in_several_schemas(&self, name: usize) -> bool {
        let members = &self.members[name];
        members.first().map(|it| it.0) != members.last().map(|it| it.0)
    }

    /// From the node of each name to those of its objects.
    pub(super) fn edges(&self) -> impl Iterator<Item = (Node, Node)> {
        let pairs =
            (0..self.members.len()).flat_map(|name| self.members(name, None).map(move |at| (name, at)));
        pairs.flat_map(move |(name, at)| {
            (0..self.slots).map(move |slot| (self.name_node(name, slot), self.node(at, slot)))
        })
    }

    fn each_node(&self, reference: Reference, slot: usize, mut visit: impl FnMut(Node)) {
        match reference {
            Reference::Object(position) => visit(self.node(position, slot)),
            Reference::Name(name, None) => visit(self.name_node(name, slot)),
            Reference::Name(name, schema) => {
                self.members(name, schema).for_each(|at| visit(self.node(at, slot)))
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Names {
    /// False if the database was not read, so that a missing name tells nothing.
    pub is_complete: bool,
    /// In lower case.
    pub tenant_setting: String,
    pub schemas: HashMap<Box<[u8]>, Oid>,
    pub relations: Index,
    pub functions: Index,
    pub types: Index,
    pub operators: Index,
    /// Functions that take a table's row, and so can be called as if they were its columns. With each, whether a
    /// real column has its name.
    pub row_functions: HashMap<Box<[u8]>, bool>,
    /// By position, the users' functions that share their name with another in their schema. A finished model
    /// keeps only those for which it matters which one is meant.
    pub overloads: HashMap<usize, Inputs>,
}

impl Names {
    pub(super) fn new(catalog: &Catalog, tenant_setting: &str) -> Self {
        let relations = catalog.relations.iter().map(|it| (it.oid, it.schema, &*it.name));
        let relations = Index::new(EVENT_TRIGGERS + 1, Command::ALL.len(), relations);
        let functions = catalog.functions.iter().map(|it| (it.oid, it.schema, &*it.name));
        let functions = Index::new(relations.end(), 1, functions);
        let mut types =
            Index::new(functions.end(), 2, catalog.types.iter().map(|it| (it.oid, it.schema, &*it.name)));
        types.by_oid.extend(catalog.types.iter().enumerate().map(|(position, it)| (it.array, position)));
        let operators = catalog.operators.iter().map(|it| (0, 0, it.symbol.as_deref().unwrap_or_default()));
        let operators = Index::new(types.end(), 1, operators);

        /// `record`, `anyelement` and `anycompatible`.
        const ANY_ROW: [Oid; 3] = [2249, 2283, 5077];
        let has_parts = |oid| types.position(oid).is_none_or(|at| !catalog.types[at].parts.is_empty());
        let is_row = |oid: &Oid| ANY_ROW.contains(oid) || *oid >= FIRST_USER_OID && has_parts(*oid);
        let takes_row = |function: &&Function| function.arguments.first().is_some_and(is_row);
        let row_functions = catalog.functions.iter().filter(takes_row);
        let mut row_functions: HashMap<Box<[u8]>, bool> =
            row_functions.map(|it| (it.name.as_bytes().into(), false)).collect();
        for column in catalog.columns.iter().flat_map(|columns| &*columns.list) {
            row_functions.get_mut(column.name.as_bytes()).into_iter().for_each(|is_column| *is_column = true);
        }
        let is_overloaded = |(_, it): &(usize, &Function)| {
            let name = functions.name(it.name.as_bytes()).filter(|_| it.oid >= FIRST_USER_OID);
            name.is_some_and(|name| functions.members(name, Some(it.schema)).nth(1).is_some())
        };
        let overloads = catalog.functions.iter().enumerate().filter(is_overloaded);
        Self {
            overloads: overloads.map(|(at, it)| (at, it.inputs.clone())).collect(),
            is_complete: catalog.is_complete,
            tenant_setting: tenant_setting.to_ascii_lowercase(),
            schemas: catalog.schemas.iter().map(|it| (it.name.as_bytes().into(), it.oid)).collect(),
            row_functions,
            relations,
            functions,
            types,
            operators,
        }
    }

    pub(super) fn node_count(&self) -> usize {
        self.operators.end()
    }

    pub(super) fn find(&self, index: &Index, qualified: &Qualified) -> Option<Reference> {
        let name = index.name(qualified.name.bytes())?;
        let Some(schema) = &qualified.schema else { return Some(Reference::Name(name, None)) };
        let schema = Some(*self.schemas.get(schema.bytes())?);
        index.members(name, schema).next().map(|_| Reference::Name(name, schema))
    }

    pub(super) fn each_node(&self, target: UseTarget, mut visit: impl FnMut(Node)) {
        match target {
            UseTarget::Relation(reference, command) => {
                self.relations.each_node(reference, command as usize, visit)
            }
            UseTarget::Function(reference) => self.functions.each_node(reference, 0, visit),
            UseTarget::Other(node) => visit(node),
        }
    }
}
