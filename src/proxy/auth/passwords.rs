//! Turns a user's stored passwords, plain or hashed, into verifiers that share one salt.

use std::sync::Arc;

use dashmap::DashMap;
use tokio::sync::Semaphore;

use crate::config::Secret;
use crate::protocol::auth::verifier::{self, Key, Salt, Verifier, mac, sha256};
use crate::util::run_blocking_limited;

/// Above the users of a large catalog; past it the cache starts afresh.
const MAX_DERIVED: usize = 200_000;

/// What a password is checked against. With no password in it, it stands in for an unknown user.
pub(crate) struct Passwords {
    pub(crate) salt: Salt,
    stored: Vec<Stored>,
}

enum Stored {
    Hashed(Verifier),
    Plain(Secret),
}

impl Passwords {
    /// A verifier brings its own salt. Plain and unknown users get one that depends on the name alone.
    pub(super) fn new(secrets: &[Secret], login_name: &str, salt_key: &Key) -> Self {
        let classify = |secret: &Secret| match secret.expose() {
            text if text.starts_with(verifier::PREFIX) => Verifier::parse(text).map(Stored::Hashed),
            "" => None,
            _ => Some(Stored::Plain(secret.clone())),
        };
        let stored: Vec<_> = secrets.iter().filter_map(classify).collect();
        let own = stored.iter().find_map(|stored| match stored {
            Stored::Hashed(verifier) => Some(verifier.salt.clone()),
            Stored::Plain(_) => None,
        });
        Self {
            salt: own.unwrap_or_else(|| Salt::from_seed(&mac(salt_key, stem(login_name).as_bytes()))),
            stored,
        }
    }

    pub(super) fn has_verifier(&self) -> bool {
        self.stored.iter().any(|stored| matches!(stored, Stored::Hashed(_)))
    }
}

/// `web.acme` and `web.globex` show one salt and share one count of failures, so `nobody.acme` and
/// `nobody.globex` must too.
pub(super) fn stem(login_name: &str) -> &str {
    login_name.split('.').next().unwrap_or_default()
}

/// Derives the verifier of each plain password once, at its first use, and off the runtime's workers.
pub(super) struct Deriver {
    derived: Arc<DashMap<Key, Verifier>>,
    /// One derivation at a time leaves the other cores to queries.
    thread: Arc<Semaphore>,
}

impl Default for Deriver {
    fn default() -> Self {
        Self { derived: Arc::default(), thread: Arc::new(Semaphore::new(1)) }
    }
}

impl Deriver {
    /// What `check` returns for the first of the verifiers that it accepts.
    pub(super) async fn find<T>(
        &self,
        passwords: &Passwords,
        check: impl Fn(&Verifier) -> Option<T>,
    ) -> Option<T> {
        for stored in &passwords.stored {
            let found = match stored {
                Stored::Hashed(verifier) => check(verifier),
                Stored::Plain(password) => check(&self.cached(password, &passwords.salt).await?),
            };
            if found.is_some() {
                return found;
            }
        }
        None
    }

    async fn cached(&self, password: &Secret, salt: &Salt) -> Option<Verifier> {
        let key = sha256(
            &[&sha256(&salt.bytes)[..], &salt.iterations.to_be_bytes(), password.expose().as_bytes()]
                .concat(),
        );
        if let Some(verifier) = self.derived.get(&key) {
            return Some(verifier.clone());
        }
        let (derived, password, salt) = (self.derived.clone(), password.clone(), salt.clone());
        let derive = move || {
            // A pool of clients that start together all miss, and all but the first find it here.
            if let Some(verifier) = derived.get(&key) {
                return verifier.clone();
            }
            let verifier = Verifier::derive(password.expose(), salt);
            if derived.len() >= MAX_DERIVED {
                derived.clear();
            }
            derived.insert(key, verifier.clone());
            verifier
        };
        run_blocking_limited(&self.thread, derive).await
    }

    /// The verifier of a password that someone typed, which is never cached.
    pub(super) async fn typed(&self, password: Secret, salt: &Salt) -> Option<Verifier> {
        let salt = salt.clone();
        run_blocking_limited(&self.thread, move || Verifier::derive(password.expose(), salt)).await
    }
}
