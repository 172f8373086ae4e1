//! Views of single connections, with PgBouncer's columns first.

use std::collections::HashMap;
use std::time::Duration;

use super::{View, null, zero};
use crate::admin::table::SqlType::{Float8, Int4, Text};
use crate::admin::table::Value;
use crate::config::Host;
use crate::config::tenancy::Status;
use crate::pool::{ServerView, WaitReason};
use crate::postgres::net::Peer;
use crate::proxy::clients::{Activity, ClientView};
use crate::proxy::state::State;

pub(super) fn host_and_port(host: &Host) -> (String, u16) {
    match host {
        Host::Tcp { host, port, .. } => (host.clone(), *port),
        Host::Unix { dir, port } => (dir.display().to_string(), *port),
    }
}

/// The process id of the server connection that a client holds.
pub(super) fn backend_pid(client: &ClientView) -> Option<i32> {
    match client.activity {
        Activity::Active { pid, .. } | Activity::Pinned { pid, .. } => Some(pid),
        Activity::Idle | Activity::Waiting { .. } => None,
    }
}

fn tls(encrypted: bool) -> Value {
    Value::text(if encrypted { "TLS" } else { "" })
}

pub(super) struct Client {
    view: ClientView,
    /// Why its queue is blocked, if it is.
    wait_reason: Option<WaitReason>,
}

impl Client {
    fn wait(&self) -> Option<Duration> {
        if let Activity::Waiting { since } = self.view.activity { Some(since.elapsed()) } else { None }
    }

    fn activity(&self) -> &'static str {
        match self.view.activity {
            Activity::Idle => "idle",
            Activity::Waiting { .. } => "waiting",
            Activity::Active { .. } => "active",
            Activity::Pinned { .. } => "pinned",
        }
    }

    fn reason(&self) -> Value {
        match &self.view.activity {
            Activity::Waiting { .. } => Value::maybe(self.wait_reason),
            Activity::Pinned { reason, .. } => Value::text(reason),
            Activity::Idle | Activity::Active { .. } => Value::Null,
        }
    }

    fn address(&self) -> Value {
        self.view.peer.ip().map_or(Value::text("unix"), Value::text)
    }

    fn port(&self) -> Value {
        Value::int(if let Peer::Tcp(address) = self.view.peer { address.port() } else { 0 })
    }
}

fn clients(state: &State) -> Vec<Client> {
    let queues = state.pools.tenants().into_iter();
    let wait_reasons: HashMap<_, _> = queues
        .filter_map(|queue| Some(((queue.database, queue.tenant, queue.user), queue.wait_reason?)))
        .collect();
    let directory = state.published.directory();
    let client = |view: ClientView| {
        // Users without tenancy have a queue each; all others share their tenant's.
        let queue = |user| wait_reasons.get(&(view.database.clone(), view.tenant.clone(), user)).copied();
        // The clients of a held tenant wait before they reach any queue.
        let tenant = view.tenant.as_ref().and_then(|name| directory.tenant(name));
        let held = tenant.is_some_and(|tenant| tenant.status == Status::Held).then_some(WaitReason::Paused);
        Client { wait_reason: held.or_else(|| queue(Some(view.user.clone()))).or_else(|| queue(None)), view }
    };
    state.clients.list().into_iter().map(client).collect()
}

pub(super) const CLIENTS: View<Client> = View {
    collect_rows: clients,
    columns: &[
        ("type", Text, |_| Value::text("C")),
        ("user", Text, |client| Value::text(&client.view.user)),
        ("database", Text, |client| Value::text(&client.view.database)),
        ("replication", Text, |_| Value::text("none")),
        ("state", Text, |client| Value::text(client.activity().replace("pinned", "active"))),
        ("addr", Text, Client::address),
        ("port", Int4, Client::port),
        ("local_addr", Text, null),
        ("local_port", Int4, null),
        ("connect_time", Text, |client| Value::timestamp(client.view.connected)),
        ("request_time", Text, |client| Value::timestamp(client.view.last_request)),
        ("wait", Int4, |client| Value::int(client.wait().unwrap_or_default().as_secs())),
        ("wait_us", Int4, |client| Value::int(client.wait().unwrap_or_default().subsec_micros())),
        ("close_needed", Int4, zero),
        ("ptr", Text, |client| Value::Text(format!("c{}", client.view.id))),
        ("link", Text, |client| {
            Value::Text(backend_pid(&client.view).map(|pid| format!("s{pid}")).unwrap_or_default())
        }),
        ("remote_pid", Int4, zero),
        ("tls", Text, |client| tls(client.view.tls)),
        ("application_name", Text, |client| Value::text(&client.view.application_name)),
        ("prepared_statements", Int4, null),
        ("id", Int4, |client| Value::int(client.view.id)),
        ("tenant", Text, |client| Value::maybe(client.view.tenant.as_ref())),
        ("backend_pid", Int4, |client| Value::maybe_int(backend_pid(&client.view))),
        ("reason", Text, Client::reason),
    ],
};

