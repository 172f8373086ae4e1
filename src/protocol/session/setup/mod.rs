//! Whom a server is set up for, and what it takes to hand it over to the next client.

mod leftovers;
mod profile;

use self::leftovers::Leftovers;
pub(super) use self::profile::{PlanScope, Profile, layered};
use super::rules::{Checkout, Context};
use crate::protocol::model::{CONSTANT_SETTINGS, Reach};

/// A session's serial number, and how many transactions it has begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Turn(pub u64, pub u64);

#[derive(Default)]
pub(super) struct ServerSetup {
    state: State,
    /// The latest transaction that it ran.
    turn: Option<Turn>,
    seal: String,
    scope: PlanScope,
    leftovers: Leftovers,
    /// The snapshot of the schema by which its statements were judged since it last came from the pool.
    generation: Option<u64>,
    /// A client's statement has run since the pool last swept it.
    is_unswept: bool,
    /// Functions may keep plans that they made for an earlier client.
    has_others_plans: bool,
    /// Listeners may take its notifications for those of the tenant with this id.
    marker: Option<Box<str>>,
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
    /// Whether it has set a setting whose name we do not know, and which must therefore not be reset.
    pub has_unknown_settings: bool,
    pub generation: u64,
    /// Whether it is one batch of plain statements, all of which have arrived.
    pub is_plain_batch: bool,
}

/// What is sent ahead of a client's first statement, besides its context and its settings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Handover {
    /// The settings to reset, if not all.
    pub resets_only: Option<Vec<String>>,
    pub clears: Clears,
    /// Lists the prepared statements, which costs more the more there are.
    pub checks_statements: bool,
    pub discards_plans: bool,
    /// The snapshot that a server from the pool is judged by from here on.
    pub generation: Option<u64>,
    /// The schema has changed, so the cached statements are closed.
    pub evicts_statements: bool,
    /// Tells listeners that the server no longer notifies for the tenant before.
    pub ends_marker: bool,
    /// It has no transaction of its own, and is undone if the client's fails.
    pub is_inline: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Clears {
    #[default]
    Nothing,
    /// Cursors, temporary tables and sequence values, for a client that keeps its server and changes tenant.
    TenantsRows,
    /// Those, locks, listeners and the random seed.
    Everything,
}

impl Handover {
    fn spares(&self, before: Leftovers) -> Leftovers {
        if self.clears == Clears::Everything {
            let constants = before.constants.filter(|_| !self.discards_plans);
            Leftovers { memory: before.memory, constants, ..Leftovers::default() }
        } else {
            before
        }
    }
}

/// `None` if the server is fit for the client as it is. A change of tenant always gets the reset, whatever the
/// model says of the statements before.
fn plan_handover(old: &ServerSetup, new: &Arrival) -> Option<Handover> {
    let is_set_up = matches!(&old.state, State::Applied(profile) if *profile == new.profile);
    let schema_changed = old.generation != Some(new.generation);
    let discards_plans = old.leftovers.plans
        || old.leftovers.constants.is_some_and(|it| it != new.profile.constants())
        || schema_changed && old.generation.is_some();
    let ends_marker = old.marker.as_ref().is_some_and(|id| *id != new.profile.context.id);
    if new.checkout == Checkout::Kept {
        let known =
            old.profile().into_iter().flat_map(Profile::all_settings).map(|setting| setting.0.clone());
        return (!is_set_up).then(|| Handover {
            resets_only: new.has_unknown_settings.then(|| known.collect()),
            clears: if new.changes_tenant { Clears::TenantsRows } else { Clears::Nothing },
            discards_plans: discards_plans && new.changes_tenant,
            evicts_statements: schema_changed && new.changes_tenant,
            checks_statements: false,
            generation: None,
            ends_marker,
            is_inline: false,
        });
    }
    let follows_itself = old.turn == Some(new.previous);
    let checks_statements = old.leftovers.statements || schema_changed && old.generation.is_some();
    // A setting such as `default_transaction_read_only` has had its effect once a transaction has begun.
    let keeps_settings = || matches!(&old.state, State::Applied(profile) if profile.all_settings().eq(new.profile.all_settings()));
    (!is_set_up || schema_changed || old.leftovers.state && !follows_itself).then(|| Handover {
        resets_only: None,
        clears: Clears::Everything,
        checks_statements,
        ends_marker,
        is_inline: new.is_plain_batch
            && !ends_marker
            && !checks_statements
            && !discards_plans
            && keeps_settings(),
        discards_plans,
        evicts_statements: schema_changed,
        generation: Some(new.generation),
    })
}

