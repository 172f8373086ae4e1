//! `tenant export` and `tenant restore`.

use std::path::Path;
use std::sync::Arc;

use tokio::fs::File;

use super::command::{Export, Restore};
use super::error::{Context, Result, refuse};
use super::placement::{PlacementMap, TenantDatabase};
use super::rows::{Archive, CommonRows, Existing, Extent, Footprint, Manifest, load, save};
use super::tenant_lock::{Edit, Plan, TenantLock, find, kept_elsewhere};
use super::{Items, Operator, recover};
use crate::catalog::{Survey, Wanted};
use crate::config::Config;

/// The file appears whole or not at all, and only its owner may read it.
pub(super) async fn export(config: &Arc<Config>, operator: &Operator, args: &Export) -> Result<Items> {
    let path = operator.file(config, &args.file)?;
    let cannot_write = || format!("cannot write {}", path.display());
    if path.exists() && !path.is_file() {
        refuse!("{} is not a regular file", path.display());
    }
    // Keeps a move from deleting the copy that is about to be read.
    let _lock = lock_if_in_catalog(config, &args.name).await?;
    let survey = Survey::take(config, Wanted::AllTenants).await?;
    let db = choose_database(config, &survey, args)?;
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let draft = tempfile::NamedTempFile::new_in(folder).context(cannot_write)?;
    let mut file = File::from_std(draft.reopen()?);
    let (mut client, progress) = (db.connect().await?, operator.progress("exporting"));
    let manifest = save(&mut client, &db.scope, &mut file, &progress).await?;
    if manifest.tables.is_empty() {
        refuse!("no table at {} has the column {}; check tenant_column", db.url, db.scope.tenant_column);
    }
    file.sync_all().await?;
    draft.persist(&path).context(cannot_write)?;
    let foreign = Footprint::discover(&client, &db.scope).await?.foreign_tables(&client).await?;
    let warnings =
        foreign.iter().map(|table| format!("{table} is a foreign table, whose rows are not exported"));
    Ok(report(&manifest, warnings, format!("{} is exported to {}", args.name, args.file.display())))
}

/// A tenant in the catalog's tables is held meanwhile, so that its clients see the old rows or the new.
pub(super) async fn restore(config: &Arc<Config>, operator: &Operator, args: &Restore) -> Result<Items> {
    let Export { name, file, .. } = &args.export;
    let path = operator.file(config, file)?;
    let cannot_read = || format!("cannot restore from {}", path.display());
    let archive = Archive::open(File::open(&path).await.context(cannot_read)?).await.context(cannot_read)?;
    let mut lock = lock_if_in_catalog(config, name).await?;
    let survey = Survey::take(config, Wanted::AllTenants).await?;
    let mut db = choose_database(config, &survey, &args.export)?;
    let (manifest, scope) = (&archive.manifest, &mut db.scope);
    if manifest.tenant_id != scope.tenant_id {
        refuse!(
            "the export is of the tenant with id {:?}, and `{name}` has {:?}",
            manifest.tenant_id,
            scope.tenant_id
        );
    }
    if manifest.extent != scope.extent && manifest.extent != Extent::Rows {
        refuse!("the export is of a whole schema or database, and `{name}` has none such to itself");
    }
    scope.extent = manifest.extent;

    let mut client = db.connect().await?;
    db.ensure_not_shared(&client).await?;
    let mut unlisted = Vec::new();
    if args.replace {
        unlisted = Footprint::discover(&client, &db.scope).await?.counts(&client).await?;
        unlisted
            .retain(|(table, rows)| *rows > 0 && archive.manifest.tables.iter().all(|it| it.table != *table));
    }
    let existing = if args.replace { Existing::Replace } else { Existing::Refuse };
    let common_rows = if args.accept_common { CommonRows::MayDiffer } else { CommonRows::MustMatch };
    let progress = operator.progress("restoring");
    let loading = load(&mut client, &db.scope, archive, (existing, common_rows), &progress);
    let manifest = match &mut lock {
        None => loading.await?,
        Some(lock) => {
            recover::ensure_settled(lock, operator).await?;
            let mark = lock.advance(Edit::Hold, Some(Plan::Restore)).await?;
            let loaded = match lock.drain(&mark, args.drain.timeout).await {
                Ok(()) => loading.await,
                Err(error) => Err(error),
            };
            lock.advance(Edit::Release, None).await?;
            loaded?
        }
    };
    let deleted = |(table, rows): &(String, u64)| {
        format!("the export lacks {table}, so the tenant's rows there were deleted: {rows}")
    };
    Ok(report(&manifest, unlisted.iter().map(deleted), format!("{name} has the rows in {}", file.display())))
}

async fn lock_if_in_catalog<'a>(config: &'a Arc<Config>, name: &'a str) -> Result<Option<TenantLock<'a>>> {
    if config.catalog.is_none() || kept_elsewhere(config, name).is_some() {
        return Ok(None);
    }
    TenantLock::acquire(config, name).await.map(Some)
}

fn choose_database<'a>(config: &'a Config, survey: &'a Survey, args: &Export) -> Result<TenantDatabase<'a>> {
    let tenant = find(survey, &args.name)?;
    let placements = PlacementMap::new(config, survey);
    let Some(name) = &args.database else {
        let mut dbs = placements.locate(&tenant, &tenant.placement)?;
        if dbs.len() > 1 {
            let names: Vec<_> = dbs.iter().map(|db| db.database.name.as_str()).collect();
            refuse!("a file holds one database; choose with --in, from: {}", names.join(", "));
        }
        return Ok(dbs.remove(0));
    };
    match config.database(name) {
        Some(database) => placements.locate_in(database, &tenant, &tenant.placement),
        None => refuse!("the configuration has no database `{name}`"),
    }
}

fn report(manifest: &Manifest, warnings: impl Iterator<Item = String>, result: String) -> Items {
    let mut items = Items::default();
    items.contents(manifest);
    warnings.for_each(|warning| items.add("warning", warning));
    items.add("result", result);
    items
}
