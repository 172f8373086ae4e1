//! Who a client is, and where its next transaction goes, by the configuration of the moment.

use std::sync::Arc;
use std::time::SystemTime;

use postgres_protocol::escape::escape_identifier;

use crate::catalog;
use crate::config::tenancy::{Access, Placement, Status, Tenant, TenantId, User};
use crate::config::{Config, DatabaseName, PoolMode};
use crate::pool::Route;
use crate::pool::metering::Account;
use crate::protocol::seal::Claims;
use crate::protocol::session::{Binding, Budget, Context, LimitsSource, Rules};
use crate::protocol::wire::{PgError, SqlState};
use crate::proxy::state::State;

/// What one client may have prepared. It bounds the pooler's memory; the servers' is bounded by the configuration.
const CLIENT_STATEMENTS: Budget = Budget { count: 20_000, bytes: 64 << 20 };

pub(super) struct Identity {
    pub(super) user: Arc<User>,
    /// False for a user that is in no directory, and so cannot be removed from one.
    pub(super) listed: bool,
    pub(super) database: DatabaseName,
    /// The tenant for the whole connection, as it was at login.
    pub(super) tenant: Option<Arc<Tenant>>,
    pub(super) expires: Option<SystemTime>,
    pub(super) claims: Option<Arc<Claims>>,
}

/// Where transactions go, until the tenant or the configuration changes.
pub(super) struct Destination {
    pub(super) route: Route,
    pub(super) context: Arc<Context>,
    pub(super) tenant: Option<Arc<Tenant>>,
    pub(super) account: Arc<Account>,
    pub(super) pool_mode: PoolMode,
    /// Of the configuration that it was resolved from.
    pub(super) version: u64,
    pub(super) state: Arc<State>,
}

/// Why a transaction has nowhere to go.
pub(super) enum ResolveError {
    /// For now, as while its tenant is moved.
    Held(Arc<Tenant>),
    Refused(PgError),
    /// The login itself has lapsed.
    Lapsed(PgError),
}

/// The value of `landlord.limits`.
#[derive(serde::Serialize)]
struct LimitsReport<Limits, Quota> {
    #[serde(flatten)]
    limits: Limits,
    #[serde(flatten)]
    quota: Option<Quota>,
    quota_used_up: bool,
}

impl LimitsSource for Destination {
    fn limits(&self) -> String {
        let checked =
            self.tenant.as_ref().map_or(Ok(None), |tenant| catalog::check_quota(&self.state.catalog, tenant));
        let quota_used_up = checked.is_err();
        let report =
            LimitsReport { limits: self.route.allowance(), quota: checked.ok().flatten(), quota_used_up };
        serde_json::to_string(&report).unwrap_or_default()
    }
}

impl Destination {
    /// Whether this is still the place for the tenant with this id, or for work with no tenant chosen.
    pub(super) fn is_current(&self, state: &State, binding: Binding, id: Option<&str>) -> bool {
        self.version == state.published.version()
            && match binding {
                Binding::Fixed => true,
                Binding::Service => *self.context.id == *id.unwrap_or(""),
                Binding::Free => self.tenant.as_ref().map(|tenant| tenant.id.as_str()) == id,
            }
    }
}

fn lapsed(message: String) -> ResolveError {
    ResolveError::Lapsed(PgError::new(SqlState::INVALID_AUTHORIZATION, message))
}

impl Identity {
    pub(super) fn binding(&self) -> Binding {
        match (&self.user.access, &self.tenant) {
            (Access::Tenant(_), _) | (Access::Service(_), Some(_)) => Binding::Fixed,
            (Access::Service(_), None) => Binding::Service,
            _ => Binding::Free,
        }
    }

    /// For a login that is bound to no tenant: the one whose place a transaction goes to while the tenant setting is
    /// `id`. Only a maintenance login goes anywhere, and one that named a tenant at login stays with it.
    pub(super) fn maintained(&self, state: &State, id: Option<&str>) -> Option<TenantId> {
        let by_setting = || {
            let id = id.filter(|_| self.user.access == Access::Maintenance)?;
            let tenant = state.published.load().directory.tenant_by_id(id)?.clone();
            (*tenant.placement != Placement::default()).then(|| tenant.id.clone())
        };
        self.tenant.as_ref().map(|tenant| tenant.id.clone()).or_else(by_setting)
    }

    pub(super) fn rules(&self, config: &Config, route: &Route) -> Rules {
        let database = config.database(&self.database);
        Rules {
            claims: self.claims.clone(),
            marks_opaque: database.is_some_and(|it| it.seal.is_some() && !it.shared_channels.is_empty()),
            tenant_setting: config.tenant_setting.as_str().into(),
            max_query_size: config.max_query_size,
            client_statements: CLIENT_STATEMENTS,
            server_statements: Budget {
                count: config.max_prepared_statements,
                bytes: config.max_prepared_bytes,
            },
            prepare_unnamed: config.prepare_unnamed,
            keep_text: config.slow_query.is_some(),
            defers_begin: self.binding() == Binding::Service
                || self.user.access == Access::Maintenance && self.tenant.is_none()
                || route.has_replicas(),
        }
    }

    pub(super) fn expiry(&self) -> Option<PgError> {
        self.expires.filter(|&expires| expires <= SystemTime::now()).map(|_| {
            PgError::new(
                SqlState::INVALID_AUTHORIZATION,
                "the token that this connection logged in with has expired",
            )
        })
    }

