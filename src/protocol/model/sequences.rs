//! Which sequences a statement may advance.

use std::collections::VecDeque;

use foldhash::HashSet;

use super::catalog::{Oid, RelationKind};
use super::identifier::search_path;
use super::names::{Reference, Use, UseTarget};
use super::scan::{Language, Scanner};
use super::settings::Findings;
use super::{Model, Viewer};
use crate::protocol::statement::Dialect;

/// How many objects are looked at for one statement.
const MAX_VISITED: usize = 4096;

impl Model {
    /// Those of identity columns and those that code names by a constant, the nearest first.
    pub(crate) fn sequences(&self, statement: &[u8], dialect: Dialect, viewer: &Viewer<'_>) -> Vec<Oid> {
        let (names, searched) = (&self.names, self.searched_schemas(viewer));
        let mut pending = VecDeque::new();
        let mut visit = |Use { target, .. }| match target {
            // Tenants with a schema each have a table of this name each.
            UseTarget::Relation(Reference::Name(name, None), command) => {
                for schema in &searched {
                    let target = UseTarget::Relation(Reference::Name(name, Some(*schema)), command);
                    names.each_node(target, |node| pending.push_back(node));
                }
            }
            _ => names.each_node(target, |node| pending.push_back(node)),
        };
        Scanner::new(names, (statement, dialect, Language::Statement), &mut Findings::default(), &mut visit)
            .run();
        let (mut seen, mut found) = (HashSet::default(), Vec::new());
        while let Some(node) = pending.pop_front().filter(|_| seen.len() < MAX_VISITED) {
            if seen.insert(node) {
                let relation = names.relations.position_of(node).map(|at| &self.catalog.relations[at]);
                found.extend(relation.filter(|relation| relation.kind == RelationKind::Sequence));
                pending.extend(self.closure.towards_sequences(node));
            }
        }
        found.sort_by_key(|sequence| !searched.contains(&sequence.schema));
        found.into_iter().map(|sequence| sequence.oid).collect()
    }

    fn searched_schemas(&self, viewer: &Viewer<'_>) -> Vec<Oid> {
        let rights = self.roles.named(&self.catalog, viewer.role);
        let path = viewer.search_path.or_else(|| Some(rights?.default_path(&self.catalog)));
        let schemas = search_path(path.unwrap_or_default()).filter_map(|schema| match schema.bytes() {
            b"$user" => self.names.schemas.get(viewer.role.as_bytes()),
            name => self.names.schemas.get(name),
        });
        schemas.copied().collect()
    }
}
