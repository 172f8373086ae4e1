//! Proves who a client is: by password, certificate or token.

mod acceptor;
mod jwks;
mod limiter;
mod passwords;
mod query;
mod sources;
mod throttle;
mod token;
pub(crate) mod userlist;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::time::Instant;

pub(crate) use self::acceptor::Acceptor;
pub(crate) use self::limiter::{Cost, LoginLimiter};
use self::passwords::{Deriver, Passwords};
pub(crate) use self::sources::{SetupError, Sources};
use self::throttle::Throttle;
pub(crate) use self::token::Grant;
use crate::catalog::Unavailable;
use crate::config::hba::{Attempt, Method};
use crate::config::tenancy::{Access, Directory, User};
use crate::config::{Config, DatabaseName, Secret};
use crate::postgres::net::Peer;
use crate::protocol::auth::{Verifier, passthrough, scram};
use crate::protocol::wire::PgError;

/// No failure is answered sooner, which hides the work that only a real user's password causes.
const FAILURE_FLOOR: Duration = Duration::from_millis(50);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Authenticator {
    pub(crate) limiter: LoginLimiter,
    sources: ArcSwap<Sources>,
    /// Held while the files are read, so that the periodic check cannot undo a reload.
    reloading: Mutex<()>,
    deriver: Deriver,
    pub(crate) throttle: Throttle,
}

/// Whom a login name stands for, if anyone, and the passwords that would prove it.
pub(crate) struct Claim<'n> {
    pub(crate) name: &'n str,
    pub(crate) user: Option<Arc<User>>,
    /// The `acme` of `web.acme`.
    pub(crate) chosen: Option<&'n str>,
    /// False for a user that only the auth query knows.
    pub(crate) listed: bool,
    /// What the log says if the proof fails. The client learns none of it.
    pub(crate) doubt: &'static str,
    /// Set if the name is not listed, and the catalog, which may have it, could not be read.
    pub(crate) unjudged: Option<Unavailable>,
    peer: Peer,
    /// For a dotted name, a claim to the part before the first dot.
    stem: Option<Box<Claim<'n>>>,
}

impl<'n> Claim<'n> {
    pub(crate) fn new(directory: &Directory, name: &'n str, peer: Peer) -> Self {
        let stem = name.split_once('.').map(|(stem, _)| Box::new(Self::new(directory, stem, peer)));
        let unknown = Self {
            name,
            peer,
            stem,
            user: None,
            chosen: None,
            listed: false,
            unjudged: None,
            doubt: "no such user",
        };
        match directory.resolve_login(name) {
            Some((user, chosen)) if may_come_from(user, peer) => {
                Self { user: Some(user.clone()), chosen, listed: true, doubt: "wrong password", ..unknown }
            }
            Some(_) => Self { listed: true, doubt: "the address is not in the user's networks", ..unknown },
            None => unknown,
        }
    }

    /// What `auth.rules` demand of this login, if there are any.
    pub(crate) fn required_method(&self, sources: &Sources, database: &str, is_tls: bool) -> Option<Method> {
        let names = [self.name, self.user.as_ref().map_or(self.name, |user| &user.name)];
        let attempt = Attempt { database, names, address: self.peer.ip(), is_tls };
        Some(attempt.method(sources.auth.rules.as_ref()?))
    }
}

/// A Unix socket counts as loopback.
fn may_come_from(user: &User, peer: Peer) -> bool {
    let addresses = match peer.ip() {
        Some(address) => [address; 2],
        None => [std::net::Ipv4Addr::LOCALHOST.into(), std::net::Ipv6Addr::LOCALHOST.into()],
    };
    user.networks.is_empty() || user.networks.iter().any(|net| addresses.iter().any(|ip| net.contains(ip)))
}

impl Authenticator {
    /// Reads the certificates, the userlist and the token keys.
    pub(crate) fn new(config: &Config) -> Result<Self, SetupError> {
        Ok(Self {
            sources: ArcSwap::from_pointee(Sources::load(config.tls.as_ref(), &config.auth, None)?),
            limiter: LoginLimiter::default(),
            reloading: Mutex::default(),
            deriver: Deriver::default(),
            throttle: Throttle::default(),
        })
    }

    /// Reads the files again. After an error nothing has changed.
    pub(crate) fn reload(&self, config: &Config) -> Result<(), SetupError> {
        let _reloading = self.reloading.lock();
        let next = Sources::load(config.tls.as_ref(), &config.auth, Some(&self.sources.load()))?;
        self.sources.store(next.into());
        Ok(())
    }

    /// The userlist's password for this user as it is now, which may be newer than the one that a client proved.
    pub(crate) fn listed_password(&self, name: &str) -> Option<Secret> {
        self.sources.load().userlist.get(name).cloned()
    }

