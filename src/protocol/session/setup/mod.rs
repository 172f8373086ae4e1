//! Whom a server is set up for, and what it takes to hand it over to the next client.

mod profile;

pub(super) use self::profile::{PlanScope, Profile, layered};
use super::rules::{Checkout, Context};

/// A session's serial number, and how many transactions it has begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Turn(pub u64, pub u64);

#[derive(Default)]
pub(super) struct ServerSetup {
    state: State,
    /// The latest transaction that it ran.
    turn: Option<Turn>,
    seal: String,
    scope: PlanScope,
    /// Whether a cached plan may have a tenant baked into it.
    plans_leak: bool,
    /// A client's statement has run since it was last cleared, so a function may have left a lock or the like.
    has_leftovers: bool,
}

#[derive(Default)]
enum State {
    #[default]
    Unknown,
    /// The handover has yet to be sent.
    Pending(Profile, Handover),
    Applied(Profile),
    /// It serves this profile, but its settings have been changed in ways that we do not know in full.
    Altered(Profile),
}

/// The transaction that is about to start on a server.
pub(super) struct Arrival {
    pub profile: Profile,
    pub checkout: Checkout,
    /// The client's previous transaction.
    pub previous: Turn,
    /// Whether the client last ran as another tenant.
    pub changes_tenant: bool,
    pub plans_leak: bool,
}

/// What a handover clears besides the settings, which it always resets and applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Handover {
    pub clears: Clears,
    /// Functions keep plans of their own, which may have a tenant baked in.
    pub discards_plans: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Clears {
    Nothing,
    /// Cursors, temporary tables and sequence values, for a client that keeps its server and changes tenant.
    TenantsRows,
    /// Those, locks, listeners and the random seed. The prepared statements are checked, too.
    Everything,
}

/// `None` if the server is as this client's previous transaction left it.
fn plan_handover(old: &ServerSetup, new: &Arrival) -> Option<Handover> {
    let is_set_up = matches!(&old.state, State::Applied(profile) if *profile == new.profile);
    if is_set_up && old.turn == Some(new.previous) && old.plans_leak == new.plans_leak {
        return None;
    }
    let clears = match new.checkout {
        Checkout::Fresh => Clears::Everything,
        Checkout::Kept if new.changes_tenant => Clears::TenantsRows,
        Checkout::Kept => Clears::Nothing,
    };
    Some(Handover { clears, discards_plans: new.plans_leak })
}

impl ServerSetup {
    /// `seal` makes the seal for the arriving tenant, and is called only if there is to be a handover.
    pub(super) fn receive(&mut self, arrival: Arrival, turn: Turn, seal: impl FnOnce(&mut String)) {
        if let Some(handover) = plan_handover(self, &arrival) {
            self.plans_leak = arrival.plans_leak;
            self.reseal(&arrival.profile, seal);
            self.enter(State::Pending(arrival.profile, handover));
        }
        self.turn = Some(turn);
    }

    /// The running transaction has chosen a tenant, and sets that itself.
    pub(super) fn retarget(&mut self, profile: Profile, seal: impl FnOnce(&mut String)) {
        self.reseal(&profile, seal);
        self.enter(State::Altered(profile));
    }

    /// The client's statements have changed its settings to these.
    pub(super) fn follow(&mut self, profile: Profile) {
        let is_exact = matches!(self.state, State::Applied(_));
        self.enter(if is_exact { State::Applied(profile) } else { State::Altered(profile) });
    }

    /// DISCARD ALL has cleared the server, so it needs this profile again.
    pub(super) fn discarded(&mut self, profile: Profile) {
        self.enter(State::Pending(profile, Handover { clears: Clears::Nothing, discards_plans: false }));
    }

    /// Makes sure of a handover before the next transaction, even of the same client.
    pub(super) fn distrust(&mut self) {
        if let State::Applied(profile) = &self.state {
            self.state = State::Altered(profile.clone());
        }
    }

    /// The handover that is due, which the caller must now send.
    pub(super) fn take_handover(&mut self) -> Option<(Profile, Handover)> {
        let State::Pending(profile, handover) = &self.state else { return None };
        let due = (profile.clone(), *handover);
        self.state = State::Applied(profile.clone());
        Some(due)
    }

    fn enter(&mut self, state: State) {
        self.state = state;
        self.scope = self.profile().map(|profile| profile.plan_scope(self.plans_leak)).unwrap_or_default();
    }

    fn reseal(&mut self, profile: &Profile, seal: impl FnOnce(&mut String)) {
        self.seal.clear();
        if !profile.context.id.is_empty() {
            seal(&mut self.seal);
        }
    }

    pub(super) fn is_pending(&self) -> bool {
        matches!(self.state, State::Pending(..))
    }

    /// Whose transaction it runs or ran last.
    pub(super) fn profile(&self) -> Option<&Profile> {
        match &self.state {
            State::Unknown => None,
            State::Pending(profile, _) | State::Applied(profile) | State::Altered(profile) => Some(profile),
        }
    }

    pub(super) fn context(&self) -> Option<&Context> {
        self.profile().map(|profile| &*profile.context)
    }

    /// Empty where there is no seal, or no tenant.
    pub(super) fn seal(&self) -> &str {
        &self.seal
    }

    pub(super) fn scope(&self) -> &PlanScope {
        &self.scope
    }

    pub(super) fn has_leftovers(&self) -> bool {
        self.has_leftovers
    }

    pub(super) fn set_leftovers(&mut self, has_leftovers: bool) {
        self.has_leftovers = has_leftovers;
    }
}