pub(super) const ACTIVITY: View<Client> = View {
    collect_rows: |state| {
        clients(state).into_iter().filter(|it| !matches!(it.view.activity, Activity::Idle)).collect()
    },
    columns: &[
        ("id", Int4, |client| Value::int(client.view.id)),
        ("database", Text, |client| Value::text(&client.view.database)),
        ("user", Text, |client| Value::text(&client.view.user)),
        ("tenant", Text, |client| Value::maybe(client.view.tenant.as_ref())),
        ("state", Text, |client| Value::text(client.activity())),
        ("backend_pid", Int4, |client| Value::maybe_int(backend_pid(&client.view))),
        ("reason", Text, Client::reason),
        ("wait_ms", Float8, |client| Value::millis(client.wait())),
        ("addr", Text, Client::address),
        ("application_name", Text, |client| Value::text(&client.view.application_name)),
    ],
};

pub(super) struct Server {
    view: ServerView,
    holder: Option<ClientView>,
}

impl Server {
    /// Text about the client that holds it; empty while it is idle.
    fn of_holder(&self, read: impl Fn(&ClientView) -> String) -> Value {
        Value::Text(self.holder.as_ref().map(read).unwrap_or_default())
    }
}

fn servers(state: &State) -> Vec<Server> {
    // Two hosts can have a backend with one pid, so the tenant is part of the key.
    let keyed = |client: ClientView| {
        Some(((client.database.clone(), client.tenant.clone(), backend_pid(&client)?), client))
    };
    let mut holders: HashMap<_, _> = state.clients.list().into_iter().filter_map(keyed).collect();
    let server = |view: ServerView| Server {
        holder: holders.remove(&(view.database.clone(), view.tenant.clone(), view.pid)),
        view,
    };
    state.pools.servers().into_iter().map(server).collect()
}

pub(super) const SERVERS: View<Server> = View {
    collect_rows: servers,
    columns: &[
        ("type", Text, |_| Value::text("S")),
        ("user", Text, |server| Value::text(&server.view.role)),
        ("database", Text, |server| Value::text(&server.view.pool)),
        ("replication", Text, |_| Value::text("none")),
        ("state", Text, |server| Value::text(if server.view.active { "active" } else { "idle" })),
        ("addr", Text, |server| Value::Text(host_and_port(&server.view.host).0)),
        ("port", Int4, |server| Value::int(host_and_port(&server.view.host).1)),
        ("local_addr", Text, null),
        ("local_port", Int4, null),
        ("connect_time", Text, |server| Value::timestamp(server.view.connected)),
        ("request_time", Text, |server| {
            server.holder.as_ref().map_or(Value::Null, |it| Value::timestamp(it.last_request))
        }),
        ("wait", Int4, zero),
        ("wait_us", Int4, zero),
        ("close_needed", Int4, |server| Value::int(server.view.close_needed)),
        ("ptr", Text, |server| Value::Text(format!("s{}", server.view.pid))),
        ("link", Text, |server| server.of_holder(|client| format!("c{}", client.id))),
        ("remote_pid", Int4, |server| Value::int(server.view.pid)),
        ("tls", Text, |server| tls(server.view.tls)),
        ("application_name", Text, |server| server.of_holder(|client| client.application_name.to_string())),
        ("prepared_statements", Int4, null),
        ("id", Int4, |server| Value::int(server.view.pid)),
        ("tenant", Text, |server| Value::maybe(server.view.tenant.as_ref())),
    ],
};
