//! Signals, as the console commands that they stand for.

use std::io;
use std::sync::Arc;

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::admin::logs::CHANGES;
use crate::admin::reload::reload;
use crate::pool::Scope;
use crate::proxy::state::State;
use crate::util::Shutdown;

pub(super) struct Signals(Vec<(Signal, &'static str, Meaning)>);

#[derive(Clone, Copy)]
enum Meaning {
    Reload,
    Drain,
    Quit,
    Pause,
    Resume,
}

impl Signals {
    pub(super) fn register() -> io::Result<Self> {
        let meanings = [
            (SignalKind::hangup(), "SIGHUP", Meaning::Reload),
            (SignalKind::terminate(), "SIGTERM", Meaning::Drain),
            (SignalKind::interrupt(), "SIGINT", Meaning::Drain),
            (SignalKind::quit(), "SIGQUIT", Meaning::Quit),
            (SignalKind::user_defined1(), "SIGUSR1", Meaning::Pause),
            (SignalKind::user_defined2(), "SIGUSR2", Meaning::Resume),
        ];
        let registered = meanings.into_iter().map(|(kind, name, meaning)| Ok((signal(kind)?, name, meaning)));
        registered.collect::<io::Result<_>>().map(Self)
    }

    pub(super) async fn handle(mut self, state: Arc<State>) {
        loop {
            let (name, meaning) = self.next().await;
            tracing::info!(target: CHANGES, signal = %name, "received a signal");
            let draining = state.service.shutdown() >= Some(Shutdown::AfterTransactions);
            match meaning {
                // It logs its own outcome, and a file that blocks must not make the process deaf to SIGTERM.
                Meaning::Reload => {
                    let state = state.clone();
                    tokio::spawn(async move { reload(&state).await.ok() });
                }
                Meaning::Drain if !draining => state.service.shut_down(Shutdown::AfterTransactions),
                Meaning::Drain | Meaning::Quit => state.service.shut_down(Shutdown::Now),
                Meaning::Pause => state.pools.pause(&Scope::All),
                Meaning::Resume => state.pools.resume(&Scope::All),
            }
        }
    }

    async fn next(&mut self) -> (&'static str, Meaning) {
        std::future::poll_fn(|cx| {
            let mut signals = self.0.iter_mut();
            let arrived = signals.find_map(|(signal, name, meaning)| {
                signal.poll_recv(cx).is_ready().then_some((*name, *meaning))
            });
            arrived.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await
    }
}
