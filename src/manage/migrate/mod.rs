//! `landlord migrate`: one change, rolled out in waves to every place that holds tenants' tables.

mod options;
mod plan;
mod rollout;
mod status;
mod tool;

use std::collections::HashSet;
use std::sync::Arc;

use indicatif::ProgressBar;

pub(crate) use self::options::Options;
use self::plan::{Change, Plan};
use self::rollout::Rollout;
pub(crate) use self::rollout::{Summary, printable};
pub(crate) use self::status::status;
use super::lifecycle::migrations::{Place, Record, resume_migrated};
use super::lifecycle::{Report, Result};
use crate::catalog::{Survey, Wanted};
use crate::config::Config;

/// Changes nothing.
pub(crate) async fn dry_run(config: &Arc<Config>, options: &Options) -> Result<Report> {
    let change = Change::read(options)?;
    let client = Record::connect(config, false).await?;
    let (record, survey) =
        (Record::on(&client).await?, Survey::on(&client, config, Wanted::AllTenants).await?);
    let places = Place::all(config, &survey);
    let plan = Plan::make(record, options.select(config, &survey, &places)?, &change, options).await?;
    let row =
        |wave: &str, place: &Place<'_>| vec![wave.to_owned(), place.name.clone(), status::tenants(place)];
    let waves =
        plan.waves.iter().flat_map(|(wave, places)| places.iter().map(|place| row(wave.as_str(), place)));
    let rows = waves.chain(plan.done.iter().map(|place| row("done", place))).collect();
    Ok(Report { columns: vec!["wave", "place", "tenants"], rows })
}

/// Tenants may be added and moved meanwhile, so it plans again until it finds nothing new to do.
pub(crate) async fn run(config: &Arc<Config>, options: &Options, progress: &ProgressBar) -> Result<Summary> {
    let change = Change::read(options)?;
    let client = Record::connect(config, true).await?;
    let record = Record::on(&client).await?;
    let rollout = Rollout::new(record, &change, options, progress);
    let mut tried = HashSet::new();
    loop {
        let survey = Survey::on(&client, config, Wanted::AllTenants).await?;
        let places = Place::all(config, &survey);
        let mut plan =
            Plan::make(record, options.select(config, &survey, &places)?, &change, options).await?;
        plan.register(record, &change).await?;
        let pending: usize = plan.waves.iter().map(|(_, places)| places.len()).sum();
        let is_first = tried.is_empty();
        plan.waves.retain_mut(|(wave, places)| {
            places.retain(|place| {
                options.until.is_none_or(|last| *wave <= last) && tried.insert(place.name.clone())
            });
            !places.is_empty()
        });
        if plan.waves.is_empty() || !is_first && rollout.is_stopped() {
            let resumed = resume_migrated(&client, config, &places).await?;
            return Ok(rollout.summary(plan.done.len(), pending, resumed));
        }
        rollout.run(&plan.waves).await?;
        record.await_new_places().await?;
    }
}
