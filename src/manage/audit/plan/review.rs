//! What stands at the top of the script: what it cannot do, and what it has had to guess.

use crate::manage::audit::detection::is_version_table;
use crate::manage::audit::finding::Finding;
use crate::manage::audit::inventory::{Inventory, Origin};
use crate::manage::audit::snapshot::Relation;
use crate::manage::audit::step::{Phase, Step, Topic};
use crate::protocol::model::Evidence;

pub(super) fn decision(Finding { kind, object, problem, fix, .. }: &Finding) -> Step {
    let fix: String = fix.lines().map(|line| format!("\n  {}", line.trim_start_matches("-- "))).collect();
    Phase::Decide.step(format!("[{kind}] {object}: {problem}.{fix}"))
}

pub(super) fn items(inventory: &Inventory<'_>) -> Vec<Step> {
    let mut items = Vec::new();
    for table in inventory.relations().filter(|it| it.parent.is_none() && !it.row_security) {
        let by = |column: &str| format!("{}, by {column}", table.name);
        items.extend(match (inventory.origin(table), inventory.sure_column(table)) {
            (Some(Origin::Tenants), _) => Some(Topic::TenantsTable.item(&table.name)),
            (Some(Origin::Reference | Origin::Model(Evidence::Certain)), Some(column)) => {
                Some(Topic::GuessedOwner.item(by(&column.name)))
            }
            (None, _) if inventory.is_unclaimed(table) && table.reachable && !is_version_table(table) => {
                Some(polymorphic_column(table).map_or_else(
                    || Topic::LeftOpen.item(&table.name),
                    |column| Topic::Polymorphic.item(by(column)),
                ))
            }
            _ => None,
        });
    }
    for fill in inventory.backfills.iter().filter(|it| !it.keys.iter().any(|key| it.table.requires(key))) {
        let keys: Vec<&str> = fill.keys.iter().map(|key| &*key.name).collect();
        items.push(Topic::GuessedOwner.item(format!(
            "{}, by the optional {}",
            fill.table.name,
            keys.join(", ")
        )));
    }
    items
}

/// Rails has `owner_type` beside `owner_id`, and Django `content_type_id` beside `object_id`.
fn polymorphic_column(table: &Relation) -> Option<&str> {
    let find = |name: &str| table.columns.iter().find(|it| it.bare_name == name).map(|it| &*it.name);
    table.columns.iter().find_map(|column| match &*column.bare_name {
        "content_type_id" => find("object_id"),
        name => find(&format!("{}_id", name.strip_suffix("_type")?)),
    })
}
