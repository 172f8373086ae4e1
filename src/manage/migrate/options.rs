//! The command's options, and the places that they select.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;

use crate::catalog::Survey;
use crate::config::{Config, Database};
use crate::manage::lifecycle::migrations::{Kind, LockPolicy, Place};
use crate::manage::lifecycle::{Result, refuse};

const MAX_NAME: usize = 200;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The migration's name, under which it is recorded
    #[arg(long, value_parser = name, required_unless_present = "status")]
    pub(super) name: Option<String>,
    /// The SQL file to apply
    #[arg(long, value_name = "FILE", required_unless_present_any = ["command", "status"])]
    pub(super) sql: Option<PathBuf>,
    /// Your own tool, which finds each place in DATABASE_URL and PG*
    #[arg(last = true, conflicts_with = "sql")]
    pub(super) command: Vec<OsString>,

    /// Show who is behind and whose tables differ from the rest, and change nothing
    #[arg(long, conflicts_with_all = ["dry_run", "mark_done"])]
    pub(crate) status: bool,
    /// Show the plan, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Record the migration as done without running it, where it was applied by hand
    #[arg(long)]
    pub(super) mark_done: bool,
    /// Also run it where an earlier migration is missing
    #[arg(long)]
    pub(super) out_of_order: bool,

    /// The kinds of place that the migration is for [default: all; shared tables if a tenant uses any]
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        value_delimiter = ',',
        value_name = "KINDS",
        help_heading = "Places"
    )]
    only: Vec<Kind>,
    /// The configuration's databases that the migration is for [default: all]
    #[arg(long = "in", value_delimiter = ',', value_name = "DATABASES", help_heading = "Places")]
    databases: Vec<String>,
    /// For now, only places whose tenants are all in these tiers
    #[arg(long, value_delimiter = ',', value_name = "TIERS", help_heading = "Places")]
    tier: Vec<String>,
    /// For now, only places on these stamps; `home` is the database's own url
    #[arg(long, value_delimiter = ',', value_name = "STAMPS", help_heading = "Places")]
    stamp: Vec<String>,
    /// For now, only places that these tenants have to themselves
    #[arg(long, value_delimiter = ',', value_name = "NAMES", help_heading = "Places")]
    tenant: Vec<String>,

    /// How many places the first wave has
    #[arg(long, default_value_t = 1, value_name = "COUNT", help_heading = "Waves")]
    pub(super) canary: usize,
    /// The percentage of places that are done after the second wave
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u8).range(..=100), value_name = "PERCENT")]
    #[arg(help_heading = "Waves")]
    pub(super) share: u8,
    /// Stop after this wave
    #[arg(long, value_enum, ignore_case = true, value_name = "WAVE", help_heading = "Waves")]
    pub(super) until: Option<Wave>,
    /// Go on to the other places after a failure
    #[arg(long, help_heading = "Waves")]
    pub(super) keep_going: bool,
    /// How many places of one server are changed at once
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u16).range(1..=64), value_name = "COUNT")]
    #[arg(help_heading = "Waves")]
    pub(super) jobs: u16,
    /// Run the tool on several schemas of one database at once, which Rails and Prisma do not allow
    #[arg(long, conflicts_with = "sql", help_heading = "Waves")]
    pub(super) parallel_schemas: bool,
    /// How long a statement waits for a lock [default: 500ms]
    #[arg(long, value_parser = lock_timeout, value_name = "TIME", help_heading = "Waves")]
    lock_timeout: Option<Duration>,
    /// How often a place is tried again after that
    #[arg(long, default_value_t = LockPolicy::DEFAULT.retries, value_name = "COUNT", help_heading = "Waves")]
    retries: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(super) enum Wave {
    Canary,
    Share,
    Rest,
}

impl Wave {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Canary => "canary",
            Self::Share => "share",
            Self::Rest => "rest",
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum BadValue {
    #[error("use 1 to {MAX_NAME} bytes, with no control character and no space at either end")]
    Name,
    #[error("write a time such as 500ms or 5s, from 1ms to a day")]
    LockTimeout,
}

fn name(text: &str) -> std::result::Result<String, BadValue> {
    let is_plain = text.trim() == text && !text.contains(char::is_control);
    (is_plain && (1..=MAX_NAME).contains(&text.len())).then(|| text.to_owned()).ok_or(BadValue::Name)
}

fn lock_timeout(text: &str) -> std::result::Result<Duration, BadValue> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(24 * 60 * 60);
    humantime::parse_duration(text).ok().filter(|time| allowed.contains(time)).ok_or(BadValue::LockTimeout)
}

