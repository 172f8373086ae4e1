//! `tenant export` and `tenant restore`.

use std::path::Path;
use std::sync::Arc;

use tokio::fs::File;

use super::command::{Export, Restore};
use super::desk::{Desk, Edit, Plan, find, kept_elsewhere};
use super::error::{Context, Result, refuse};
use super::rows::{Archive, Audience, CommonRows, Existing, Extent, Manifest, load, save};
use super::site::{Atlas, Site};
use super::{Items, Operator, recover};
use crate::catalog::{Survey, Wanted};
use crate::config::Config;

/// The file appears whole or not at all, and only its owner may read it.
pub(super) async fn export(config: &Arc<Config>, operator: &Operator, order: &Export) -> Result<Items> {
    let path = operator.file(config, &order.file)?;
    let cannot_write = || format!("cannot write {}", path.display());
    if path.exists() && !path.is_file() {
        refuse!("{} is not a regular file", path.display());
    }
    // Keeps a move from deleting the copy that is about to be read.
    let _desk = open_desk(config, &order.name).await?;
    let survey = Survey::take(config, Wanted::AllTenants).await?;
    let site = choose_site(config, &survey, order)?;
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let draft = tempfile::NamedTempFile::new_in(folder).context(cannot_write)?;
    let mut file = File::from_std(draft.reopen()?);
    let (mut client, progress) = (site.connect().await?, operator.progress("exporting"));
    let manifest = save(&mut client, &site.scope, Audience::Anyone, &mut file, &progress).await?;
    if manifest.tables.is_empty() {
        refuse!("no table at {} has the column {}; check tenant_column", site.url, site.scope.tenant_column);
    }
    file.sync_all().await?;
    draft.persist(&path).context(cannot_write)?;
    Ok(report(&manifest, format!("{} is exported to {}", order.name, order.file.display())))
}

/// A tenant in the catalog's tables is held meanwhile, so that its clients see the old rows or the new.
pub(super) async fn restore(config: &Arc<Config>, operator: &Operator, order: &Restore) -> Result<Items> {
    let Export { name, file, .. } = &order.export;
    let path = operator.file(config, file)?;
    let cannot_read = || format!("cannot restore from {}", path.display());
    let archive = Archive::open(File::open(&path).await.context(cannot_read)?).await.context(cannot_read)?;
    let mut desk = open_desk(config, name).await?;
    let survey = Survey::take(config, Wanted::AllTenants).await?;
    let mut site = choose_site(config, &survey, &order.export)?;
    let (manifest, scope) = (&archive.manifest, &mut site.scope);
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

    let mut client = site.connect().await?;
    site.ensure_apart(&client).await?;
    let existing = if order.replace { Existing::Replace } else { Existing::Refuse };
    let common_rows = if order.accept_common { CommonRows::MayDiffer } else { CommonRows::MustMatch };
    let progress = operator.progress("restoring");
    let loading = load(&mut client, &site.scope, archive, (existing, common_rows), &progress);
    let manifest = match &mut desk {
        None => loading.await?,
        Some(desk) => {
            recover::ensure_settled(desk, operator).await?;
            let mark = desk.advance(Edit::Hold, Some(Plan::Restore)).await?;
            let loaded = match desk.drain(&mark, order.patience.timeout).await {
                Ok(()) => loading.await,
                Err(error) => Err(error),
            };
            desk.advance(Edit::Release, None).await?;
            loaded?
        }
    };
    Ok(report(&manifest, format!("{name} has the rows in {}", file.display())))
}

async fn open_desk<'a>(config: &'a Arc<Config>, name: &'a str) -> Result<Option<Desk<'a>>> {
    if config.catalog.is_none() || kept_elsewhere(config, name).is_some() {
        return Ok(None);
    }
    Desk::open(config, name).await.map(Some)
}

fn choose_site<'a>(config: &'a Config, survey: &'a Survey, order: &Export) -> Result<Site<'a>> {
    let tenant = find(survey, &order.name)?;
    let atlas = Atlas::new(config, survey);
    let Some(name) = &order.database else {
        let mut sites = atlas.sites(&tenant, &tenant.placement)?;
        if sites.len() > 1 {
            let names: Vec<_> = sites.iter().map(|site| site.database.name.as_str()).collect();
            refuse!("a file holds one database; choose with --in, from: {}", names.join(", "));
        }
        return Ok(sites.remove(0));
    };
    match config.database(name) {
        Some(database) => atlas.site(database, &tenant, &tenant.placement),
        None => refuse!("the configuration has no database `{name}`"),
    }
}

fn report(manifest: &Manifest, result: String) -> Items {
    let mut items = Items::default();
    items.contents(manifest);
    items.add("result", result);
    items
}
