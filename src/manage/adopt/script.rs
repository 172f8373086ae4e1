//! The text of the script: what to read first, the routines, and the steps.

use postgres_protocol::escape::escape_literal;

use super::{Part, Place};
use crate::manage::audit::{Phase, Step, Topic};

const ROUTINES: &str =
    concat!(include_str!("../../../sql/adopt.sql"), include_str!("../../../sql/adopt_functions.sql"));

const INTRODUCTION: &str = "\
Isolates the tenants of a database. Printed by \"landlord adopt\". Run it as the owner of the tables:

  psql OWNER_URL -f THIS_FILE

It can run while the application writes, be interrupted, and run again. Then run \"landlord check\".";

const PRECONDITIONS: &str = "\
BEFORE YOU RUN IT

* Run \"landlord install\", and send all of the application's statements through Landlord, each with its tenant.
  In the end a client with no tenant sees no rows, and neither does the owner. Give migrations and jobs a role
  with BYPASSRLS.
* Until the script has ended, keep unprotected_tables = \"allow\" in the configuration. Otherwise the pooler refuses
  statements on a table that has the tenant column and is not protected yet.";

pub(super) fn write(parts: &[Part<'_>]) -> String {
    let mut script = comment(INTRODUCTION);
    for (number, part) in (1..).zip(parts) {
        let urls: String = part.places.iter().map(|place| format!("\n  {}", place.url)).collect();
        let title = if parts.len() > 1 { format!("PART {number}, for") } else { "For".to_owned() };
        script += &comment(&format!("{title} each of these databases:{urls}"));
        script += &notes(part.steps);
    }
    script += &comment(PRECONDITIONS);
    script += ROUTINES;
    match parts {
        [only] => script += &commands(only.steps),
        _ => {
            script += &choice_of_part(parts);
            for (number, part) in (1..).zip(parts) {
                script += &format!(
                    "\n-- PART {number}\nSELECT :part = {number} AS is_part \\gset\n\\if :is_part\n"
                );
                script += &format!("{}\\endif\n", commands(part.steps));
            }
        }
    }
    script
}

/// Names may hold any character, and a carriage return too would end the comment.
fn comment(text: &str) -> String {
    let line = |line: &str| format!("{}\n", format!("-- {}", line.replace(char::is_control, " ")).trim_end());
    text.lines().map(line).collect::<String>() + "\n"
}

fn by_phase(steps: &[Step]) -> impl Iterator<Item = (Phase, &[Step])> {
    steps.chunk_by(|one, next| one.phase == next.phase).map(|steps| (steps[0].phase, steps))
}

fn notes(steps: &[Step]) -> String {
    let note = |(phase, steps): (Phase, &[Step])| {
        let items: String = steps.iter().map(|it| format!("\n* {}", it.text.replace('\n', "\n  "))).collect();
        comment(&format!("{}\n{items}", heading(phase)))
    };
    by_phase(steps).filter(|(phase, _)| *phase < Phase::Preflight).map(note).collect()
}

fn commands(steps: &[Step]) -> String {
    let phase = |(phase, steps): (Phase, &[Step])| {
        let commands: String = steps.iter().map(|step| format!("{}\n", step.text)).collect();
        format!("\n{}{commands}", comment(heading(phase)))
    };
    let range = |from: Phase, to: Phase| {
        by_phase(steps).filter(|(it, _)| (from..=to).contains(it)).map(phase).collect::<String>()
    };
    let (keys, protection) =
        (range(Phase::Preflight, Phase::UniqueKeys), range(Phase::Privileges, Phase::Protect));
    format!("{keys}\nCALL pg_temp.stop_seeing_all_rows();\n{protection}")
}

fn choice_of_part(parts: &[Part<'_>]) -> String {
    let mut cases = String::new();
    for (number, part) in (1..).zip(parts) {
        let others = (1..).zip(parts).filter(|(other, _)| *other != number).flat_map(|(_, it)| &it.places);
        for condition in part.places.iter().filter_map(|place| condition(place, others.clone().copied())) {
            cases += &format!("    WHEN {condition} THEN {number}\n");
        }
    }
    format!(
        "\n-- The databases differ, so each gets its own part.\n\\if :{{?part}} \\else\n\
         SELECT CASE WHEN false THEN 0\n{cases}    ELSE 0 END AS part \\gset\n\\endif\n\
         SELECT :part NOT BETWEEN 1 AND {} AS is_unknown \\gset\n\\if :is_unknown\n\
         DO $$ BEGIN RAISE 'cannot tell which part is for this database: choose one with -v part=N'; END $$;\n\\endif\n",
        parts.len()
    )
}

/// What tells `place` from the databases of other parts, if anything does.
fn condition<'a>(place: &Place<'_>, others: impl Iterator<Item = &'a Place<'a>>) -> Option<String> {
    let name = format!("current_database() = {}", escape_literal(&place.url.database));
    let namesakes: Vec<_> = others.filter(|other| other.url.database == place.url.database).collect();
    if namesakes.is_empty() {
        return Some(name);
    }
    let cluster =
        place.cluster.filter(|own| namesakes.iter().all(|it| it.cluster.is_some_and(|it| it != *own)))?;
    Some(format!("{name} AND (SELECT system_identifier FROM pg_control_system()) = {cluster}"))
}

fn heading(phase: Phase) -> &'static str {
    match phase {
        Phase::Decide => {
            "NEEDS A DECISION OR ANOTHER ROLE. The script leaves these, and \"landlord check\" fails until they are mended."
        }
        Phase::Review(topic) => topic_heading(topic),
        Phase::Preflight => {
            "Stop early if rows have no tenant or refer to another tenant's, or a column cannot be protected."
        }
        Phase::AddColumns => "Add the tenant column. This rewrites no table.",
        Phase::Backfill => "Fill it from each row's parent: new rows by a trigger, and old ones in batches.",
        Phase::Verify => "Stop if, with the columns filled, a row refers to another tenant's row.",
        Phase::Indexes => "Build each index, with CREATE INDEX CONCURRENTLY.",
        Phase::ForeignKeys => {
            "Add the tenant to each foreign key: NOT VALID first, then validated with all rows visible."
        }
        Phase::UniqueKeys => "Put the new unique keys in place of the old ones, under the same names.",
        Phase::Privileges => "Close the ways round row security.",
        Phase::Protect => "Protect the tables.",
    }
}

