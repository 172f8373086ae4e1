//! `landlord install`: applies `sql/` to a database and stores its seal keys.

use std::process::ExitCode;

use super::{ConfigPath, Outcome};
use crate::config::{Config, Database, Problem, ServerUrl};
use crate::postgres::dial;
use crate::postgres::schema::{self, HardeningItem, OutdatedTable, Upgrade, Wanted};

const GUARDED: &str = "event triggers guard the protected tables";
const UNGUARDED: &str = "no event triggers guard the protected tables, as only a superuser may create them";

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    config: ConfigPath,
    /// The [databases.NAME] whose seal key to store; optional if there is only one
    #[arg(long, value_name = "NAME")]
    database: Option<String>,
    /// Where to install, as a role with CREATE on the database that is not the server role
    /// [default: the owner_url of the database and of each of its stamps]
    #[arg(long, value_name = "OWNER_URL", env = "LANDLORD_OWNER_URL", hide_env_values = true)]
    url: Option<String>,
    /// Also close what tenants that share a server role can see of each other; needs a superuser
    #[arg(long)]
    harden: bool,
    /// Remove the seal from the database if the configuration has no seal_key
    #[arg(long)]
    unseal: bool,
}

#[derive(Debug, thiserror::Error)]
enum ArgsError {
    #[error("--database must name one of the configuration's databases: {}", .0.join(", "))]
    Database(Vec<String>),
    #[error("--url: {0}")]
    Url(#[from] Problem),
    #[error("give --url, or set owner_url in the configuration")]
    NoUrl,
}

pub(super) fn run(args: Args) -> Outcome {
    let config = Config::load(&args.config.path)?;
    let database = chosen(&config, args.database.as_deref())?;
    let places = places(database, args.url.as_deref())?;
    super::block_on(async {
        let (mut is_hardened, mut is_upgraded) = (true, true);
        for (url, server_role) in places {
            let keys = database.seal.as_ref();
            let wanted =
                Wanted { keys, tenant_setting: &config.tenant_setting, server_role, may_unseal: args.unseal };
            let installed = schema::install(&mut dial::connect_private(&url).await?, &wanted).await?;
            println!("{url}\n  {}", summary(installed.found, &wanted));
            is_upgraded &= report_tables(&installed.tables);
            println!("  {}", if installed.is_guarded { GUARDED } else { UNGUARDED });
            if args.harden {
                for HardeningItem { what, is_open } in schema::harden(&dial::connect(&url).await?).await? {
                    println!("  {:6} {what}", if is_open { "open" } else { "closed" });
                    is_hardened &= !is_open;
                }
            }
        }
        if !is_hardened {
            eprintln!("Hardening is incomplete: only a superuser can close what is still open.");
        }
        if !is_upgraded {
            eprintln!("Some tables are not upgraded. They work as before: run install again.");
        }
        Ok(if is_hardened && is_upgraded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    })
}

fn chosen<'a>(config: &'a Config, name: Option<&str>) -> Result<&'a Database, ArgsError> {
    let only = config.databases.values().next().filter(|_| config.databases.len() == 1);
    let found = name.map_or(only, |name| config.database(name)).map(AsRef::as_ref);
    found.ok_or_else(|| ArgsError::Database(config.databases.keys().map(ToString::to_string).collect()))
}

/// Each owner's URL, with the server role of its stamp.
fn places<'a>(database: &'a Database, url: Option<&str>) -> Result<Vec<(ServerUrl, &'a str)>, ArgsError> {
    let stamps = [&database.home].into_iter().chain(database.stamps.values());
    if let Some(url) = url {
        // Parsed here and not by clap, whose error would repeat the password.
        let url: ServerUrl = url.parse()?;
        // A tenant's own database is no stamp's, and has the server role of a stamp on its server.
        let on_server = stamps.filter(|stamp| stamp.url.hosts == url.hosts);
        let stamp =
            on_server.min_by_key(|stamp| stamp.url.database != url.database).unwrap_or(&database.home);
        return Ok(vec![(url, &stamp.url.user)]);
    }
    let places = stamps.map(|stamp| Some((stamp.owner_url.clone()?, stamp.url.user.as_str())));
    places.collect::<Option<_>>().ok_or(ArgsError::NoUrl)
}

/// Returns false if a table is left that this role could have upgraded.
fn report_tables(tables: &[(OutdatedTable, Upgrade)]) -> bool {
    let done = tables.iter().filter(|(_, upgrade)| matches!(upgrade, Upgrade::Done)).count();
    if !tables.is_empty() {
        println!("  protected tables upgraded: {done} of {}", tables.len());
    }
    for (OutdatedTable { name, owner, narrowed, .. }, upgrade) in tables {
        let remark = match (upgrade, narrowed) {
            (Upgrade::Done, None) => continue,
            (Upgrade::Done, Some(policies)) => {
                format!("its policies ({policies}) now admit only the tenant's rows")
            }
            (Upgrade::Busy, _) => "not upgraded, as other transactions hold locks".to_owned(),
            (Upgrade::NotOwner, _) => {
                format!("not upgraded; its owner {owner} must call landlord.upgrade_table on it")
            }
            (Upgrade::Failed(cause), _) => format!("not upgraded: {cause}"),
        };
        // Whoever creates a table chooses its name, which must not steer the operator's terminal.
        println!("  {}", format!("{name}: {remark}").replace(char::is_control, "?"));
    }
    tables.iter().all(|(_, upgrade)| matches!(upgrade, Upgrade::Done | Upgrade::NotOwner))
}

fn summary(found: usize, wanted: &Wanted<'_>) -> String {
    let schema = match found {
        0 => "installed at",
        schema::VERSION => "is at",
        _ => "upgraded to",
    };
    let seal = match wanted.keys {
        None => "not sealed, as there is no seal_key",
        Some(keys) if keys.previous.is_some() => "sealed, and accepts previous_seal_key too",
        Some(_) => "sealed",
    };
    format!("schema landlord {schema} version {}; {seal}", schema::VERSION)
}
