//! Whether row security binds a session on the table that a name means.

use super::identifier::{Qualified, search_path};
use super::names::Reference;
use super::{Model, Viewer};
use crate::protocol::statement::{Dialect, Lexer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowSecurity {
    Applies,
    DoesNotApply,
    /// Only the server can tell. The name's schema, if it has one, is on the search path.
    Unknown,
}

impl Model {
    /// `is_current` is false if tables may have been made or protected since the model was read.
    pub(crate) fn row_security(
        &self,
        (table, dialect): (&[u8], Dialect),
        viewer: &Viewer<'_>,
        is_current: bool,
    ) -> RowSecurity {
        let rights = self.roles.named(&self.catalog, viewer.role);
        let bypasses = rights.is_some_and(|it| it.role.is_superuser || it.role.bypasses_row_security);
        let table = Qualified::read(&mut Lexer::new(table, dialect));
        let Some(table) = table.filter(|table| !bypasses && !table.is_temporary()) else {
            return RowSecurity::DoesNotApply;
        };
        if let (Some(Reference::Name(name, schema)), Some(rights)) =
            (self.names.find(&self.names.relations, &table), rights)
        {
            let tables = || self.names.relations.members(name, schema);
            let is_bound = |position| self.bypass(position, rights).is_none();
            if tables().all(is_bound) {
                return RowSecurity::Applies;
            } else if is_current && !tables().any(is_bound) {
                return RowSecurity::DoesNotApply;
            }
        }
        let path = viewer.search_path.or_else(|| Some(rights?.default_path(&self.catalog)));
        let is_searched = |schema| search_path(path.unwrap_or_default()).any(|listed| listed == schema);
        if table.schema.is_none_or(is_searched) { RowSecurity::Unknown } else { RowSecurity::DoesNotApply }
    }
}