fn topic_heading(topic: Topic) -> &'static str {
    match topic {
        Topic::Polymorphic => {
            "DECIDE: these stay open to every tenant, though they look polymorphic. No foreign key says whose their rows\n\
             are. Add the tenant column, fill it, and print a new script."
        }
        Topic::LeftOpen => {
            "DECIDE: these stay open to every tenant, as nothing links them to one. If that is right, put landlord:common\n\
             in their comments. If not, add the tenant column, fill it, and print a new script."
        }
        Topic::GuessedOwner => {
            "DECIDE: these are taken to be tenants' because of a reference. If tenants share one, put landlord:common in\n\
             its comment, and print a new script."
        }
        Topic::TenantsTable => {
            "The table of the tenants themselves is protected too, so each tenant sees only its own row. Signing up, and\n\
             finding a tenant by name, then need a role with BYPASSRLS or an exemption."
        }
        Topic::AddedColumns => {
            "These get the tenant column, which an INSERT may go on leaving out. A query that joins one of them must name\n\
             that column with its table, or it becomes ambiguous, and a prepared SELECT * fails once."
        }
        Topic::Upserts => {
            "DECIDE: these keys become unique for each tenant. An ON CONFLICT that lists their columns then fails, as does a\n\
             GROUP BY that relies on a primary key. If the application has one, run the script with -v keep_old_keys=on,\n\
             add the tenant column to that list, and run it again without. To keep a key unique across tenants, put\n\
             landlord:ignore in its comment, and print a new script."
        }
        Topic::MaterializedViews => {
            "DECIDE: tenants lose access to these materialized views, which cannot have row security. Read each through a\n\
             view that filters by tenant and is marked landlord:ignore."
        }
        Topic::Refreshes => {
            "NEEDS ANOTHER ROLE: give these materialized views an owner that has BYPASSRLS and may read their tables.\n\
             Otherwise row security makes REFRESH empty them, and makes it fail when a dump is restored."
        }
    }
}
