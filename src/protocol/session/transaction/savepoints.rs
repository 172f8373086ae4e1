//! What the tenant was at each savepoint, for a login that can change it.

use super::tenant::TenantTracker;
use crate::protocol::statement::{Dialect, Lexer};

/// Older savepoints are forgotten, and a rollback to one leaves the tenant as it is.
const MAX_SAVEPOINTS: usize = 256;

#[derive(Default)]
pub struct Savepoints(Vec<(Vec<u8>, TenantTracker)>);

impl Savepoints {
    /// Follows a statement, if it makes, releases or returns to a savepoint.
    pub fn follow(&mut self, statement: &[u8], dialect: Dialect, tenant: &mut TenantTracker) {
        let mut words = Lexer::new(statement, dialect);
        let Some(verb) = words.next() else { return };
        let Some(name) = words.last().and_then(|name| name.identifier()) else { return };
        let place = self.0.iter().rposition(|savepoint| savepoint.0 == name);
        if verb.is("savepoint") {
            self.0.drain(..self.0.len().saturating_sub(MAX_SAVEPOINTS));
            self.0.push((name, *tenant));
        } else if let Some(place) = place.filter(|_| verb.is("release")) {
            self.0.truncate(place);
        } else if let Some(place) = place.filter(|_| verb.is("rollback")) {
            self.0.truncate(place + 1);
            tenant.return_to(self.0[place].1);
        }
    }
}
