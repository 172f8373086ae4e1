//! `landlord check`: validates the configuration and audits each database.

use std::collections::HashSet;
use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

use super::{COULD_NOT_RUN, ConfigPath, Outcome};
use crate::audit::{self, Finding, Severity, Target};
use crate::config::Config;
use crate::telemetry::with_causes;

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

pub(super) fn run(args: Args) -> Outcome {
    let config = Config::load(&args.config.path)?;
    super::block_on(async {
        let audits =
            if args.offline { Vec::new() } else { audit_all(&Target::all(&config, &config.directory)).await };
        let mut out = io::stdout().lock();
        if args.json {
            writeln!(out, "{:#}", serde_json::json!({ "audits": audits }))?;
        } else {
            writeln!(out, "{} is valid.", config.path().display())?;
            audits.iter().try_for_each(|audit| print(&mut out, audit))?;
            if !args.offline {
                let [grave, warnings, notes] = tally(&audits);
                let failed = audits.iter().filter(|audit| audit.error.is_some()).count();
                writeln!(
                    out,
                    "\nGrave: {grave}. Warnings: {warnings}. Notes: {notes}. Not audited: {failed}."
                )?;
            }
        }
        Ok(match tally(&audits) {
            _ if audits.iter().any(|audit| audit.error.is_some()) => ExitCode::from(COULD_NOT_RUN),
            [0, 0, _] => ExitCode::SUCCESS,
            _ => ExitCode::FAILURE,
        })
    })
}

async fn audit_all(targets: &[Target]) -> Vec<Audit> {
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

fn tally(audits: &[Audit]) -> [usize; 3] {
    let findings = || audits.iter().flat_map(|audit| &audit.findings);
    [Severity::Grave, Severity::Warning, Severity::Note]
        .map(|severity| findings().filter(|f| f.severity == severity).count())
}

fn print(out: &mut impl Write, audit: &Audit) -> io::Result<()> {
    writeln!(out, "\nDatabase {} at {}", audit.database, audit.url)?;
    match &audit.error {
        Some(error) => writeln!(out, "  could not be audited: {error}")?,
        None => writeln!(out, "  tenant tables: {}", audit.tenant_tables)?,
    }
    for Finding { severity, kind, object, problem, fix } in &audit.findings {
        writeln!(out, "\n  {severity}[{kind}] {}\n    {}", printable(object), printable(problem))?;
        fix.lines().try_for_each(|line| writeln!(out, "      {}", printable(line)))?;
    }
    Ok(())
}

/// A tenant that may create tables chooses their names, which must not steer the operator's terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
