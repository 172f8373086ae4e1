//! How far a table's policies confine a role to the current tenant's rows.

use super::catalog::{Catalog, Column, Command, Oid, PUBLIC, RowPolicy};
use super::expression::{Predicate, Shape, Value};
use super::roles::{Rights, ServerRole};
use super::tenant_source::{TenantSource, TenantSources};

/// How well a condition keeps to the current tenant's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Confinement {
    /// It is always true.
    Open,
    Unreadable,
    /// It rests on the tenant or is marked `landlord:ignore`, and may admit rows when there is no tenant.
    Trusted,
    ToTenant,
    /// It admits no row.
    Closed,
}

/// Which ways of asking for the tenant are believed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trust {
    Setting,
    /// Only a sealed `landlord.tenant_id()`, since SQL can overwrite the setting.
    Seal,
}

/// One of the ways in which a row meets a policy.
#[derive(Clone, Copy)]
pub(super) struct Gate {
    command: Command,
    /// Whether the row is being written, so that WITH CHECK judges it.
    is_new_row: bool,
}

impl Gate {
    pub(super) fn of(command: Command) -> Self {
        Self { command, is_new_row: command == Command::Insert }
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        let commands = [Command::Select, Command::Insert, Command::Update, Command::Delete];
        commands.map(Self::of).into_iter().chain([Self { command: Command::Update, is_new_row: true }])
    }
}

/// A role that uses a table.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub rights: Rights<'a>,
    /// Whether it is the current user, of whom alone `landlord.is_exempt` can be true.
    pub may_be_exempt: bool,
    pub server_role: &'a ServerRole,
}

struct JudgedPolicy {
    /// In the catalog's list.
    position: usize,
    /// Each has a judgement for each [`Trust`].
    using: Option<[Confinement; 2]>,
    check: Option<[Confinement; 2]>,
    admits_exempt_roles: bool,
}

/// The policies of one table.
#[derive(Default)]
pub(super) struct Policies(Vec<JudgedPolicy>);

