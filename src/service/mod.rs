//! The pooler as a process: starting, listening and stopping.

mod cancel;
mod drain;
mod listener;
mod memory;
mod siblings;
mod signals;
mod socket;

use std::io;
use std::sync::Arc;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use self::cancel::Canceller;
use self::signals::Signals;
use self::socket::{BindError, Socket};
use crate::admin::{http, logs, sampling};
use crate::config::Config;
use crate::manage::{audit, lifecycle};
use crate::pool::fleet;
use crate::proxy::auth::SetupError;
use crate::proxy::state::State;
use crate::util::VERSION;
use crate::{catalog, pool};

/// Descriptors for everything but clients and pooled servers.
const SPARE_FILES: u64 = 256;

#[derive(Debug, thiserror::Error)]
pub(crate) enum StartError {
    #[error(transparent)]
    Auth(#[from] SetupError),
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
}

/// Serves until a signal or the console ends it.
pub(crate) fn run(config: Config) -> Result<(), StartError> {
    logs::start(config.log_format, config.log_level)?;
    raise_file_limit(&config);
    let runtime = runtime(config.workers)?;
    let outcome = runtime.block_on(serve(config));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    logs::finish();
    outcome
}

/// One worker needs no work stealing and no wake-ups across threads.
fn runtime(workers: usize) -> io::Result<Runtime> {
    let mut builder = if workers == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    builder.worker_threads(workers).thread_keep_alive(memory::INTERVAL).enable_all().build()
}

fn raise_file_limit(config: &Config) {
    let servers: u64 =
        config.databases.values().map(|database| u64::from(database.home.max_connections)).sum();
    let needed = config.max_clients as u64 + servers + SPARE_FILES;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS refuses its own hard limit, and accepts a number.
    for wanted in [maximum, Some(needed).max(current)] {
        if setrlimit(Resource::Nofile, Rlimit { current: wanted, maximum }).is_ok() {
            break;
        }
    }
    if let Some(limit) = getrlimit(Resource::Nofile).current.filter(|&limit| limit < needed) {
        tracing::warn!(
            limit,
            needed,
            "the limit on open files is too low for max_clients; raise it with ulimit -Hn"
        );
    }
}

async fn serve(config: Config) -> Result<(), StartError> {
    // First, so that a signal during start-up is handled and not fatal.
    let signals = Signals::register()?;
    let state = State::new(config)?;
    let config = state.published.config();
    tokio::spawn(signals.handle(state.clone()));
    // Before the catalog's first read makes the pools, each of which asks then whether its cap is shared.
    if config.redis.is_some() {
        state.pools.set_fleet_mode(pool::FleetMode::Leasing);
    }
    // Before binding: with a shared port, clients would wait here that a predecessor could serve.
    tokio::select! {
        () = catalog::start(&state.catalog) => {}
        () = state.service.stopping() => return Ok(()),
    }
    let sockets = Socket::bind_all(&config).await?;
    if let Some(http) = &config.http {
        let listener = socket::bind_tcp(http.listen, config.reuse_port, false).await?;
        tracing::info!(address = %http.listen, "serving probes, metrics and the status page");
        tokio::spawn(until_replaced(state.clone(), http::serve(state.clone(), listener)));
    }
    // Kept any longer, the first configuration and its tenants would outlive every reload.
    drop(config);
    start_upkeep(&state);
    let (fleet, forwarded) = fleet::start(&state.published, &state.pools).unzip();
    let canceller = Canceller::start(state.clone(), forwarded);

    let mut listeners = JoinSet::new();
    for socket in sockets {
        tracing::info!(address = %socket.place(), version = %VERSION, "listening");
        listeners.spawn(listener::run(state.clone(), canceller.clone(), socket));
    }
    listeners.join_all().await;
    tracing::info!(clients = state.clients.count(), "stopped accepting clients");

    drain::drain_clients(&state).await;
    drain::with_grace("last reports", async {
        tokio::join!(catalog::finish(&state.catalog), fleet::finish(fleet))
    })
    .await;
    tracing::info!("stopped");
    Ok(())
}

fn start_upkeep(state: &Arc<State>) {
    pool::start(&state.pools);
    audit::start(state.published.clone());
    tokio::spawn(lifecycle::watch_operations(state.clone()));
    tokio::spawn(memory::maintain(state.clone()));
    tokio::spawn(sampling::keep_sampling(state.clone()));
    let state = state.clone();
    tokio::spawn(async move { state.auth.watch().await });
}

/// Probes are answered during a drain, until a new process needs their port for its own.
async fn until_replaced(state: Arc<State>, serving: impl Future<Output = ()>) {
    tokio::select! {
        () = serving => {}
        () = drain::successor(&state) => tracing::info!("left the HTTP port to the process that took over"),
    }
}
