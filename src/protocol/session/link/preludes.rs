//! What must run just ahead of one of the client's statements: as messages of ours, or added to its Query.

use super::joined::Link;
use super::resets::expression;
use crate::protocol::session::internal::InternalStatement::{DiscardPlans, ShowTransactionNumber};
use crate::protocol::session::pipeline::{Disposition, OnReply};
use crate::protocol::session::server::Portal;
use crate::protocol::session::transaction::{Intended, TenantCheck};
use crate::protocol::statement::{Class, Scope};
use crate::protocol::wire::Status;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Prelude {
    /// Fails if code has changed the tenant.
    CheckTenant(Intended),
    /// The same right after the statement, so that nothing commits which code wrote as another tenant.
    CheckAfter { check: TenantCheck, fits_query: bool },
    /// Puts back the tenant that a one-tenant login has cleared.
    RestoreTenant,
    /// Has functions read their constants anew, under this client's settings.
    DiscardPlans,
    /// Tells listeners whose notifications follow.
    MarkSender(Intended),
    /// Asks how many transactions the server has begun, so that those of a procedure can be charged.
    CountTransactions,
}

/// Each with the index, in its text, of the statement that it goes ahead of.
pub(super) type Preludes = Vec<(usize, Prelude)>;

impl Link<'_> {
    /// Sends the preludes of a Bind or a FunctionCall.
    pub(super) fn send_preludes(&mut self, preludes: &Preludes, portal: Portal) {
        self.server.transaction.after_execute = None;
        if self.session.status != Status::Failed {
            // A failure inside a block of our own must not pass for one of the client's transaction.
            let in_own_block = !self.server.has_run() && self.server.transaction.batch.has_injected_block();
            let disposition = if in_own_block { Disposition::Context } else { Disposition::Swallow };
            preludes.iter().for_each(|&(_, prelude)| self.send_prelude(prelude, portal, disposition));
        }
    }

    /// A lone utility statement may commit or allow no transaction, so nothing can share its own. This sends the
    /// preludes that hold beyond a commit in a transaction before it, and takes them off the list.
    pub(super) fn send_lasting_preludes(&mut self, class: Class, preludes: &mut Preludes) {
        let is_lasting = |prelude| {
            matches!(prelude, Prelude::MarkSender(_) | Prelude::CountTransactions | Prelude::DiscardPlans)
        };
        let batch = &self.server.transaction.batch;
        let starts_transaction = !self.server.has_run() || batch.has_just_committed();
        if class != Class::Utility
            || batch.in_block()
            || !starts_transaction
            || self.session.status == Status::Failed
        {
            return;
        }
        for (_, prelude) in preludes.extract_if(.., |&mut (_, prelude)| is_lasting(prelude)) {
            self.in_own_block(|link| link.send_prelude(prelude, Portal::Unnamed, Disposition::Context));
        }
    }

    fn send_prelude(&mut self, prelude: Prelude, portal: Portal, disposition: Disposition) {
        match prelude {
            Prelude::CheckTenant(intended) => {
                self.check_tenant(TenantCheck { intended, spares_readers: false }, portal)
            }
            Prelude::CheckAfter { check, .. } => self.server.transaction.after_execute = Some(check),
            Prelude::RestoreTenant => self.set_context(Scope::Transaction, portal, disposition),
            Prelude::DiscardPlans => {
                self.server.inject(DiscardPlans, &[], portal, disposition, OnReply::Nothing);
                self.server.setup.discarded_plans();
            }
            Prelude::MarkSender(intended) => self.mark_sender(intended, portal, disposition),
            Prelude::CountTransactions => {
                self.server.inject(
                    ShowTransactionNumber,
                    &[],
                    portal,
                    disposition,
                    OnReply::TransactionNumber,
                );
                self.server.transaction.probe.count_transactions();
            }
        }
    }

    /// A prelude as a statement for a Query.
    pub(super) fn prelude_block(&self, prelude: Prelude) -> Option<String> {
        let setting = expression(&self.session.rules.tenant_setting);
        Some(match prelude {
            Prelude::CheckTenant(intended) => {
                self.checking_block(TenantCheck { intended, spares_readers: false }) + ";"
            }
            Prelude::CheckAfter { .. } => return None,
            Prelude::RestoreTenant => format!(
                "DO $$BEGIN PERFORM pg_catalog.set_config({setting}, {}, true); END$$;",
                expression(self.expected_id(Intended::ServersTenant))
            ),
            Prelude::DiscardPlans => "DISCARD PLANS;".to_owned(),
            Prelude::MarkSender(intended) => self.marking_block(intended),
            // Beside other statements, a procedure cannot commit.
            Prelude::CountTransactions => return None,
        })
    }
}
