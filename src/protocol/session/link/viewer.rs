//! Tells the transaction's tracker of each change of the role and `search_path`.

use super::joined::Link;
use crate::protocol::session::rules::lookup;
use crate::protocol::statement::{Class, Dialect, Lexer, Part, Purpose};

impl Link<'_> {
    /// A statement sets `name`. No value means one that is computed.
    pub(super) fn follow_setting(&mut self, name: &str, value: Option<&[u8]>) {
        self.server.setup.note_setting(name);
        let viewer = &mut self.server.transaction.viewer;
        let setting = match name {
            "role" | "session_authorization" => &mut viewer.role,
            "search_path" => &mut viewer.search_path,
            _ => return,
        };
        match value {
            Some(value) => setting.set(Some(String::from_utf8_lossy(value).into_owned())),
            None => setting.is_unknown = true,
        }
    }

    /// No name means all but the role.
    pub(super) fn follow_reset(&mut self, name: Option<&str>) {
        let (kept, name) = (self.lost_by_reset(name), name.unwrap_or("search_path"));
        let (viewer, value) = (&mut self.server.transaction.viewer, lookup(&kept, name).map(str::to_owned));
        match name {
            "role" | "session_authorization" => viewer.role.set(value),
            "search_path" => viewer.search_path.set(value),
            _ => {}
        }
    }

    /// Notes a statement, whose text is `sql`, that undoes what was set before it.
    pub(super) fn follow_rollback(&mut self, part: &Part, sql: &[u8]) {
        let rolls_back =
            || part.class == Class::Control && Lexer::new(sql, Dialect::default()).eat(&["rollback"]);
        if matches!(part.purpose, Purpose::End(_)) || rolls_back() {
            self.server.transaction.viewer.rewind();
        }
    }
}