    /// The tenant that a transaction may run as. `id` is a service login's choice.
    pub(super) fn tenant(
        &mut self,
        state: &State,
        id: Option<&str>,
    ) -> Result<Option<Arc<Tenant>>, ResolveError> {
        let directory = &state.published.load().directory;
        if self.listed {
            let name = &self.user.name;
            let user = directory.user(name).filter(|user| user.may_use(&self.database));
            let user =
                user.ok_or_else(|| lapsed(format!("user \"{name}\" may no longer use this database")))?;
            if std::mem::discriminant(&user.access) != std::mem::discriminant(&self.user.access) {
                return Err(lapsed(format!("user \"{name}\" has become another kind of login")));
            }
            self.user = match user.access {
                // Its password may have come from the userlist, and the pool logs in with it.
                Access::Direct(_) if user.passwords.is_empty() => {
                    let listed = state.auth.listed_password(name);
                    let passwords = listed.map_or_else(|| self.user.passwords.clone(), |it| [it].into());
                    Arc::new(User { passwords, ..User::clone(user) })
                }
                _ => user.clone(),
            };
        }
        let found = match (&self.tenant, id) {
            // A tenant that was deleted and added again under its name is another tenant.
            (Some(own), _) => directory.tenant(&own.name).filter(|tenant| tenant.id == own.id),
            (None, Some(id)) => directory.tenant_by_id(id).filter(|tenant| tenant.id.as_str() == id),
            (None, None) => return Ok(None),
        };
        let permitted = found.filter(|tenant| match &self.user.access {
            Access::Tenant(name) => *name == tenant.name,
            Access::Service(membership) => membership.allows(&tenant.name),
            _ => true,
        });
        let refuse =
            |message| Err(ResolveError::Refused(PgError::new(SqlState::INSUFFICIENT_PRIVILEGE, message)));
        match permitted {
            Some(tenant) if tenant.status == Status::Suspended && self.binding() != Binding::Free => {
                refuse(format!("tenant \"{}\" is suspended", tenant.name))
            }
            Some(tenant) => Ok(Some(tenant.clone())),
            None => refuse(format!(
                "the tenant is unknown, or not one that user \"{}\" may act for",
                self.user.name
            )),
        }
    }

    /// Has the catalog read if a service login's choice would be refused: the tenant, or the right to it, may be new.
    pub(super) async fn look_up(
        &mut self,
        state: &State,
        id: Option<&str>,
    ) -> Result<(), catalog::Unavailable> {
        match id {
            Some(id) if matches!(self.tenant(state, Some(id)), Err(ResolveError::Refused(_))) => {
                state.catalog.look_up(&[id, self.user.name.as_str()]).await
            }
            _ => Ok(()),
        }
    }

    pub(super) fn resolve(
        &mut self,
        state: &Arc<State>,
        id: Option<&str>,
    ) -> Result<Arc<Destination>, ResolveError> {
        // Read first, so that a change during the rest makes the result out of date.
        let version = state.published.version();
        let tenant = self.tenant(state, id)?;
        let resolve = || self.destination(state, tenant.clone(), version).map_err(ResolveError::Refused);
        match &tenant {
            Some(tenant) if tenant.status == Status::Held => Err(ResolveError::Held(tenant.clone())),
            // A token's claims are part of the context, which is then one client's own.
            Some(tenant) if self.listed && self.claims.is_none() => {
                state.destinations.get((&self.user, tenant, &self.database), version, resolve)
            }
            _ => resolve(),
        }
    }

    pub(super) fn destination(
        &self,
        state: &Arc<State>,
        tenant: Option<Arc<Tenant>>,
        version: u64,
    ) -> Result<Arc<Destination>, PgError> {
        let config = &state.published.load().config;
        let route = state.pools.route(config, &self.database, &self.user, tenant.as_ref())?;
        let tenanted = tenant.as_deref().filter(|_| self.binding() != Binding::Free);
        let schema = tenant.as_ref().and_then(|tenant| tenant.placement.schema.as_ref());
        let mut settings = tenanted.map_or_else(Vec::new, |tenant| tenant.settings.to_vec());
        if let Some(schema) = schema.filter(|_| settings.iter().all(|setting| setting.0 != "search_path")) {
            settings.push(("search_path".to_owned(), format!("{}, public", escape_identifier(schema))));
        }
        if let Some(claims) = &self.claims {
            settings.retain(|setting| !claims.has(&setting.0));
            settings.extend_from_slice(claims.settings());
        }
        let context = Context {
            tenant: tenant.as_ref().map_or("", |tenant| tenant.name.as_str()).into(),
            login: self.user.name.as_str().into(),
            id: tenanted.map_or("", |tenant| tenant.id.as_str()).into(),
            is_like_no_tenant: settings.is_empty()
                && tenant.as_ref().is_none_or(|tenant| *tenant.placement == Placement::default()),
            times_statements: route.terms().statement_timeout.is_some(),
            settings,
            claims: self.claims.clone(),
            schema: schema.map(|schema| schema.as_str().into()),
            may_pin: route.terms().pinning,
        };
        let by_database = || config.section_for(&self.database).map(|database| database.pool_mode);
        Ok(Arc::new(Destination {
            route,
            account: state.meter.account(&self.database, tenanted.map(|tenant| &tenant.name)),
            pool_mode: self
                .user
                .pool_mode
                .or_else(by_database)
                .filter(|_| context.may_pin)
                .unwrap_or(PoolMode::Transaction),
            context: Arc::new(context),
            state: state.clone(),
            version,
            tenant,
        }))
    }
}
