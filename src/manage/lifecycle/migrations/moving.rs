//! Seeing that the rows of a tenant that moves miss no migration, and get none twice.

use std::collections::HashMap;

use super::catch_up::{CatchUp, concerns};
use super::place::{Kind, Place};
use super::record::{Migration, Record, State};
use super::session::{Session, Tables};
use crate::manage::lifecycle::error::{Context, Result, refuse};
use crate::manage::lifecycle::placement::TenantDatabase;
use crate::manage::lifecycle::rows::{Extent, Footprint};
use crate::manage::lifecycle::tenant_lock::TenantLock;

/// The source or the destination, with its state by migration.
struct End<'a> {
    place: Place<'a>,
    states: HashMap<String, State>,
}

/// Keeps migrations away from both ends of a move for as long as `lock` lasts, and gives a place of the tenant's own
/// the tenant's version. Call it once `to` is provisioned, and before the tables are compared.
pub(in crate::manage::lifecycle) async fn prepare_move(
    lock: &TenantLock<'_>,
    from: &TenantDatabase<'_>,
    to: &TenantDatabase<'_>,
) -> Result<()> {
    let Plan { record, source, destination, catch_up } = plan(lock, from, to).await?;
    note_crossings(record, &source.place, &destination).await?;
    if catch_up.is_empty() {
        return Ok(());
    }
    let common = Footprint::discover(&from.connect().await?, &from.scope).await?.common;
    let common: Vec<String> = common.into_iter().map(|table| table.label).collect();
    Box::pin(bring_to_version(record, &catch_up, (&source, &destination), &common)).await
}

/// A tool keeps its own record, so only files are noted.
async fn note_crossings(record: Record<'_>, source: &Place<'_>, destination: &Place<'_>) -> Result<()> {
    for migration in record.in_force().await?.iter().filter(|it| !it.is_tool) {
        match (concerns(migration, source), concerns(migration, destination)) {
            (true, false) => record.note_crossing(&migration.name, destination).await?,
            (false, true) => record.note_crossing(&migration.name, source).await?,
            _ => {}
        }
    }
    Ok(())
}

/// The refusals of [`prepare_move`] that need only the catalog. It changes nothing.
pub(in crate::manage::lifecycle) async fn check_move(
    lock: &TenantLock<'_>,
    from: &TenantDatabase<'_>,
    to: &TenantDatabase<'_>,
) -> Result<()> {
    plan(lock, from, to).await.map(drop)
}

struct Plan<'a> {
    record: Record<'a>,
    source: End<'a>,
    destination: Place<'a>,
    /// The migrations that are for the destination, if that is the tenant's own.
    catch_up: Vec<Migration>,
}

async fn plan<'a>(
    lock: &'a TenantLock<'_>,
    from: &'a TenantDatabase<'_>,
    to: &'a TenantDatabase<'_>,
) -> Result<Plan<'a>> {
    let record = Record::on(&lock.client).await?;
    let (source, destination) = (End::lock(lock, from).await?, End::lock(lock, to).await?);
    let tried = record.all().await?;
    if tried.is_empty() {
        return Ok(Plan { record, source, destination: destination.place, catch_up: Vec::new() });
    }
    let only_rows = from.scope.extent == Extent::Rows;
    source.ensure_finished(&tried, only_rows)?;
    let mut all = record.in_force().await?;
    all.retain(|it| concerns(it, &destination.place));
    let (_, survey) = lock.survey().await?;
    let is_occupied = destination.place.kind == Kind::Shared
        || Place::all(lock.config, &survey).iter().any(|place| place.name == destination.place.name);
    if is_occupied {
        destination.ensure_finished(&tried, only_rows)?;
        ensure_same_version(&all, &source, &destination)?;
    }
    let catch_up = if is_occupied { Vec::new() } else { all };
    Ok(Plan { record, source, destination: destination.place, catch_up })
}

impl<'a> End<'a> {
    async fn lock(lock: &TenantLock<'_>, db: &'a TenantDatabase<'_>) -> Result<Self> {
        let place = place_of(db)?;
        Record::exclude_migrations(&lock.client, &place).await?;
        let states = Record::on(&lock.client).await?.states_at(&place).await?;
        Ok(Self { place, states })
    }

    fn has(&self, migration: &Migration) -> bool {
        self.states.get(&migration.name) == Some(&State::Done)
    }

