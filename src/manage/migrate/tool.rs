//! Running the team's own migration tool on one place. The environment says where, since anyone can read a command line.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::process::Stdio;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::process::Command;
use tokio_postgres::types::Oid;

use crate::config::{ChannelBinding, Host, ServerUrl, SslMode, SslNegotiation};
use crate::manage::lifecycle::migrations::{Failure, Place, Session, checksum};
use crate::manage::lifecycle::{Context, Error, Result};
use crate::postgres::dial;

/// How much of the end of its output a failure shows.
const OUTPUT_SHOWN: u64 = 4096;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// Each of libpq's parameters that we give, with its variable. The last two could only redirect the tool.
const VARIABLES: [(&str, &str); 17] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("hostaddr", "PGHOSTADDR"),
    ("service", "PGSERVICE"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
];

pub(super) struct Tool<'o> {
    program: &'o OsStr,
    arguments: &'o [OsString],
    /// Of the command line.
    pub(super) checksum: String,
    cannot_start: Cell<bool>,
}

impl<'o> Tool<'o> {
    pub(super) fn new(program: &'o OsStr, arguments: &'o [OsString]) -> Self {
        let words = [program].into_iter().chain(arguments.iter().map(OsString::as_os_str));
        let line = words.map(OsStr::as_encoded_bytes).collect::<Vec<_>>().join(&0);
        Self { program, arguments, checksum: checksum(&line), cannot_start: Cell::new(false) }
    }

    pub(super) fn cannot_start(&self) -> bool {
        self.cannot_start.get()
    }

    /// The session must have entered the place. Returns the new relations.
    pub(super) async fn apply(
        &self,
        session: &mut Session,
        place: &Place<'_>,
        name: &str,
        lock_timeout: Duration,
    ) -> std::result::Result<Vec<Oid>, Failure> {
        let progress = session.begin(place, name, &self.checksum).await?;
        if progress.is_done {
            return Ok(Vec::new());
        }
        let application_name = format!("landlord migrate {}", &checksum(place.schema().as_bytes())[..16]);
        if session.has_client(&application_name).await? {
            return Err(Failure::Busy(Error::Refused(
                "the tool of an earlier run is still connected".into(),
            )));
        }
        let mut url = place.owner_url()?;
        url.options = Some(options(session, place, &url, lock_timeout).await?);
        url.application_name = Some(application_name);
        let password = dial::current_password(&url).await;
        url.password = password.context(|| "cannot get the password of owner_url".to_owned())?;
        let Some(complaint) = self.run(place, &url).await? else {
            return Ok(session.finish((place, name), &progress, true).await?);
        };
        // The SQLSTATE, or PostgreSQL's words for it.
        if ["55P03", "due to lock timeout", "deadlock detected"].iter().any(|sign| complaint.contains(sign)) {
            return Err(Failure::Busy(Error::Refused(complaint)));
        }
        let advice = match complaint.contains("would be affected by row-level security") {
            true => "\nrow security would hide rows from the tool; give the role in owner_url BYPASSRLS",
            false => "",
        };
        Err(Error::Refused(complaint + advice).into())
    }

    /// Returns how it ended and the end of its output, if it failed.
    async fn run(&self, place: &Place<'_>, url: &ServerUrl) -> Result<Option<String>> {
        // Not a pipe, which a process that the tool leaves behind would keep open.
        let mut output = tempfile::tempfile()?;
        let mut command = Command::new(self.program);
        command
            .args(self.arguments)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?);
        set_environment(&mut command, url);
        command
            .env("LANDLORD_PLACE", &place.name)
            .env("LANDLORD_TENANT", place.only_tenant().unwrap_or_default());
        command.env("LANDLORD_SCHEMA", place.placement.schema.as_deref().unwrap_or("public"));
        let program = self.program.display();
        let started = command.kill_on_drop(true).spawn().inspect_err(|_| self.cannot_start.set(true));
        let status = started.context(|| format!("cannot run {program}"))?.wait().await?;
        if status.success() {
            return Ok(None);
        }
        let secrets =
            url.password.iter().flat_map(|secret| [encode(secret.expose()), secret.expose().to_owned()]);
        let secrets: Vec<_> = secrets.filter(|secret| !secret.is_empty()).collect();
        let text = secrets.iter().fold(tail(&mut output)?, |text, secret| text.replace(secret, "********"));
        Ok(Some(format!("{program} ended with {status}\n{}", text.trim_end())))
    }
}

/// Whole lines only, so that no password is cut in two and so escapes masking.
fn tail(file: &mut File) -> Result<String> {
    let start = file.metadata()?.len().saturating_sub(OUTPUT_SHOWN);
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    file.take(OUTPUT_SHOWN).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let cut = text.split_once('\n').or_else(|| text.split_once(' ')).filter(|_| start > 0);
    Ok(cut.map_or(&*text, |(_, rest)| rest).to_owned())
}

