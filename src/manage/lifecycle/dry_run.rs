//! `tenant move --dry-run`: the checks of a move, and its size and hold.

use std::time::Duration;

use indicatif::HumanBytes;

use super::Items;
use super::command::Move;
use super::database_move::{DatabaseMove, pair_databases};
use super::deprovision::Missing;
use super::error::Result;
use super::inspect::describe;
use super::migrations::check_move;
use super::placement::PlacementMap;
use super::relocate::{ensure_keepable, ensure_reachable};
use super::rows::{Estimate, Existing, Footprint, Size, ensure_deletable};
use super::switch::DEFAULT_HOLD;
use super::tenant_lock::{Plan, TenantLock};

/// About what the poolers' answers, a last round of a few rows and the switch take on a local network.
const USUAL_HOLD: Duration = Duration::from_millis(100);

pub(super) async fn dry_run(lock: &TenantLock<'_>, args: &Move) -> Result<Items> {
    let mut items = Items::default();
    let (tenant, survey) = lock.survey().await?;
    let destination = args.destination(&lock.location().await?).of(&tenant.placement)?;
    let (name, place) = (&args.name, describe(&destination));
    if destination == *tenant.placement {
        items.add("result", format!("{name} is at {place} already; nothing was changed"));
        return Ok(items);
    }
    let ends = pair_databases(&PlacementMap::new(lock.config, &survey), &tenant, &destination)?;
    ensure_reachable(lock, &destination).await?;
    // The move would first delete what a failed one has left.
    let is_abandoned = matches!(
        lock.plan().await?,
        Some(Plan::Move { to: at, .. } | Plan::Clear { at, moved: false, .. }) if at.of(&tenant.placement)? == destination
    );
    let existing = if args.replace || is_abandoned { Existing::Replace } else { Existing::Refuse };
    let (mut total, mut added_hold) = (Size::default(), Duration::ZERO);
    for (from, to) in ends {
        ensure_keepable(&from, args)?;
        check_move(lock, &from, &to).await?;
        let mut source = from.connect().await?;
        let footprint = Footprint::discover(&source, &from.scope).await?;
        if args.initial.sql.is_some() || Missing::at(&to).await?.is_some() {
            ensure_deletable(&mut source, &footprint).await?;
            items.add("warning", format!("{} may have to be set up, and was not checked", to.url));
        } else {
            DatabaseMove::connect(from, to, args.timeout()).await?.check(existing).await?;
        }
        let estimate = Estimate::of(&source, &footprint).await?;
        total += list(&estimate, &mut items);
        added_hold += estimate.added_hold;
    }
    items.add("size", format!("{} rows, {}", total.rows, HumanBytes(total.bytes)));
    let (hold, limit) = (USUAL_HOLD + added_hold, args.max_hold.unwrap_or(DEFAULT_HOLD + 2 * added_hold));
    items.add("hold", format!("about {} ms, and at most {} ms", hold.as_millis(), limit.as_millis()));
    items.add("result", format!("{name} would move to {place}; nothing was changed"));
    Ok(items)
}

/// Returns the size of all tables.
fn list(estimate: &Estimate, items: &mut Items) -> Size {
    let mut total = Size::default();
    for table in &estimate.tables {
        let Size { rows, bytes } = table.size;
        let when = if table.is_copied_in_hold { "; no key, so it is copied during the hold" } else { "" };
        items.add(
            &table.label,
            format!("{rows} {}, {}{when}", if rows == 1 { "row" } else { "rows" }, HumanBytes(bytes)),
        );
        total += table.size;
    }
    if estimate.large_objects > 0 {
        items.add("large objects", format!("{}; they are compared during the hold", estimate.large_objects));
    }
    total
}
