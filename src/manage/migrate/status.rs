//! `--status`: who is behind, and whose tables differ from the rest.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;

use super::options::Options;
use crate::catalog::{Survey, Wanted};
use crate::config::Config;
use crate::manage::lifecycle::migrations::{Missing, Place, Record, Session, Tables};
use crate::manage::lifecycle::{Report, Result};
use crate::util::with_causes;

/// Items of a list that a cell shows.
const SHOWN: usize = 5;

/// Each place's tables, or why they could not be read.
type Readings = Vec<std::result::Result<Rc<Tables>, String>>;

/// A row for each place that is behind or differs, and the number of places looked at.
pub(crate) async fn status(config: &Arc<Config>, options: &Options) -> Result<(Report, usize)> {
    let client = Record::connect(config, false).await?;
    let (record, survey) =
        (Record::on(&client).await?, Survey::on(&client, config, Wanted::AllTenants).await?);
    let all = Place::all(config, &survey);
    let places = options.select(config, &survey, &all)?.places;
    let missing = record.missing(&places, true).await?;
    let parts = places.chunks(places.len().div_ceil(options.jobs.into()).max(1));
    let readings: Readings = join_all(parts.map(read_tables)).await.concat();

    // The usual tables are the commonest in each scope. Among equals, those of places that are not behind.
    let mut votes: HashMap<(String, &Tables), (usize, usize, std::cmp::Reverse<usize>)> = HashMap::new();
    for (index, tables) in
        readings.iter().enumerate().filter_map(|(index, it)| Some((index, it.as_deref().ok()?)))
    {
        let (count, current, _) =
            votes.entry((places[index].scope(), tables)).or_insert((0, 0, std::cmp::Reverse(index)));
        (*count, *current) = (*count + 1, *current + usize::from(missing[index].is_empty()));
    }
    let mut ranked: Vec<_> = votes.into_iter().collect();
    ranked.sort_by_key(|(_, votes)| *votes);
    let usual: HashMap<String, &Tables> = ranked.into_iter().map(|(key, _)| key).collect();

    let mut rows = Vec::new();
    for ((place, missing), reading) in places.iter().zip(&missing).zip(&readings) {
        let (differences, unread) = match reading {
            Ok(tables) => (list(differences(tables, usual[&place.scope()])), None),
            Err(error) => (String::new(), Some(error.clone())),
        };
        if !missing.is_empty() || !differences.is_empty() || unread.is_some() {
            let error = unread.or_else(|| missing.iter().find_map(|it| it.error.clone())).unwrap_or_default();
            rows.push(vec![
                place.name.clone(),
                tenants(place),
                list(missing.iter().map(behind)),
                differences,
                error,
            ]);
        }
    }
    Ok((Report { columns: vec!["place", "tenants", "behind", "differs", "error"], rows }, places.len()))
}

/// Equal readings share their memory.
async fn read_tables(places: &[&Place<'_>]) -> Readings {
    let (mut last, mut distinct, mut readings) = (None, HashMap::new(), Readings::new());
    for place in places {
        let read = async {
            let session = Session::reuse(last.take(), place).await?;
            last.insert(session).tables(place).await
        };
        readings.push(match read.await {
            Ok(tables) => Ok(Rc::clone(distinct.entry(tables.checksum()).or_insert_with(|| Rc::new(tables)))),
            Err(error) => Err(with_causes(&error)),
        });
    }
    readings
}

fn differences(own: &Tables, usual: &Tables) -> Vec<String> {
    let names: BTreeSet<&String> = own.0.keys().chain(usual.0.keys()).collect();
    let describe = |name: &String| match (own.0.get(name), usual.0.get(name)) {
        (None, _) => Some(format!("{name} (missing)")),
        (_, None) => Some(format!("{name} (extra)")),
        (own, usual) => (own != usual).then(|| name.clone()),
    };
    names.into_iter().filter_map(describe).collect()
}

fn behind(Missing { name, state, .. }: &Missing) -> String {
    state.map_or_else(|| name.clone(), |state| format!("{name} ({})", state.as_str()))
}

pub(super) fn tenants(place: &Place<'_>) -> String {
    list(place.tenants.iter().map(ToString::to_string))
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(SHOWN).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
