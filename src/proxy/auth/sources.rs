//! Everything that logins are checked against besides the directory, loaded as one snapshot.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use super::acceptor::Acceptor;
use super::passwords::Passwords;
use super::query::Lookup;
use super::token::Tokens;
use super::userlist::{self, Userlist};
use crate::config::tenancy::{Access, User};
use crate::config::{Auth, JwtKeys, Secret, Tls};
use crate::postgres::net::tls::FileError;
use crate::protocol::auth::verifier::{Key, sha256};
use crate::protocol::wire::PgError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum SetupError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("auth.jwt.jwks_url must be an https:// URL, or an http:// one on loopback")]
    JwksUrl,
}

/// Tells one version of a file from the next: its inode, size and time of change.
type Version = Option<(u64, u64, i64, i64)>;

pub(crate) struct Sources {
    pub(crate) acceptor: Option<Acceptor>,
    pub(crate) tokens: Option<Arc<Tokens>>,
    pub(super) userlist: Userlist,
    lookup: Option<Arc<Lookup>>,
    salt_key: Key,
    tls: Option<Tls>,
    pub(super) auth: Auth,
    /// The files as they were at the last attempt to load them.
    versions: Mutex<Vec<Version>>,
}

impl Sources {
    /// Connections, fetched keys and salts carry over from `previous` where their settings are the same.
    pub(super) fn load(tls: Option<&Tls>, auth: &Auth, previous: Option<&Self>) -> Result<Self, SetupError> {
        // Taken first, so that a change during the load is seen at the next look.
        let versions = Mutex::new(versions(tls, auth));
        let lookup = previous.filter(|old| old.auth.query == auth.query).and_then(|old| old.lookup.clone());
        let old_tokens = previous.and_then(|old| old.tokens.as_deref());
        Ok(Self {
            acceptor: tls.map(Acceptor::load).transpose()?,
            tokens: auth.jwt.as_ref().map(|jwt| Tokens::load(jwt, old_tokens)).transpose()?.map(Arc::new),
            userlist: auth.userlist.as_deref().map(userlist::read).transpose()?.unwrap_or_default(),
            lookup: lookup.or_else(|| auth.query.clone().map(|query| Lookup::new(query).into())),
            salt_key: match &auth.salt_key {
                Some(key) => sha256(key.expose().as_bytes()),
                None => previous.map_or_else(rand::random, |old| old.salt_key),
            },
            tls: tls.cloned(),
            auth: auth.clone(),
            versions,
        })
    }

    /// A new snapshot, if a file has changed and all of them are usable.
    pub(super) fn renewed(&self) -> Option<Self> {
        let now = versions(self.tls.as_ref(), &self.auth);
        if std::mem::replace(&mut *self.versions.lock(), now.clone()) == now {
            return None;
        }
        Self::load(self.tls.as_ref(), &self.auth, Some(self))
            .inspect(|_| tracing::info!("loaded changed credential files"))
            .inspect_err(|error| tracing::warn!(%error, "a credential file changed; keeping the old ones"))
            .ok()
    }

    pub(super) fn passwords(&self, secrets: &[Secret], login_name: &str) -> Passwords {
        Passwords::new(secrets, login_name, &self.salt_key)
    }

    /// The passwords of a user that the directory lists without one.
    pub(super) async fn look_up(&self, name: &str) -> Result<Vec<Secret>, PgError> {
        match (self.userlist.get(name), &self.lookup) {
            (Some(password), _) => Ok(vec![password.clone()]),
            (None, Some(lookup)) => Ok(Box::pin(lookup.find(name)).await?.passwords),
            (None, None) => Ok(Vec::new()),
        }
    }

    /// A user that the directory lacks, if the auth query gives it a tenant or may admit direct users.
    pub(super) async fn discover(&self, name: &str) -> Result<Option<(Arc<User>, Vec<Secret>)>, PgError> {
        let (Some(lookup), Ok(user_name)) = (&self.lookup, name.parse()) else { return Ok(None) };
        let found = Box::pin(lookup.find(name)).await?;
        let is_direct =
            self.auth.query.as_ref().is_some_and(|query| query.direct) && !found.passwords.is_empty();
        let access =
            found.tenant.map(Access::Tenant).or_else(|| is_direct.then(|| Access::Direct(Box::default())));
        Ok(access.map(|access| (User::new(user_name, access).into(), found.passwords)))
    }
}

fn versions(tls: Option<&Tls>, auth: &Auth) -> Vec<Version> {
    let mut paths: Vec<&PathBuf> = auth.userlist.iter().collect();
    if let Some(tls) = tls {
        paths.extend([&tls.cert, &tls.key].into_iter().chain(&tls.client_ca).chain(&tls.client_crl));
    }
    paths.extend(auth.jwt.as_ref().and_then(|jwt| match &jwt.keys {
        JwtKeys::File(path) => Some(path),
        JwtKeys::Url { ca, .. } => ca.as_ref(),
    }));
    let version =
        |path: &PathBuf| path.metadata().ok().map(|m| (m.ino(), m.size(), m.ctime(), m.ctime_nsec()));
    paths.into_iter().map(version).collect()
}
