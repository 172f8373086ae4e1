//! `landlord init`: writes a starting configuration for a database.

use std::process::ExitCode;

use super::{ConfigPath, Outcome};
use crate::config::{Config, DatabaseName, Parse, ServerUrl, draft};

const TEMPLATE: &str = include_str!("../../pooler.toml");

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
    Config::parse(&text, path)?;
    draft::save(path, &text, args.force)?;

    let path = path.display();
    println!("Wrote {path}, with a random seal key and random passwords. Next:\n");
    println!("  1. Put your own tenants and their ids in place of the two examples.");
    println!("  2. landlord install --config {path} --database {name} --url OWNER_URL");
    println!("  3. As the owner, for each tenant table: SELECT landlord.protect('orders', 'tenant_id');");
    println!("  4. landlord check --config {path}");
    println!("  5. landlord serve --config {path}");
    Ok(ExitCode::SUCCESS)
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
