//! Which pools a configuration makes, and how each is set up.

use std::fmt;
use std::time::Duration;

use crate::config::tenancy::{Placement, Tier};
use crate::config::{Config, Database, DatabaseName, Host, ServerUrl, Stamp};
use crate::protocol::seal::SealKeys;
use crate::protocol::wire::{PgError, SqlState};
use crate::scheduler::GroupTerms;

/// A pool is known by names rather than by address, so that a reload can point it, with everyone who
/// waits in it, at another host.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct PoolKey {
    pub(super) database: DatabaseName,
    pub(super) site: Site,
    pub(super) purpose: Purpose,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Site {
    Home,
    Stamp(String),
    /// A server that only tenants' own URLs name.
    Own(Vec<Host>),
    /// The server of `[databases."*"]`.
    Wildcard,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Purpose {
    Primary,
    Replica(Vec<Host>),
    Maintenance,
}

#[derive(PartialEq)]
pub(super) struct Spec {
    pub(super) url: ServerUrl,
    /// Whose schema its servers have: for a replica, that of another server than `url`.
    pub(super) primary: ServerUrl,
    pub(super) max: usize,
    pub(super) min: usize,
    pub(super) idle_timeout: Duration,
    pub(super) lifetime: Duration,
    pub(super) seal: Option<SealKeys>,
    pub(super) health_interval: Duration,
    pub(super) max_replica_lag: Duration,
    pub(super) has_replicas: bool,
}

impl Site {
    /// A tenant's own URL on a configured server counts against that server's cap.
    pub(super) fn of(placement: &Placement, database: &Database) -> Self {
        match (&placement.url, &placement.stamp) {
            (Some(url), _) if url.hosts == database.home.url.hosts => Self::Home,
            (Some(url), _) => match database.stamps.iter().find(|(_, stamp)| stamp.url.hosts == url.hosts) {
                Some((name, _)) => Self::Stamp(name.clone()),
                None => Self::Own(url.hosts.clone()),
            },
            (None, Some(name)) => Self::Stamp(name.clone()),
            (None, None) => Self::Home,
        }
    }

    pub(super) fn stamp<'a>(&self, database: &'a Database) -> Option<&'a Stamp> {
        match self {
            Self::Home | Self::Wildcard => Some(&database.home),
            Self::Stamp(name) => database.stamps.get(name),
            Self::Own(_) => None,
        }
    }
}

impl PoolKey {
    /// The pools that exist whether or not anyone uses them: each configured server and its replicas.
    pub(super) fn permanent(config: &Config) -> Vec<Self> {
        let mut keys = Vec::new();
        for database in config.databases.values() {
            let stamps = database.stamps.iter().map(|(name, stamp)| (Site::Stamp(name.clone()), stamp));
            for (site, stamp) in stamps.chain([(Site::Home, &database.home)]) {
                let key = |purpose| Self { database: database.name.clone(), site: site.clone(), purpose };
                keys.push(key(Purpose::Primary));
                keys.extend(stamp.replicas.iter().map(|url| key(Purpose::Replica(url.hosts.clone()))));
            }
        }
        keys
    }

    pub(super) fn is_permanent(&self) -> bool {
        self.purpose != Purpose::Maintenance && !matches!(self.site, Site::Own(_) | Site::Wildcard)
    }

    /// Whether this is the pool of a database's own `url`.
    pub(super) fn is_home(&self) -> bool {
        matches!(self.site, Site::Home | Site::Wildcard) && self.purpose == Purpose::Primary
    }

    pub(super) fn is_replica(&self) -> bool {
        matches!(self.purpose, Purpose::Replica(_))
    }

    /// Whether `spec` would give one, which costs far more.
    pub(super) fn is_in(&self, config: &Config) -> bool {
        match (&self.site, &self.purpose) {
            (Site::Home, Purpose::Primary) => config.databases.contains_key(&self.database),
            _ => self.spec(config).is_some(),
        }
    }

    /// `None` if the configuration has no such pool.
    pub(super) fn spec(&self, config: &Config) -> Option<Spec> {
        let wildcard = config.wildcard_for(&self.database);
        let is_its_site = wildcard.is_some() == (self.site == Site::Wildcard);
        let database = config.section_for(&self.database).filter(|_| is_its_site)?;
        let stamp = self.site.stamp(database);
        let (mut url, mut max, mut min) = match &self.site {
            Site::Own(hosts) => {
                let url = ServerUrl { hosts: hosts.clone(), ..database.home.url.clone() };
                (url, database.home.max_connections, 0)
            }
            _ => stamp.map(|stamp| (stamp.url.clone(), stamp.max_connections, stamp.min_connections))?,
        };
        let mut primary = url.clone();
        match &self.purpose {
            Purpose::Primary => {}
            Purpose::Replica(hosts) => {
                (url, min) = (stamp?.replicas.iter().find(|url| url.hosts == *hosts)?.clone(), 0)
            }
            Purpose::Maintenance => {
                let maintenance = database.maintenance.as_ref()?;
                (url, max, min) = (url.with_role(&maintenance.role), maintenance.max_connections, 0);
            }
        }
        if let Some(wildcard) = wildcard {
            [url, primary] = [url, primary].map(|url| wildcard.url_for(&self.database, url));
        }
        Some(Spec {
            // With no role in the URL there is nobody to keep servers warm as.
            min: if url.user.is_empty() { 0 } else { min as usize },
            url,
            primary,
            max: max as usize,
            idle_timeout: database.server_idle_timeout.unwrap_or(Duration::MAX),
            lifetime: database.server_lifetime.unwrap_or(Duration::MAX),
            seal: database.seal.clone(),
            health_interval: database.health_interval,
            max_replica_lag: database.max_replica_lag,
            has_replicas: self.purpose == Purpose::Primary
                && stamp.is_some_and(|stamp| !stamp.replicas.is_empty()),
        })
    }
}

/// The pool's name in logs, on the console and in Redis.
impl fmt::Display for PoolKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |hosts: &[Host]| hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(",");
        write!(f, "{}", self.database)?;
        match &self.site {
            Site::Home | Site::Wildcard => {}
            Site::Stamp(name) => write!(f, "/{name}")?,
            Site::Own(hosts) => write!(f, "@{}", list(hosts))?,
        }
        match &self.purpose {
            Purpose::Primary => Ok(()),
            Purpose::Replica(hosts) => write!(f, "/replica@{}", list(hosts)),
            Purpose::Maintenance => f.write_str("/@maintenance"),
        }
    }
}

pub(super) fn group_terms(tier: &Tier) -> GroupTerms {
    GroupTerms {
        cap: tier.total_connections.map_or(usize::MAX, |cap| cap as usize),
        reserve: tier.reserve as usize,
    }
}

pub(super) fn no_such_database(name: &DatabaseName) -> PgError {
    PgError::new(SqlState::INVALID_CATALOG_NAME, format!("database \"{name}\" does not exist"))
}