    /// Picks up renewed certificates, an edited userlist and new token keys, for as long as it is polled.
    pub(crate) async fn watch(&self) {
        let files = async {
            loop {
                tokio::time::sleep(WATCH_INTERVAL).await;
                let current = self.sources();
                let seen = current.clone();
                let Ok(Some(next)) = tokio::task::spawn_blocking(move || seen.renewed()).await else {
                    continue;
                };
                let _reloading = self.reloading.lock();
                self.sources.compare_and_swap(&current, next.into());
            }
        };
        let keys = async {
            loop {
                if let Some(tokens) = &self.sources().tokens {
                    tokens.keep_fresh().await;
                }
                tokio::time::sleep(WATCH_INTERVAL).await;
            }
        };
        tokio::join!(files, keys);
    }

    pub(crate) fn sources(&self) -> Arc<Sources> {
        self.sources.load_full()
    }

    /// The passwords that prove a claim. It fails only if the catalog or the auth query cannot be asked.
    pub(crate) async fn passwords(
        &self,
        sources: &Sources,
        claim: &mut Claim<'_>,
    ) -> Result<Passwords, PgError> {
        let mut passwords = sources.passwords(&Self::secrets(sources, claim).await?, claim.name);
        // The auth query takes for a direct user whomever the catalog would have bound to a tenant.
        let is_bound = claim.user.as_ref().is_some_and(|user| !matches!(user.access, Access::Direct(_)));
        if let Some(cause) = claim.unjudged.take().filter(|_| !is_bound) {
            return Err(cause.into());
        }
        // `nobody` and `nobody.x` show one salt, so `ann.x` must show that of ann's verifier.
        if let Some(stem) = claim.stem.as_mut().filter(|_| !passwords.has_verifier())
            && let Ok(secrets) = Self::secrets(sources, stem).await
        {
            passwords.salt = sources.passwords(&secrets, stem.name).salt;
        }
        Ok(passwords)
    }

    /// The user's own passwords, else the userlist's, else the auth query's, which may also supply the user.
    async fn secrets(sources: &Sources, claim: &mut Claim<'_>) -> Result<Vec<Secret>, PgError> {
        let found = match &claim.user {
            Some(user) if !user.passwords.is_empty() => return Ok(user.passwords.to_vec()),
            // Such a user has a password only if its own entry gives one.
            Some(user) if user.certificate.is_some() || user.token => Vec::new(),
            Some(user) => sources.look_up(&user.name).await?,
            None if claim.listed => Vec::new(),
            None => {
                let (user, passwords) = sources.discover(claim.name).await?.unzip();
                claim.user = user;
                passwords.unwrap_or_default()
            }
        };
        if let Some(user) = &mut claim.user {
            claim.doubt = match (found.is_empty(), &user.certificate) {
                (false, _) => "wrong password",
                (true, Some(_)) => "no client certificate with the user's common name",
                (true, None) => "no password is on record",
            };
            // A direct user logs in to the server with the same password.
            if matches!(user.access, Access::Direct(_)) {
                Arc::make_mut(user).passwords = found.as_slice().into();
            }
        }
        Ok(found)
    }

    /// The server-final message, if the proof is good.
    pub(crate) async fn check(
        &self,
        claim: &Claim<'_>,
        passwords: &Passwords,
        proof: &scram::Proof,
    ) -> Option<String> {
        let is_direct = claim.user.as_ref().is_some_and(|user| matches!(user.access, Access::Direct(_)));
        let check = self.deriver.find(passwords, |verifier| {
            let (client_key, signature) = proof.check(verifier)?;
            if is_direct {
                passthrough::remember(verifier, client_key);
            }
            Some(signature)
        });
        self.judge(claim, check).await
    }

    /// Checks a console user's password that arrived as text, as at the status page.
    pub(crate) async fn verify_password(
        &self,
        directory: &Directory,
        name: &str,
        password: &str,
        peer: Peer,
    ) -> Option<Arc<User>> {
        let mut claim = Claim::new(directory, name, peer);
        // Others count as unknown, or a quick refusal would confirm their passwords.
        let method = claim.required_method(&self.sources(), &DatabaseName::console(), false);
        claim.user.take_if(|user| {
            user.console_access().is_none() || method.is_some_and(|it| it != Method::Password)
        });
        claim.listed = true;
        let passwords = self.passwords(&self.sources(), &mut claim).await.ok()?;
        let check = async {
            let typed = self.deriver.typed(Secret::new(password), &passwords.salt).await?;
            let same = |known: &Verifier| bool::from(known.stored_key.ct_eq(&typed.stored_key)).then_some(());
            self.deriver.find(&passwords, same).await
        };
        self.judge(&claim, check).await.and(claim.user)
    }

    /// Runs a check and withholds its verdict for as long as earlier failures call for.
    async fn judge<T>(&self, claim: &Claim<'_>, check: impl Future<Output = Option<T>>) -> Option<T> {
        let began = Instant::now();
        let verdict = check.await;
        let user = claim.user.as_ref().map_or(passwords::stem(claim.name), |user| &user.name);
        let delay = self.throttle.record(claim.peer, user, verdict.is_some(), began.into_std());
        let delay = if verdict.is_some() { delay } else { delay.max(FAILURE_FLOOR) };
        if !delay.is_zero() {
            tokio::time::sleep_until(began + delay).await;
        }
        verdict
    }
}
