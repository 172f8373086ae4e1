//! `landlord init`: writes a starting configuration for a database.

use std::process::ExitCode;
use std::time::Duration;

use super::{ConfigPath, Outcome};
use crate::config::{Config, DatabaseName, Parse, ServerUrl, draft};
use crate::manage::audit::{self, AuditError, Suggestion};
use crate::protocol::model::Policy;
use crate::util::with_causes;

const TEMPLATE: &str = include_str!("../../pooler.toml");

/// The file is written all the same if the database does not answer.
const DETECTION_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub(super) struct Args {
    /// The database, as the role that the application uses: postgres://app:password@host:5432/app
    #[arg(env = "DATABASE_URL", hide_env_values = true)]
    url: String,
    #[command(flatten)]
    config: ConfigPath,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

pub(super) fn run(args: Args) -> Outcome {
    let path = &args.config.path;
    let url = ServerUrl::parse(&args.url)?;
    let name = if DatabaseName::is_console(&url.database) { "app" } else { &url.database };
    let text = fill_template(args.url.trim(), name);
    let config = Config::parse(&text, path)?;
    super::block_on(async {
        let (text, remark) = with_tenant_column(text, &config, &url).await;
        Config::parse(&text, path)?;
        draft::save(path, &text, args.force)?;

        let path = path.display();
        println!("Wrote {path}, with a random seal key and random passwords.\n{remark}\nNext:\n");
        println!("  1. Put your own tenants and their ids in place of the two examples.");
        println!("  2. landlord install --config {path} --database {name} --url OWNER_URL");
        println!("  3. landlord adopt --config {path} > adopt.sql; read it; psql OWNER_URL -f adopt.sql");
        println!("  4. landlord check --config {path}");
        println!("  5. landlord serve --config {path}");
        Ok(ExitCode::SUCCESS)
    })
}

/// Adds the tenant column that the database seems to use, and says what was found.
async fn with_tenant_column(text: String, config: &Config, url: &ServerUrl) -> (String, String) {
    let default: String = config.databases.values().map(|database| &*database.tenant_column).collect();
    let policy = Policy {
        tenant_setting: config.tenant_setting.clone(),
        tenant_column: default.clone(),
        ..Policy::default()
    };
    let found = tokio::time::timeout(DETECTION_TIMEOUT, audit::detect_column(url, &policy)).await;
    let otherwise = format!("Set tenant_column if it is not {default}.");
    match found.map_err(AuditError::from).and_then(|found| found) {
        Ok(Some(Suggestion { column, tables }))
            if column.trim() == column && !column.contains(char::is_control) =>
        {
            let key = format!("\ntenant_column = {}\nmin_connections", toml::Value::from(&*column));
            let remark =
                format!("The tenant column seems to be {column}, which is in {tables} of the tables.");
            (if column == default { text } else { text.replacen("\nmin_connections", &key, 1) }, remark)
        }
        Ok(_) => (text, format!("No column looks like a tenant's id. {otherwise}")),
        Err(error) => (text, format!("The database could not be read: {}. {otherwise}", with_causes(&error))),
    }
}

/// The shipped file, with this database in it, no rates, and no secret that anyone else has.
fn fill_template(url: &str, database: &str) -> String {
    let fill = |line: &str| match line.split(" = ").next() {
        Some("[databases.app]") => draft::heading(&["databases", database]),
        Some("url") => format!("url = {}", toml::Value::from(url)),
        // A new server allows 100 connections in all.
        Some("max_connections") => line.replace("= 200 ", "= 80  "),
        // What a page costs differs so much between applications that no rate is safe to start with.
        Some("rate" | "burst") => format!("# {line}"),
        Some("password") => format!("password = \"{}\"", hex::encode(rand::random::<[u8; 16]>())),
        Some("# seal_key") => format!("seal_key = \"{}\"", hex::encode(rand::random::<[u8; 32]>())),
        _ => line.to_owned(),
    };
    TEMPLATE.lines().map(|line| fill(line) + "\n").collect()
}
