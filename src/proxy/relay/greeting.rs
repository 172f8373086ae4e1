//! Works out the parameters that a client is told at login, as a server would report them.
//!
//! A server spells values its own way and rejects bad ones, so each new set of startup settings is tried once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;

use super::identity::Destination;
use super::internal;
use crate::pool::Want;
use crate::protocol::seal;
use crate::protocol::session::{Binding, Checkout, Context, End, Reported, Rules, Session};
use crate::protocol::wire::{PgError, Setting};
use crate::util::memory::Owner;

/// How many sets of startup settings are remembered.
const MAX_REMEMBERED: usize = 1024;
/// How long a login waits for a server to try its settings on. After that, its first transaction tries them.
const TIMEOUT: Duration = Duration::from_millis(500);

/// What a client starts with. Clients that log in alike share both parts.
#[derive(Clone)]
pub(super) struct Opening {
    pub(super) settings: Arc<[Setting]>,
    pub(super) reported: Reported,
}

/// The server's own parameters, and a client's startup settings.
type Key = (Arc<[Setting]>, Vec<Setting>);

#[derive(Default)]
pub(crate) struct Greetings(Mutex<HashMap<Key, Opening>>);

fn is_utf8(encoding: &str) -> bool {
    let letters =
        encoding.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase());
    ["utf8", "unicode"].iter().any(|name| letters.clone().eq(name.chars()))
}

impl Greetings {
    pub(super) async fn open(
        &self,
        destination: &Destination,
        rules: &Rules,
        mut settings: Vec<Setting>,
    ) -> Result<Opening, PgError> {
        let defaults = destination.route.greeting().await?;
        let speaks_utf8 = defaults.iter().any(|(name, value)| name == "client_encoding" && is_utf8(value));
        settings.retain(|(name, value)| {
            name != seal::SETTING && !(speaks_utf8 && name == "client_encoding" && is_utf8(value))
        });
        settings.sort();
        let key = (defaults, settings);
        let known = self.0.lock().get(&key).cloned();
        let mut opening = match known {
            Some(opening) => opening,
            None => Box::pin(self.learn(destination, rules, key)).await?,
        };
        let is_clients = |name: &String| opening.settings.iter().any(|setting| setting.0 == *name);
        let tenants: Vec<&Setting> =
            destination.context.settings.iter().filter(|setting| !is_clients(&setting.0)).collect();
        for (name, value) in tenants {
            opening.reported.assume(name, value);
        }
        Ok(opening)
    }

    async fn learn(&self, destination: &Destination, rules: &Rules, key: Key) -> Result<Opening, PgError> {
        // Any application name is valid, and some applications have a new one for every process.
        let (names, others): (Vec<Setting>, Vec<Setting>) =
            key.1.iter().cloned().partition(|setting| setting.0 == "application_name");
        let base = (key.0.clone(), others);
        let known = self.0.lock().get(&base).map(|opening| opening.reported.clone());
        let tried = match known {
            None if !base.1.is_empty() => try_out(destination, rules, &base.1).await?,
            known => known.or_else(|| Some(Reported::new(&base.0))),
        };
        let mut reported = tried.clone().unwrap_or_else(|| Reported::new(&base.0));
        for (name, value) in names.iter().chain(base.1.iter().filter(|_| tried.is_none())) {
            reported.assume(name, value);
        }
        let opening = Opening { settings: key.1.as_slice().into(), reported };
        if let Some(reported) = tried {
            let mut remembered = self.0.lock();
            if remembered.len() >= MAX_REMEMBERED {
                remembered.clear();
            }
            let settings = base.1.as_slice().into();
            remembered.extend([(base, Opening { settings, reported }), (key, opening.clone())]);
        }
        Ok(opening)
    }
}

/// What a server reports once it has these settings, or `None` if no server could be had.
async fn try_out(
    destination: &Destination,
    rules: &Rules,
    settings: &[Setting],
) -> Result<Option<Reported>, PgError> {
    let Ok(Ok(mut lease)) = timeout(TIMEOUT, destination.route.checkout(Want::default())).await else {
        return Ok(None);
    };
    destination.route.refund();
    let share = destination.state.memory.share(Owner::User(destination.context.login.clone()));
    let mut session =
        Session::new(rules.clone(), Binding::Free, settings.into(), Reported::default(), &share);
    let context = Arc::new(Context::default());
    let outcome = internal::run(&mut session, &mut lease, destination, |link| {
        link.attach(&context, Checkout::Fresh, &[], |_| {});
        link.try_settings();
        true
    });
    match outcome.await {
        Ok(()) => {
            let reported = lease.session.reported().clone();
            lease.release();
            Ok(Some(reported))
        }
        Err(Some(End::BadSetting(refusal))) => Err(refusal),
        Err(_) => Ok(None),
    }
}