    /// A tool that failed may have done a part. Only its own table tells which, and with `only_rows` that stays behind.
    fn ensure_finished(&self, tried: &[Migration], only_rows: bool) -> Result<()> {
        let last_tool = tried.iter().rfind(|it| it.is_tool && self.states.contains_key(&it.name));
        let failed = last_tool.filter(|it| only_rows && !self.has(it));
        let started = tried.iter().find(|it| self.states.get(&it.name) == Some(&State::Started));
        if let Some(Migration { name, .. }) = started.or(failed) {
            refuse!("the migration {name} is not finished at {}; run it again first", self.place);
        }
        Ok(())
    }
}

/// One that passed over unused shared tables counts, since its next run reaches them once they are in use.
fn ensure_same_version(all: &[Migration], source: &End<'_>, destination: &End<'_>) -> Result<()> {
    for migration in all.iter().filter(|it| concerns(it, &source.place)) {
        let (place, name) = match (source.has(migration), destination.has(migration)) {
            (true, false) => (&destination.place, &migration.name),
            (false, true) => (&source.place, &migration.name),
            _ => continue,
        };
        if migration.scope.contains(&place.scope()) {
            refuse!("{place} must get the migration {name} first");
        }
        refuse!(
            "{place} must get the migration {name} first; nobody used them then, so run it again with --only shared, \
             and with --mark-done too if they have it"
        );
    }
    Ok(())
}

/// `all` are the migrations for the destination, and `common` the tables whose rows do not move.
async fn bring_to_version(
    record: Record<'_>,
    all: &[Migration],
    (source, destination): (&End<'_>, &Place<'_>),
    common: &[String],
) -> Result<()> {
    let (wanted, unwanted): (Vec<_>, Vec<_>) =
        all.iter().partition(|it| !concerns(it, &source.place) || source.has(it));
    let mut catch_up = CatchUp::enter(record, destination).await?;
    let here = Contents::read(&mut Session::reuse(None, &source.place).await?, &source.place, common).await?;
    let there = Contents::read(&mut catch_up.session, destination, common).await?;
    if wanted.iter().any(|it| it.is_tool && source.has(it))
        && let Some((table, _)) = here.versions.iter().find(|it| !there.versions.contains(it))
    {
        refuse!(
            "{table} stays behind, and at {destination} it is missing or lists other versions, so your tool would \
             repeat or skip migrations there; have --sql make it with the same rows"
        );
    }
    catch_up.session.forget(destination, &unwanted.iter().map(|it| &*it.name).collect::<Vec<_>>()).await?;
    for migration in catch_up.pending(&wanted, None).await? {
        let name = &migration.name;
        // What is not in the tables' definitions comes with the rows. The move refuses tables that differ.
        if source.has(migration) && (here.tables == there.tables || migration.is_tool) {
            catch_up.session.mark_done(destination, name, &migration.checksum).await?;
        } else if !migration.is_tool {
            catch_up.replay(migration).await.context(|| {
                format!(
                    "cannot apply the migration {name} to {destination}, whose tables must be as they were before \
                     it, or just as the source's are"
                )
            })?;
        }
    }
    catch_up.finish().await
}

struct Contents {
    /// Without the common ones, which the destination need not have.
    tables: Tables,
    /// Each common table in which a tool lists what it has applied, with a checksum of that list.
    versions: Vec<(String, String)>,
}

impl Contents {
    async fn read(session: &mut Session, place: &Place<'_>, common: &[String]) -> Result<Self> {
        let (mut tables, mut versions) = (session.tables(place).await?, Vec::new());
        for (name, query) in session.common_relations(place, common).await? {
            tables.0.remove(&name);
            if let Some(query) = query {
                versions.push((name, session.client.query_one(&query, &[]).await?.get(0)));
            }
        }
        Ok(Self { tables, versions })
    }
}

/// As if the tenant were alone there.
fn place_of<'a>(db: &'a TenantDatabase<'_>) -> Result<Place<'a>> {
    let Some(mut place) = Place::new(db.config, db.database, &db.placement) else {
        refuse!("the database {} lacks the tenant's stamp", db.database.name);
    };
    place.admit(&db.tenant, db.database, &db.placement);
    place.tenant_id = Some(db.scope.tenant_id.clone());
    place.foreign_schemas.clone_from(&db.scope.foreign_schemas);
    Ok(place)
}
