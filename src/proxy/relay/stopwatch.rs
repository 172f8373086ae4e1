//! Times a transaction's statements, for their tenant's list of the heaviest.

use std::time::Instant;

use super::Relay;
use crate::protocol::session::Progress;

#[derive(Default)]
pub(super) struct Stopwatch {
    /// When the first of the statements that the server still works on was sent.
    since: Option<Instant>,
    /// How many of them there were when the latest was shown as running.
    shown: usize,
}

impl Relay {
    /// Starts the watch for statements that have been sent, or stops it if the server has finished them.
    pub(super) fn time_statements(&mut self, watch: &mut Stopwatch) {
        let Some(server) = self.lease.as_mut().map(|lease| &mut lease.session) else { return };
        if !server.is_working() {
            return self.stop_watch(watch);
        }
        if let sent @ [.., latest] = &server.sent_statements()[..]
            && std::mem::replace(&mut watch.shown, sent.len()) != sent.len()
        {
            watch.since.get_or_insert_with(Instant::now);
            self.io.registration.update(|live| live.statement = Some(latest.text.clone()));
        }
    }

    /// PostgreSQL answers the statements of a Query or batch together, so they share its time equally.
    pub(super) fn stop_watch(&mut self, watch: &mut Stopwatch) {
        let Some((since, lease)) = std::mem::take(watch).since.zip(self.lease.as_mut()) else { return };
        let has_run = lease.session.progress() != Progress::Retry;
        let sent = lease.session.sent_statements();
        let each = since.elapsed() / sent.len().max(1) as u32;
        for template in sent.drain(..).filter(|_| has_run) {
            self.state.statements.record(&self.destination.account, &template.summary, each);
        }
    }
}
