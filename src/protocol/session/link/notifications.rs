//! LISTEN and NOTIFY: lends a server the client's channels, takes them back, and marks who notifies.

use super::joined::Link;
use crate::protocol::model::Reach;
use crate::protocol::session::client::MAX_CHANNELS;
use crate::protocol::session::internal::InternalStatement::{MarkSender, ShowChannels, Unlisten};
use crate::protocol::session::pipeline::{Disposition, OnReply};
use crate::protocol::session::rules::Binding;
use crate::protocol::session::server::Portal;
use crate::protocol::session::transaction::{Findings, Intended, TenantTracker};
use crate::protocol::wire::read::Reader;
use crate::protocol::wire::{Message, PgError, Severity, SqlState};
use crate::protocol::{seal, sender};

impl Link<'_> {
    /// Has the server listen, ahead of the transaction, on the channels that were found to matter to it.
    pub(super) fn lend_channels(&mut self) {
        let names =
            self.server.transaction.lent_channels.iter().map(hex::encode).collect::<Vec<_>>().join(",");
        if names.is_empty() {
            return;
        }
        let block = format!(
            "DO $$DECLARE name pg_catalog.text; BEGIN FOREACH name IN ARRAY '{{{names}}}'::pg_catalog.text[] LOOP \
             EXECUTE pg_catalog.format('LISTEN %I', \
             pg_catalog.convert_from(pg_catalog.decode(name, 'hex'), pg_catalog.getdatabaseencoding())); END LOOP; END$$"
        );
        self.in_own_block(|link| {
            link.server.statements.run_once(&mut link.server.pipeline, &block, Disposition::Context)
        });
        self.server.transaction.probe.suspect_pins();
    }

    /// The part of a probe that takes over what the server listens on.
    pub(super) fn ask_channels(&mut self) {
        self.server.inject(ShowChannels, &[], Portal::Unnamed, Disposition::Probe, OnReply::Channels);
        self.server.step(Unlisten, Disposition::Probe);
    }

    pub(super) fn adopt_channels(&mut self, findings: &Findings) {
        if findings.channels.is_empty() && self.session.channels.is_none() {
            return;
        }
        let channels = self.session.channels.get_or_insert_default();
        channels.update(&self.server.transaction.lent_channels, &findings.channels);
        if channels.len() > MAX_CHANNELS {
            let refused: Vec<_> = channels.all().split_off(MAX_CHANNELS);
            channels.update(&refused, &[]);
            let message = format!("a client may listen on at most {MAX_CHANNELS} channels");
            PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message).write(Severity::Error, self.reply());
        }
    }

    /// A client's notifications come from the listening connection. Only what its own transaction sends on a channel
    /// that it has just added is too early for that.
    pub(super) fn is_own_notification(&self, message: Message<'_>) -> bool {
        let mut body = Reader(message.body());
        let is_new = |channel: &[u8]| {
            channel != sender::CHANNEL.as_bytes()
                && self.session.channels.as_ref().is_none_or(|channels| channels.get(channel).is_none())
        };
        self.server.has_run()
            && body.i32() == Some(self.server.backend.pid)
            && body.cstr().is_some_and(is_new)
    }

    /// Notes a statement that may notify, and tells whom the marker ahead of it names, if it needs one. `text` is
    /// the statement's own.
    pub(super) fn note_notify(
        &mut self,
        reach: &Reach,
        text: [&[u8]; 2],
        tenant: TenantTracker,
    ) -> Option<Intended> {
        if !reach.notifies() && !reach.is_opaque() {
            return None;
        }
        self.session.channels.iter_mut().for_each(|channels| channels.note_notify());
        // A marker makes a commit wait its turn for PostgreSQL's queue, so none is sent where nothing could notify.
        let mentions_notify = |text: &&[u8]| text.windows(6).any(|word| word.eq_ignore_ascii_case(b"notify"));
        let may_notify = reach.notifies()
            || self.session.rules.marks_opaque
            || self.schema.model.has_notifying_code()
            || self.session.pin.is_some() && reach.has_unknown_name()
            || text.iter().any(mentions_notify);
        let is_standby = self.server.reported.get("in_hot_standby") == Some(b"on");
        if !may_notify || is_standby || self.session.binding == Binding::Free {
            return None;
        }
        if tenant.sender() == Intended::ServersTenant {
            self.server.setup.note_marker();
        }
        self.server.setup.has_marker().then(|| tenant.sender())
    }

    pub(super) fn mark_sender(&mut self, intended: Intended, portal: Portal, disposition: Disposition) {
        let id = hex::encode(self.expected_id(intended));
        let seal =
            if id.is_empty() { &*self.server.backend.seal_of_nobody } else { self.server.setup.seal() }
                .to_owned();
        self.server.inject(
            MarkSender,
            &[id.as_bytes(), seal.as_bytes()],
            portal,
            disposition,
            OnReply::Nothing,
        );
    }

    /// The same inside a Query, whose text must not show a tenant's seal.
    pub(super) fn marking_block(&self, intended: Intended) -> String {
        let id = hex::encode(self.expected_id(intended));
        let seal = match id.is_empty() {
            true => format!("'{}'", self.server.backend.seal_of_nobody),
            false => format!("pg_catalog.current_setting('{}', true)", seal::SETTING),
        };
        format!("DO $$BEGIN PERFORM {}; END$$;", sender::call(&format!("'{id}'"), &seal))
    }
}
