//! What an operator has declared in the comments of objects. A mark on a schema holds for all that is in it.

use foldhash::HashSet;

use super::catalog::{Catalog, Object};

pub(super) struct Marks {
    /// `landlord:ignore`: the object is as it is meant to be, so nothing is refused or reported because of it.
    pub ignored: HashSet<Object>,
    /// `landlord:common`: no tenant owns the rows, unless a policy or the configured column says who does.
    pub common: HashSet<Object>,
}

impl Marks {
    pub(super) fn new(catalog: &Catalog) -> Self {
        let with_contents = |marked: &[Object]| {
            let mut marked: HashSet<Object> = marked.iter().copied().collect();
            let relations = catalog.relations.iter().map(|it| (it.schema, Object::Relation(it.oid)));
            let functions = catalog.functions.iter().map(|it| (it.schema, Object::Function(it.oid)));
            for (schema, object) in relations.chain(functions) {
                if marked.contains(&Object::Schema(schema)) {
                    marked.insert(object);
                }
            }
            marked
        };
        Self { ignored: with_contents(&catalog.ignored), common: with_contents(&catalog.common) }
    }
}
