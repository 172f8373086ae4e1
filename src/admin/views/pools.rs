//! Views of pools and users, with PgBouncer's columns first.

use std::collections::HashMap;
use std::sync::Arc;

use super::connections::{backend_pid, host_and_port};
use super::{View, count_by, null, zero};
use crate::admin::table::SqlType::{Float8, Int4, Text};
use crate::admin::table::Value;
use crate::config::tenancy::{Access, Membership, User};
use crate::config::{Database, DatabaseName};
use crate::pool::PoolView;
use crate::proxy::state::State;

pub(super) struct Pool {
    view: PoolView,
    config: Arc<Database>,
    /// A client is not tied to a pool, so a database's clients all count towards its home pool.
    clients: usize,
    waiting_in_database: usize,
}

fn pools(state: &State) -> Vec<Pool> {
    let (config, views) = (state.published.config(), state.pools.pools());
    let clients = count_by(state.clients.list().into_iter().map(|client| client.database));
    let mut waiting = HashMap::<DatabaseName, usize>::new();
    views.iter().for_each(|view| *waiting.entry(view.database.clone()).or_default() += view.waiting);
    let pool = |view: PoolView| {
        Some(Pool {
            config: config.section_for(&view.database)?.clone(),
            clients: if view.home { clients(&view.database) } else { 0 },
            waiting_in_database: waiting[&view.database],
            view,
        })
    };
    views.into_iter().filter_map(pool).collect()
}

pub(super) const POOLS: View<Pool> = View {
    collect_rows: pools,
    columns: &[
        ("database", Text, |pool| Value::text(&pool.view.name)),
        ("user", Text, |pool| Value::text(&pool.view.role)),
        ("cl_active", Int4, |pool| Value::int(pool.clients.saturating_sub(pool.waiting_in_database))),
        ("cl_waiting", Int4, |pool| Value::int(pool.view.waiting)),
        ("cl_active_cancel_req", Int4, zero),
        ("cl_waiting_cancel_req", Int4, zero),
        ("sv_active", Int4, |pool| Value::int(pool.view.active)),
        ("sv_active_cancel", Int4, zero),
        ("sv_being_canceled", Int4, zero),
        ("sv_idle", Int4, |pool| Value::int(pool.view.idle)),
        ("sv_used", Int4, zero),
        ("sv_tested", Int4, zero),
        ("sv_login", Int4, |pool| Value::int(pool.view.dialing)),
        ("maxwait", Int4, |pool| Value::int(pool.view.oldest_wait.as_secs())),
        ("maxwait_us", Int4, |pool| Value::int(pool.view.oldest_wait.subsec_micros())),
        ("pool_mode", Text, |pool| Value::text(pool.config.pool_mode)),
        ("load_balance_hosts", Text, null),
        ("max_connections", Int4, |pool| Value::int(pool.view.max)),
    ],
};

pub(super) const DATABASES: View<Pool> = View {
    collect_rows: pools,
    columns: &[
        ("name", Text, |pool| Value::text(&pool.view.name)),
        ("host", Text, |pool| Value::maybe(pool.view.host.as_ref().map(|host| host_and_port(host).0))),
        ("port", Int4, |pool| Value::maybe_int(pool.view.host.as_ref().map(|host| host_and_port(host).1))),
        ("database", Text, |pool| Value::text(&pool.view.server_database)),
        ("force_user", Text, |pool| Value::maybe(Some(&pool.view.role).filter(|role| !role.is_empty()))),
        ("pool_size", Int4, |pool| Value::int(pool.view.max)),
        ("min_pool_size", Int4, |pool| Value::int(pool.view.min)),
        ("reserve_pool_size", Int4, zero),
        ("server_lifetime", Int4, |pool| {
            Value::int(pool.config.server_lifetime.unwrap_or_default().as_secs())
        }),
        ("pool_mode", Text, |pool| Value::text(pool.config.pool_mode)),
        ("load_balance_hosts", Text, null),
        ("max_connections", Int4, |pool| Value::int(pool.view.max)),
        ("current_connections", Int4, |pool| {
            Value::int(pool.view.active + pool.view.idle + pool.view.dialing)
        }),
        ("max_client_connections", Int4, zero),
        ("current_client_connections", Int4, |pool| Value::int(pool.clients)),
        ("paused", Int4, |pool| Value::int(pool.view.paused)),
        ("disabled", Int4, |pool| Value::int(pool.view.disabled)),
        ("reachable", Text, |pool| pool.view.reachable.map_or(Value::Null, Value::yes_no)),
        ("replica_lag_ms", Float8, |pool| Value::millis(pool.view.lag)),
        ("sealed", Text, |pool| Value::yes_no(pool.config.seal.is_some())),
        // PgBouncer's old name for reserve_pool_size, which Debian's exporter still reads.
        ("reserve_pool", Int4, zero),
    ],
};

pub(super) struct Login {
    user: Arc<User>,
    clients: usize,
    servers: usize,
}

impl Login {
    fn own_cap(&self) -> Option<u32> {
        if let Access::Direct(direct) = &self.user.access { direct.max_connections } else { None }
    }

    fn access(&self) -> String {
        match &self.user.access {
            Access::Tenant(_) => "tenant".into(),
            Access::Service(Membership::All) => "service for every tenant".into(),
            Access::Service(Membership::Only(tenants)) => format!("service for {} tenants", tenants.len()),
            Access::Maintenance => "maintenance".into(),
            Access::Direct(_) => "direct".into(),
            Access::Admin => "admin".into(),
            Access::Monitor => "monitor".into(),
        }
    }
}

fn logins(state: &State) -> Vec<Login> {
    let all = state.clients.list();
    let clients = count_by(all.iter().map(|client| client.user.clone()));
    let holders = all.iter().filter(|client| backend_pid(client).is_some());
    let servers = count_by(holders.map(|client| client.user.clone()));
    let login = |user: &Arc<User>| Login {
        user: user.clone(),
        clients: clients(&user.name),
        servers: servers(&user.name),
    };
    let mut logins: Vec<_> = state.published.directory().users().map(login).collect();
    logins.sort_by(|a, b| a.user.name.cmp(&b.user.name));
    logins
}

pub(super) const USERS: View<Login> = View {
    collect_rows: logins,
    columns: &[
        ("name", Text, |login| Value::text(&login.user.name)),
        ("pool_size", Text, |login| {
            Value::Text(login.own_cap().map(|cap| cap.to_string()).unwrap_or_default())
        }),
        ("reserve_pool_size", Text, |_| Value::text("")),
        ("pool_mode", Text, |login| Value::maybe(login.user.pool_mode)),
        ("max_user_connections", Int4, |login| Value::int(login.own_cap().unwrap_or(0))),
        ("current_connections", Int4, |login| Value::int(login.servers)),
        ("max_user_client_connections", Int4, zero),
        ("current_client_connections", Int4, |login| Value::int(login.clients)),
        ("access", Text, |login| Value::Text(login.access())),
        ("tenant", Text, |login| match &login.user.access {
            Access::Tenant(tenant) => Value::text(tenant),
            _ => Value::Null,
        }),
    ],
};
