//! Questions about the batch that a transaction starts with, which decide where it runs and what it needs there.

use super::lookahead::Parsed;
use super::outline::{MAX_MESSAGES, whole};
use super::session::Session;
use crate::protocol::model::{Snapshot, Viewer};
use crate::protocol::session::analysis::{Analysis, Classifier};
use crate::protocol::session::frontend::{Request, Target};
use crate::protocol::session::rules::Channel;
use crate::protocol::statement::{Effect, Purpose, Scan};
use crate::protocol::wire::Status;

/// What a batch does with a statement.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Prepare,
    Run,
}

fn is_only_setting(scan: &Scan) -> bool {
    scan.parts().all(|part| part.purpose == Purpose::Setup)
        && scan.effects.iter().any(|located| matches!(located.effect, Effect::Set { .. }))
}

impl Session {
    /// Whether the batch has arrived whole, and every statement in it fits.
    fn all_in_batch(&self, input: &[u8], mut fits: impl FnMut(Use, &[u8], &Analysis) -> bool) -> bool {
        let (mut at, mut parsed) = (0, Parsed::default());
        for _ in 0..MAX_MESSAGES {
            let Some(frame) = whole(&input[at..]) else { return false };
            at += frame.bytes.len();
            let ran =
                self.inspect(frame.request, &mut parsed, |sql, analysis, _| fits(Use::Run, sql, analysis));
            let is_fit = match frame.request {
                Request::Query(_) => return ran == Some(true),
                Request::Sync => return true,
                Request::Bind(_) => ran == Some(true),
                Request::Parse { name, .. } | Request::Describe(Target::Statement(name)) => {
                    parsed.get(name).or_else(|| self.statements.get(name)).is_some_and(|statement| {
                        fits(Use::Prepare, &statement.text.sql, &statement.text.analysis)
                    })
                }
                request => {
                    matches!(request, Request::Describe(_) | Request::Execute { .. } | Request::Close(_))
                }
            };
            if !is_fit {
                return false;
            }
        }
        false
    }

    /// Whether it is a health check or only prepares a choice of tenant, which can wait for nothing.
    pub(super) fn is_brief(&self, input: &[u8]) -> bool {
        self.all_in_batch(input, |used, _, analysis| {
            analysis.scan.is_ping && self.status == Status::Idle
                || used == Use::Prepare && is_only_setting(&analysis.scan)
        })
    }

    /// Whether it may take a lock, keep something, notify, or write after its read-only transaction.
    pub fn needs_primary(&self, input: &[u8], schema: &Snapshot) -> bool {
        let viewer = Viewer { role: &schema.role, search_path: None };
        let (classifier, mut is_needed) =
            (Classifier { schema, viewer, doubts: Default::default(), has_changed: false }, false);
        let mut has_ended = false;
        self.all_in_batch(input, |used, sql, analysis| {
            is_needed = analysis.scan.parts().any(|part| {
                let reach = classifier.reach(sql, analysis, part);
                has_ended |= used == Use::Run && matches!(part.purpose, Purpose::End(_));
                reach.may_lock() || reach.may_hold() || reach.notifies() || has_ended && reach.may_write()
            });
            !is_needed
        });
        is_needed || self.channels.is_some()
    }

    /// The client's channels that its transaction may notice: all, unless it only listens and unlistens by name.
    pub(in crate::protocol::session) fn channels_in_use(&self, input: &[u8]) -> Vec<Channel> {
        let Some(channels) = &self.channels else { return Vec::new() };
        let mut named = Vec::new();
        let names_all = |_, _: &[u8], Analysis { scan, .. }: &Analysis| {
            let mut is_named = |effect: &Effect| match effect {
                Effect::Unlisten(Some(name)) => {
                    named.extend(channels.get(name).cloned());
                    true
                }
                effect => *effect == Effect::Listen,
            };
            scan.is_ping
                || scan.parts().count() == scan.effects.len()
                    && scan.effects.iter().all(|it| is_named(&it.effect))
        };
        if self.status == Status::Idle && self.all_in_batch(input, names_all) {
            named
        } else {
            channels.all()
        }
    }
}