impl ServerSetup {
    /// `seal` makes the seal for the arriving tenant, and is called only if there is to be a handover.
    pub(super) fn receive(&mut self, arrival: Arrival, turn: Turn, seal: impl FnOnce(&mut String)) {
        self.has_others_plans |= self.turn != Some(arrival.previous) && self.leftovers.constants.is_some();
        if let Some(handover) = plan_handover(self, &arrival) {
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
        self.enter(State::Pending(profile, Handover::default()));
    }

    /// The transaction has failed, and taken its inline handover with it. What the client's statements have left
    /// since, such as a lock, is the client's, so the second handover spares it.
    pub(super) fn roll_back(&mut self) {
        if let Some(profile) = self.profile().cloned() {
            self.state =
                State::Pending(profile, Handover { clears: Clears::TenantsRows, ..Handover::default() });
            self.leftovers.state = true;
        }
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
        self.leftovers = handover.spares(std::mem::take(&mut self.leftovers));
        self.has_others_plans &= !handover.discards_plans;
        self.generation = handover.generation.or(self.generation);
        self.marker.take_if(|_| handover.ends_marker);
        let due = (profile.clone(), handover.clone());
        self.state = State::Applied(profile.clone());
        Some(due)
    }

    fn enter(&mut self, state: State) {
        self.state = state;
        self.scope = self.profile().map(|profile| profile.plan_scope()).unwrap_or_default();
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

    pub(super) fn note_reach(&mut self, reach: &Reach, is_pinned: bool) {
        if let State::Pending(profile, _) | State::Applied(profile) | State::Altered(profile) = &self.state {
            self.leftovers.note_plans(reach, || profile.constants());
            self.leftovers.note(reach, is_pinned, &profile.context);
        }
        self.is_unswept = true;
    }

    /// A marker that names its tenant is on its way.
    pub(super) fn note_marker(&mut self) {
        if self.marker.is_none() {
            self.marker = self.context().map(|context| context.id.clone());
        }
    }

    pub(super) fn has_marker(&self) -> bool {
        self.marker.is_some()
    }

    /// Whether a statement would meet constants that were read for another client, under settings that this one has
    /// changed since it came.
    pub(super) fn has_unfit_plans(&self, reach: &Reach) -> bool {
        let Leftovers { constants, has_changed_constants, .. } = self.leftovers;
        self.has_others_plans
            && reach.keeps_plans()
            && (has_changed_constants
                || reach.may_change_constants()
                || constants != self.profile().map(Profile::constants))
    }

    pub(super) fn discarded_plans(&mut self) {
        self.has_others_plans = false;
    }

    /// A statement sets this setting.
    pub(super) fn note_setting(&mut self, name: &str) {
        self.leftovers.has_changed_constants |= CONSTANT_SETTINGS.contains(&name);
    }

    /// SQL's PREPARE is on its way, which could take a name of ours.
    pub(super) fn note_prepare(&mut self) {
        (self.leftovers.state, self.leftovers.statements) = (true, true);
    }

    /// DISCARD ALL was sent for a client that has gone.
    pub(super) fn forget(&mut self) {
        let leftovers = Leftovers { memory: self.leftovers.memory.take(), ..Leftovers::default() };
        *self = Self { leftovers, marker: self.marker.take(), ..Self::default() };
    }

    pub(super) fn may_serve(&self, context: &Context) -> bool {
        self.leftovers.allow(context)
    }

    pub(super) fn is_unswept(&self) -> bool {
        self.is_unswept
    }

    pub(super) fn swept(&mut self) {
        self.is_unswept = false;
    }
}