pub(super) struct Selection<'p> {
    /// The kinds of place that the migration is for, now and later.
    pub(super) scope: Vec<String>,
    /// Those of them that this run is for.
    pub(super) places: Vec<&'p Place<'p>>,
}

fn allows(list: &[String], value: &str) -> bool {
    list.is_empty() || list.iter().any(|allowed| allowed == value)
}

impl Options {
    pub(super) fn lock_policy(&self) -> LockPolicy {
        LockPolicy {
            timeout: self.lock_timeout.unwrap_or(LockPolicy::DEFAULT.timeout),
            retries: self.retries,
        }
    }

    pub(super) fn select<'p>(
        &self,
        config: &Config,
        survey: &Survey,
        all: &'p [Place<'p>],
    ) -> Result<Selection<'p>> {
        self.check_names(config, survey)?;
        let mut scope = Vec::new();
        for database in config.databases.values().filter(|database| allows(&self.databases, &database.name)) {
            let kinds = self.kinds(database, all);
            scope.extend(kinds.iter().map(|kind| kind.scope(database)));
            if self.only.is_empty() && !kinds.contains(&Kind::Shared) {
                scope.push(Kind::Shared.unused_scope(database));
            }
        }
        let is_chosen = |tenant: &&str| {
            let tier = survey.directory.tenant(tenant).map_or("", |tenant| tenant.tier.name.as_str());
            allows(&self.tenant, tenant) && allows(&self.tier, tier)
        };
        let is_for_anyone = self.tenant.is_empty() && self.tier.is_empty();
        let places: Vec<_> = (all.iter().filter(|place| scope.contains(&place.scope())))
            .filter(|place| allows(&self.stamp, place.placement.stamp.as_deref().unwrap_or("home")))
            .filter(|place| is_for_anyone || !place.tenants.is_empty() && place.tenants.iter().all(is_chosen))
            .collect();
        if places.is_empty() && !(is_for_anyone && self.stamp.is_empty()) {
            refuse!("no place is selected; one that tenants share is selected only if all of them are");
        }
        if is_for_anyone && self.stamp.is_empty() {
            let placed: HashSet<&str> = all.iter().flat_map(|place| place.tenants.iter().copied()).collect();
            if let Some(lost) = survey.residents().find(|resident| !placed.contains(resident.name)) {
                refuse!(
                    "no database has the stamp of `{}`; mend its entry, or choose with --stamp",
                    lost.name
                );
            }
        }
        Ok(Selection { scope, places })
    }

    fn kinds(&self, database: &Database, all: &[Place<'_>]) -> Vec<Kind> {
        let is_used = |place: &Place<'_>| {
            place.kind == Kind::Shared && place.database.name == database.name && !place.tenants.is_empty()
        };
        match self.only[..] {
            [] if all.iter().any(is_used) => vec![Kind::Schemas, Kind::Databases, Kind::Shared],
            [] => vec![Kind::Schemas, Kind::Databases],
            _ => self.only.clone(),
        }
    }

    /// A misspelt name would leave its places out in silence.
    fn check_names(&self, config: &Config, survey: &Survey) -> Result<()> {
        let is_stamp =
            |name: &str| name == "home" || config.databases.values().any(|it| it.stamps.contains_key(name));
        let check = |what: &str, names: &[String], exists: &dyn Fn(&str) -> bool| {
            if let Some(name) = names.iter().find(|name| !exists(name)) {
                refuse!("there is no {what} `{name}`");
            }
            Ok(())
        };
        check("database", &self.databases, &|name| {
            config.databases.keys().any(|known| known.as_str() == name)
        })?;
        check("tier", &self.tier, &|name| survey.directory.tier(name).is_some())?;
        check("stamp", &self.stamp, &is_stamp)?;
        check("tenant", &self.tenant, &|name| survey.residents().any(|resident| resident.name == name))
    }
}