impl Policies {
    pub(super) fn add(
        &mut self,
        (position, policy): (usize, &RowPolicy),
        (columns, is_ignored): (&[Column], bool),
        sources: &mut TenantSources<'_>,
    ) {
        let floor = if is_ignored { Confinement::Trusted } else { Confinement::Open };
        let [using, check] = [&policy.using, &policy.check].map(|clause| {
            let predicate = &clause.as_deref()?.predicate;
            Some(
                [Trust::Setting, Trust::Seal]
                    .map(|trust| judge(predicate, (columns, trust), sources).max(floor)),
            )
        });
        let admits_exempt_roles =
            policy.expressions().flat_map(|it| &it.functions).any(|oid| sources.is_exemption(*oid));
        self.0.push(JudgedPolicy { position, using, check, admits_exempt_roles });
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether one of them finds a row's tenant in some way other than by a column.
    pub(super) fn rest_on_tenant(&self) -> bool {
        let rests = |it: [Confinement; 2]| {
            (Confinement::Trusted..Confinement::Closed).contains(&it[Trust::Setting as usize])
        };
        self.0.iter().any(|it| it.using.is_some_and(rests))
    }

    /// Each permissive policy that applies, once the restrictive ones have narrowed it, with its position.
    pub(super) fn admissions(
        &self,
        catalog: &Catalog,
        subject: Subject<'_>,
        gate: Gate,
        trust: Trust,
    ) -> impl Iterator<Item = (Confinement, usize)> {
        let policies = self.0.iter().map(|judged| (judged, &catalog.policies[judged.position]));
        let applying = policies.filter(move |(_, it)| it.roles.iter().any(|it| subject.rights.include(*it)));
        let at_gate = move |(judged, policy): (&JudgedPolicy, &RowPolicy)| {
            let clause = judged.check.filter(|_| gate.is_new_row).or(judged.using)?;
            policy.command.is_none_or(|own| own == gate.command).then_some(clause[trust as usize])
        };
        // Where `landlord_access` admits exempt roles too, only an exemption for all commands counts.
        let needs_whole =
            || applying.clone().any(|(judged, it)| it.is_permissive && judged.admits_exempt_roles);
        let exempts = |(_, policy): (_, &RowPolicy)| {
            let is_exempted =
                |role: &Oid| subject.rights.include(*role) && !subject.server_role.can_become(*role);
            grants_exemption(policy)
                && policy.roles.iter().any(is_exempted)
                && (covers_everything(policy) || !needs_whole())
        };
        let is_exempt = subject.may_be_exempt
            && !subject.server_role.is(subject.rights.role.oid)
            && applying.clone().any(exempts);
        let binds = |judged: &JudgedPolicy| !(is_exempt && judged.admits_exempt_roles);
        let restrictive = applying.clone().filter(|(judged, it)| !it.is_permissive && binds(judged));
        let floor = restrictive.filter_map(at_gate).max().unwrap_or(Confinement::Open);
        let permissive = applying.filter(|(_, policy)| policy.is_permissive);
        permissive.filter_map(move |pair| Some((at_gate(pair)?.max(floor), pair.0.position)))
    }

    /// What the policies together let `subject` do, and the position of the most open permissive one.
    pub(super) fn confinement(
        &self,
        catalog: &Catalog,
        subject: Subject<'_>,
        command: Command,
    ) -> (Confinement, usize) {
        let admissions = self.admissions(catalog, subject, Gate::of(command), Trust::Setting);
        admissions.min().unwrap_or((Confinement::Closed, 0))
    }
}

/// An exemption is a permissive policy `USING (true)` for named roles.
fn grants_exemption(policy: &RowPolicy) -> bool {
    let is_true = policy.using.as_ref().is_some_and(|it| matches!(it.predicate, Predicate::Constant(true)));
    is_true && policy.is_permissive && !policy.roles.contains(&PUBLIC)
}

fn covers_everything(policy: &RowPolicy) -> bool {
    policy.command.is_none() && policy.predicates().all(|it| matches!(it, Predicate::Constant(true)))
}

/// The tables of which a row must be visible for `policy` to admit one to `command`.
pub(super) fn parents(policy: &RowPolicy, command: Command) -> impl Iterator<Item = Oid> {
    let clause = policy.check.as_ref().filter(|_| command == Command::Insert).or(policy.using.as_ref());
    let parts = clause.into_iter().flat_map(|clause| match &clause.predicate {
        Predicate::And(parts) => &parts[..],
        only => std::slice::from_ref(only),
    });
    parts.filter_map(
        |it| if let Predicate::Lookup(_, Shape::Parent(parent)) = it { Some(*parent) } else { None },
    )
}

fn judge_value(value: &Value, trust: Trust, sources: &mut TenantSources<'_>) -> Confinement {
    match sources.of_value(value) {
        _ if trust == Trust::Seal && sources.is_forgeable(value) => Confinement::Unreadable,
        Some(TenantSource::Exact) => Confinement::ToTenant,
        Some(_) => Confinement::Trusted,
        None => Confinement::Unreadable,
    }
}

fn judge(
    predicate: &Predicate,
    table @ (columns, trust): (&[Column], Trust),
    sources: &mut TenantSources<'_>,
) -> Confinement {
    use Confinement::{Closed, Open, ToTenant, Trusted, Unreadable};
    match predicate {
        Predicate::Constant(true) => Open,
        Predicate::Constant(false) => Closed,
        Predicate::And(parts) => parts.iter().map(|it| judge(it, table, sources)).fold(Open, Ord::max),
        Predicate::Or(parts) => parts.iter().map(|it| judge(it, table, sources)).fold(Closed, Ord::min),
        Predicate::Equals(_, value) => judge_value(value, trust, sources),
        Predicate::Matches(number, value) => {
            let is_required = columns.iter().any(|it| it.number == *number && it.is_required);
            judge_value(value, trust, sources).min(if is_required { ToTenant } else { Trusted })
        }
        // `admissions` deals with the roles for which it is true.
        Predicate::Call(function) if sources.is_exemption(*function) => Closed,
        Predicate::Lookup(query, _) if trust == Trust::Seal && sources.setting_is_read_by(query) => {
            Unreadable
        }
        Predicate::Lookup(query, shape) => {
            let is_comparison = match shape {
                Shape::Helper(function) => sources.is_comparison(*function),
                Shape::Operator(function, value) => {
                    sources.is_equality(*function) && judge_value(value, trust, sources) == ToTenant
                }
                Shape::Parent(_) | Shape::Other => false,
            };
            match is_comparison {
                true => ToTenant,
                // It cannot be taken apart, so it gets the benefit of the doubt if the tenant plays a part in it.
                false if sources.is_read_by(query) || sources.has_secured_table(query) => Trusted,
                false => Unreadable,
            }
        }
        Predicate::Call(_) | Predicate::Other => Unreadable,
    }
}
