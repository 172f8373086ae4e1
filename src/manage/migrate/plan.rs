//! What is to be applied, whether the record allows it, and in which waves.

use std::collections::HashMap;

use super::options::{Options, Selection, Wave};
use super::tool::Tool;
use crate::manage::lifecycle::migrations::{MigrationFile, Missing, Place, Record, Session, State};
use crate::manage::lifecycle::{Result, refuse};

pub(super) struct Change<'o> {
    pub(super) name: &'o str,
    pub(super) source: Source<'o>,
}

pub(super) enum Source<'o> {
    File(MigrationFile),
    Tool(Tool<'o>),
}

impl<'o> Change<'o> {
    pub(super) fn read(options: &'o Options) -> Result<Self> {
        let (Some(name), sql, command) = (&options.name, &options.sql, options.command.split_first()) else {
            refuse!("give the migration a --name");
        };
        let source = match (sql, command) {
            (Some(path), _) => Source::File(MigrationFile::read(path)?),
            (None, Some((program, arguments))) => Source::Tool(Tool::new(program, arguments)),
            (None, None) => refuse!("give --sql FILE, or a command after --"),
        };
        Ok(Self { name, source })
    }

    pub(super) fn checksum(&self) -> &str {
        match &self.source {
            Source::File(file) => &file.checksum,
            Source::Tool(tool) => &tool.checksum,
        }
    }

    fn sql(&self) -> Option<&str> {
        match &self.source {
            Source::File(file) => Some(&file.text),
            Source::Tool(_) => None,
        }
    }
}

pub(super) type Waves<'p> = Vec<(Wave, Vec<&'p Place<'p>>)>;

pub(super) struct Plan<'p> {
    pub(super) done: Vec<&'p Place<'p>>,
    pub(super) waves: Waves<'p>,
    scope: Vec<String>,
    /// Whether it takes the name of another migration, of which nothing was applied anywhere.
    is_replacement: bool,
    /// Where an earlier form of the file has stopped, and this one goes on.
    amended: Vec<&'p Place<'p>>,
    /// Migrations that a place has by its own record, though not by the catalog's.
    found: Vec<(&'p Place<'p>, String)>,
}

impl<'p> Plan<'p> {
    pub(super) async fn make(
        record: Record<'_>,
        Selection { scope, places }: Selection<'p>,
        change: &Change<'_>,
        options: &Options,
    ) -> Result<Self> {
        let (name, is_tool) = (change.name, change.sql().is_none());
        let (known, states) = (record.find(name).await?, record.states_of(name).await?);
        // A tool keeps its own record of what it has applied, so its command line may change.
        let is_changed = known
            .as_ref()
            .is_some_and(|known| known.checksum != change.checksum() && !(known.is_tool && is_tool));
        let is_replacement = is_changed && states.values().all(|state| *state == State::Failed);
        let mut amended = Vec::new();
        if is_changed && !is_replacement {
            let was_file = known.as_ref().is_some_and(|known| !known.is_tool);
            let found = if was_file { amendable(record, change, &states, &places).await? } else { None };
            let Some(found) = found else {
                refuse!(
                    "the migration `{name}` has changed since it was applied: its checksum differs. Put back what it \
                     was, and give the change a new name"
                );
            };
            amended = found;
        }
        if let Some(closed) = known.as_ref().and_then(|known| known.closed_scope(&scope))
            && !is_replacement
            && !options.mark_done
        {
            refuse!(
                "`{name}` was not for the {closed}, and a tenant has since moved between those and a place that it \
                 was for, so its rows would get it twice or never. Give the change a new name, and have it skip \
                 rows that have it"
            );
        }
        let total = places.len();
        let (done, mut pending): (Vec<_>, Vec<_>) =
            places.into_iter().partition(|place| states.get(&place.name) == Some(&State::Done));
        pending.iter().try_for_each(|place| place.owner_url().map(drop))?;

        let position = known.filter(|_| !is_replacement).map_or(i64::MAX, |known| known.position);
        let is_needed = |missing: &Missing| {
            missing.position < position
                && missing.name != name
                && missing.tool.as_deref() != Some(change.checksum())
        };
        let found = match options.out_of_order || options.mark_done {
            true => Vec::new(),
            false => ensure_in_order(record, &pending, is_needed).await?,
        };

        // Where it failed is where it is likeliest to fail again.
        pending.sort_by_key(|place| !states.contains_key(&place.name));
        let retried = pending.partition_point(|place| states.contains_key(&place.name));
        let end = |size: usize| size.saturating_sub(done.len()).max(retried).min(pending.len());
        let share = (total * usize::from(options.share)).div_ceil(100).max(options.canary);
        let (first, second) = (end(options.canary), end(share));
        let waves =
            [(Wave::Canary, 0..first), (Wave::Share, first..second), (Wave::Rest, second..pending.len())];
        let waves = waves.into_iter().map(|(wave, range)| (wave, pending[range].to_vec())).collect();
        Ok(Self { done, waves, scope, is_replacement, amended, found })
    }

    pub(super) async fn register(&self, record: Record<'_>, change: &Change<'_>) -> Result<()> {
        // Places first: after a crash in between, the catalog's file still shows what has changed.
        for place in &self.amended {
            let mut session = Session::enter_patiently(place).await?;
            session.amend(place, change.name, change.checksum()).await?;
            session.leave().await?;
        }
        for (place, name) in &self.found {
            record.set_state(place, name, State::Done, None).await?;
        }
        record
            .register((change.name, change.checksum(), change.sql()), &self.scope, self.is_replacement)
            .await
    }
}

/// The places where a file without a transaction has stopped, if it is done nowhere and only what follows has changed.
/// A mistake in a later statement could otherwise never be mended.
async fn amendable<'p>(
    record: Record<'_>,
    change: &Change<'_>,
    states: &HashMap<String, State>,
    places: &[&'p Place<'p>],
) -> Result<Option<Vec<&'p Place<'p>>>> {
    let Source::File(new) = &change.source else { return Ok(None) };
    let old = record.file(change.name).await?;
    if old.is_transaction || new.is_transaction {
        return Ok(None);
    }
    let (kept, mut stopped) = (old.common_start(new), Vec::new());
    for (name, state) in states.iter().filter(|(_, state)| **state != State::Failed) {
        let Some(&place) = places.iter().find(|place| place.name == *name && *state == State::Started) else {
            return Ok(None);
        };
        if !Session::reuse(None, place).await?.is_within(place, change.name, kept).await? {
            return Ok(None);
        }
        stopped.push(place);
    }
    Ok(Some(stopped))
}

/// Refuses if a place lacks an earlier migration. One that was copied from another, or has a new name, is unknown to
/// the catalog, so its own record is asked. Returns what was found there.
async fn ensure_in_order<'p>(
    record: Record<'_>,
    places: &[&'p Place<'p>],
    is_needed: impl Fn(&Missing) -> bool,
) -> Result<Vec<(&'p Place<'p>, String)>> {
    let (mut found, mut last) = (Vec::new(), None);
    for (&place, mut missing) in places.iter().zip(record.missing(places, false).await?) {
        missing.retain(&is_needed);
        if missing.is_empty() {
            continue;
        }
        let session = Session::reuse(last.take(), place).await?;
        let applied = last.insert(session).applied(place).await?;
        for Missing { name, .. } in missing {
            if !applied.contains(&name) {
                refuse!(
                    "{place} lacks the earlier migration `{name}`; run that first, or with --mark-done if it was \
                     applied by hand, or pass --out-of-order. --status shows who is behind"
                );
            }
            found.push((place, name));
        }
    }
    Ok(found)
}
