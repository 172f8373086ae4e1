//! The view of what the schema models have found.

use std::sync::Arc;

use super::View;
use crate::admin::table::SqlType::Text;
use crate::admin::table::Value;
use crate::config::Host;
use crate::pool::ExposureView;
use crate::protocol::model::Exposure;
use crate::proxy::state::State;

pub(super) struct Finding {
    place: Arc<ExposureView>,
    exposure: Exposure,
    role: Arc<str>,
}

impl Finding {
    fn server(&self) -> String {
        self.place.hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(",")
    }
}

fn findings(state: &State) -> Vec<Finding> {
    let mut rows = Vec::new();
    for place in state.pools.exposures().into_iter().map(Arc::new) {
        rows.extend(place.findings.iter().map(|(exposure, role)| Finding {
            place: place.clone(),
            exposure: exposure.clone(),
            role: role.clone(),
        }));
    }
    rows
}

pub(super) const EXPOSURES: View<Finding> = View {
    collect_rows: findings,
    columns: &[
        ("database", Text, |row| Value::text(&row.place.database)),
        ("server", Text, |row| Value::Text(row.server())),
        ("server_database", Text, |row| Value::text(&row.place.server_database)),
        ("role", Text, |row| Value::text(&row.role)),
        ("relation", Text, |row| Value::text(&row.exposure.relation)),
        ("status", Text, |row| Value::text(row.place.verdict(&row.exposure).as_str())),
        ("problem", Text, |row| Value::text(&row.exposure.problem)),
        ("fix", Text, |row| Value::text(&row.exposure.fix)),
    ],
};