/// The settings of the tool's sessions, after those of `url`.
async fn options(
    session: &mut Session,
    place: &Place<'_>,
    url: &ServerUrl,
    lock_timeout: Duration,
) -> Result<String> {
    // A seal holds for one connection, so we cannot make one for the tool's.
    let tenant_id = place.tenant_id.as_ref().filter(|_| place.database.seal.is_none());
    let needs = session.tool_needs(place, tenant_id.is_some()).await?;
    // A tool that finds its table of versions in `public` takes the schema for migrated.
    let path = place.search_path().map(|path| match needs.would_mistake_public {
        true => path.trim_end_matches(",public").to_owned(),
        false => path,
    });
    let settings = [
        path.map(|path| format!("search_path={path}")),
        tenant_id.map(|id| format!("{}={id}", place.config.tenant_setting)),
        // A query that a policy would filter then fails, and does not miss rows.
        (!needs.sees_all_rows).then(|| "row_security=off".to_owned()),
        Some(format!("lock_timeout={}", lock_timeout.as_millis())),
        Some("landlord.past_fence=on".to_owned()),
    ];
    let escape = |setting: String| format!("-c {}", setting.replace('\\', "\\\\").replace(' ', "\\ "));
    let all: Vec<_> =
        url.options.clone().into_iter().chain(settings.into_iter().flatten().map(escape)).collect();
    Ok(all.join(" "))
}

fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// libpq's defaults are left out, as other drivers read them differently or refuse them.
fn parameters(url: &ServerUrl) -> Vec<(&'static str, String)> {
    let path = |path: &Option<std::path::PathBuf>| path.as_ref().map(|path| path.display().to_string());
    let address = |host: &Host| match host {
        Host::Tcp { address: Some(address), .. } => address.to_string(),
        _ => String::new(),
    };
    let addresses: Vec<_> = url.hosts.iter().map(address).collect();
    let all = [
        ("hostaddr", addresses.iter().any(|address| !address.is_empty()).then(|| addresses.join(","))),
        ("options", url.options.clone()),
        ("application_name", url.application_name.clone()),
        ("sslmode", (url.ssl_mode != SslMode::Prefer).then(|| url.ssl_mode.to_string())),
        (
            "sslnegotiation",
            (url.ssl_negotiation == SslNegotiation::Direct).then(|| url.ssl_negotiation.to_string()),
        ),
        ("sslrootcert", path(&url.ssl_root_cert)),
        ("sslcert", path(&url.ssl_cert)),
        ("sslkey", path(&url.ssl_key)),
        (
            "channel_binding",
            (url.channel_binding != ChannelBinding::Prefer).then(|| url.channel_binding.to_string()),
        ),
        ("target_session_attrs", (url.hosts.len() > 1).then(|| "read-write".to_owned())),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn set_environment(command: &mut Command, url: &ServerUrl) {
    let split = |host: &Host| match host {
        Host::Tcp { host, port, .. } => (host.clone(), port.to_string()),
        Host::Unix { dir, port } => (dir.display().to_string(), port.to_string()),
    };
    let address = |host: &Host| match host {
        Host::Tcp { .. } => host.to_string(),
        Host::Unix { dir, port } => format!("{}:{port}", encode(&dir.display().to_string())),
    };
    let (mut given, password) = (parameters(url), url.password.as_ref().map(|secret| secret.expose()));
    let query: Vec<_> = given.iter().map(|(name, value)| format!("{name}={}", encode(value))).collect();
    let login = encode(&url.user) + &password.map(|text| format!(":{}", encode(text))).unwrap_or_default();
    let addresses = url.hosts.iter().map(address).collect::<Vec<_>>().join(",");
    let database = encode(&url.database);
    command.env("DATABASE_URL", format!("postgresql://{login}@{addresses}/{database}?{}", query.join("&")));

    let (hosts, ports): (Vec<_>, Vec<_>) = url.hosts.iter().map(split).unzip();
    given.extend([("host", hosts.join(",")), ("port", ports.join(","))]);
    given.extend([("dbname", url.database.clone()), ("user", url.user.clone())]);
    given.extend(password.map(|text| ("password", text.to_owned())));
    if url.ssl_mode == SslMode::VerifyFull && url.ssl_root_cert.is_none() {
        given.push(("sslrootcert", "system".into()));
    }
    for (parameter, variable) in VARIABLES {
        match given.iter().find(|(name, _)| *name == parameter) {
            Some((_, value)) => command.env(variable, value),
            None => command.env_remove(variable),
        };
    }
}
