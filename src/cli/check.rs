//! `landlord check`: validates the configuration and audits each database.

use std::collections::HashSet;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use serde::Serialize;

use super::{COULD_NOT_RUN, ConfigPath, Outcome};
use crate::catalog::{self, Survey, Wanted};
use crate::config::Config;
use crate::manage::audit::{self, AuditLogin, Finding, PooledUrl, Severity};
use crate::util::with_causes;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    config: ConfigPath,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Only validate the configuration, and connect to nothing
    #[arg(long)]
    offline: bool,
    /// The mildest finding that makes the exit code 1
    #[arg(long, value_name = "SEVERITY", default_value = "warning")]
    fail_on: FailOn,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum FailOn {
    Grave,
    Warning,
}

/// The result for one server role in one PostgreSQL database.
#[derive(Serialize)]
struct Audit {
    database: String,
    url: String,
    tenant_tables: usize,
    findings: Vec<Finding>,
    /// Why it could not be audited.
    error: Option<String>,
}

impl From<PooledUrl> for Audit {
    fn from(PooledUrl { database, url, finding }: PooledUrl) -> Self {
        Self { database, url: url.to_string(), tenant_tables: 0, findings: vec![finding], error: None }
    }
}

#[derive(Default, Serialize)]
struct Report {
    /// Entries of the catalog that poolers pass over, each with the reason.
    invalid_entries: Vec<String>,
    audits: Vec<Audit>,
}

pub(super) fn run(args: Args) -> Outcome {
    let config = Arc::new(Config::load(&args.config.path)?);
    super::block_on(async {
        let report = if args.offline { Report::default() } else { Report::on(&config).await? };
        let mut out = io::stdout().lock();
        if args.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
        } else {
            writeln!(out, "{} is valid.", config.path().display())?;
            if !args.offline {
                report.print(&mut out)?;
            }
        }
        Ok(report.exit_code(args.fail_on))
    })
}

impl Report {
    async fn on(config: &Arc<Config>) -> Result<Self, catalog::Error> {
        let Survey { directory, rejected } = Survey::take(config, Wanted::Everything).await?;
        let invalid = rejected.iter().map(|entry| format!("{} {}: {}", entry.kind, entry.name, entry.reason));
        let targets = AuditLogin::all(config, &directory);
        let mut audits = audit_all(&targets).await;
        audits.extend(audit::pooled_urls(config, &targets).await.into_iter().map(Audit::from));
        Ok(Self { invalid_entries: invalid.collect(), audits })
    }

    /// An invalid entry counts as a warning.
    fn count(&self, severity: Severity) -> usize {
        let findings = self.audits.iter().flat_map(|audit| &audit.findings).map(|finding| finding.severity);
        let entries = self.invalid_entries.iter().map(|_| Severity::Warning);
        findings.chain(entries).filter(|found| *found == severity).count()
    }

    fn failures(&self) -> usize {
        self.audits.iter().filter(|audit| audit.error.is_some()).count()
    }

    fn exit_code(&self, fail_on: FailOn) -> ExitCode {
        let warnings = if fail_on == FailOn::Warning { self.count(Severity::Warning) } else { 0 };
        match (self.failures(), self.count(Severity::Grave) + warnings) {
            (0, 0) => ExitCode::SUCCESS,
            (0, _) => ExitCode::FAILURE,
            _ => ExitCode::from(COULD_NOT_RUN),
        }
    }

    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        for entry in &self.invalid_entries {
            writeln!(out, "warning: the catalog has an invalid {}", printable(entry))?;
        }
        self.audits.iter().try_for_each(|audit| print(out, audit))?;
        let [grave, warnings, notes] =
            [Severity::Grave, Severity::Warning, Severity::Note].map(|s| self.count(s));
        let failures = self.failures();
        if self.audits.iter().flat_map(|audit| &audit.findings).any(Finding::is_scripted) {
            writeln!(
                out,
                "\nThese fixes may lock tables. For a database in use, landlord adopt prints a script."
            )?;
        }
        writeln!(out, "\nGrave: {grave}. Warnings: {warnings}. Notes: {notes}. Not audited: {failures}.")
    }
}

async fn audit_all(targets: &[AuditLogin]) -> Vec<Audit> {
    let (mut audits, mut reported) = (Vec::new(), HashSet::new());
    for target in targets {
        let (database, url) = (target.database.to_string(), target.url.to_string());
        let mut audit = Audit { database, url, tenant_tables: 0, findings: Vec::new(), error: None };
        match audit::check(target).await {
            Ok(report) => (audit.tenant_tables, audit.findings) = (report.tenant_tables, report.findings),
            Err(error) => audit.error = Some(with_causes(&error)),
        }
        // Each role of a database sees the faults of its tables; one mention is enough.
        let place = (&target.url.hosts, &target.url.database);
        audit
            .findings
            .retain(|finding| reported.insert((place, finding.problem.clone(), finding.object.clone())));
        audits.push(audit);
    }
    audits
}

fn print(out: &mut impl Write, audit: &Audit) -> io::Result<()> {
    writeln!(out, "\nDatabase {} at {}", audit.database, audit.url)?;
    match &audit.error {
        Some(error) => writeln!(out, "  could not be audited: {}", printable(error))?,
        None => writeln!(out, "  tenant tables: {}", audit.tenant_tables)?,
    }
    for Finding { severity, kind, object, problem, fix, .. } in &audit.findings {
        writeln!(out, "\n  {severity}[{kind}] {}\n    {}", printable(object), printable(problem))?;
        fix.lines().try_for_each(|line| writeln!(out, "      {}", printable(line)))?;
    }
    Ok(())
}

/// A tenant that may create tables chooses their names, which must not steer the operator's terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
