//! The view of each tenant's heaviest statements.

use std::cmp::Reverse;
use std::sync::Arc;

use super::View;
use crate::admin::table::SqlType::{Float8, Int8, Text};
use crate::admin::table::Value;
use crate::pool::metering::{Account, StatementUse};

pub(super) const STATEMENTS: View<(Arc<Account>, StatementUse)> = View {
    collect_rows: |state| {
        let mut rows = state.statements.list(|_| true);
        rows.sort_by_key(|(_, statement)| Reverse(statement.server_time));
        rows
    },
    columns: &[
        ("database", Text, |(account, _)| Value::text(&account.database)),
        ("tenant", Text, |(account, _)| Value::maybe(account.tenant.as_ref())),
        ("calls", Int8, |(_, it)| Value::Int(it.calls)),
        ("server_ms", Float8, |(_, it)| Value::millis(it.server_time)),
        ("mean_ms", Float8, |(_, it)| Value::millis(it.server_time.div_f64(it.calls.max(1) as f64))),
        ("max_ms", Float8, |(_, it)| Value::millis(it.longest)),
        ("recent_ms", Float8, |(_, it)| Value::millis(it.recent)),
        ("statement", Text, |(_, it)| Value::text(&it.text)),
    ],
};
