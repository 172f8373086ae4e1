//! PgBouncer's statistics. Times are in microseconds; averages are over the last minute.

use std::time::Duration;

use super::{View, null};
use crate::admin::table::SqlType::{Numeric, Text};
use crate::admin::table::Value;
use crate::pool::metering::Tally;
use crate::proxy::state::State;

pub(super) struct Stats {
    database: String,
    total: Counters,
    average: Counters,
}

/// As totals these are sums. As averages the counts are per second, and the times per event.
struct Counters {
    assignments: u64,
    transactions: u64,
    statements: u64,
    received: u64,
    sent: u64,
    transaction_time: u64,
    statement_time: u64,
    wait_time: u64,
    logins: u64,
}

impl Counters {
    fn total(tally: &Tally) -> Self {
        let totals = &tally.totals;
        Self {
            assignments: tally.wait.count(),
            transactions: totals.transactions,
            statements: totals.statements,
            received: totals.bytes_in,
            sent: totals.bytes_out,
            transaction_time: totals.server_time.as_micros() as u64,
            // Statements are not timed one by one; they share the time for which their server was held.
            statement_time: totals.server_time.as_micros() as u64,
            wait_time: totals.wait_time.as_micros() as u64,
            logins: tally.logins,
        }
    }

    fn average(tally: &Tally, duration: Duration) -> Self {
        let sum = Self::total(tally);
        let per_second = |count: u64| (count as f64 / duration.as_secs_f64()).round() as u64;
        Self {
            assignments: per_second(sum.assignments),
            transactions: per_second(sum.transactions),
            statements: per_second(sum.statements),
            received: per_second(sum.received),
            sent: per_second(sum.sent),
            transaction_time: sum.transaction_time / sum.transactions.max(1),
            statement_time: sum.statement_time / sum.statements.max(1),
            wait_time: sum.wait_time / sum.assignments.max(1),
            logins: per_second(sum.logins),
        }
    }

    /// Under the names that SHOW TOTALS uses.
    fn named(&self, prefix: &'static str) -> impl Iterator<Item = (String, u64)> {
        let figures = [
            ("server_assignment_count", self.assignments),
            ("xact_count", self.transactions),
            ("query_count", self.statements),
            ("client_bytes", self.received),
            ("server_bytes", self.sent),
            ("xact_time", self.transaction_time),
            ("query_time", self.statement_time),
            ("wait_time", self.wait_time),
            ("client_login_count", self.logins),
        ];
        figures.into_iter().map(move |(name, value)| (format!("{prefix}_{name}"), value))
    }
}

fn by_database(state: &State) -> Vec<Stats> {
    let window = state.recent.window();
    let (mut totals, mut recent) = (state.meter.by_database(), window.by_database());
    let stats = |name: &crate::config::DatabaseName| Stats {
        database: name.to_string(),
        total: Counters::total(&totals.remove(name).unwrap_or_default()),
        average: Counters::average(&recent.remove(name).unwrap_or_default(), window.span()),
    };
    state.pools.database_names().iter().map(stats).collect()
}

fn together(state: &State) -> Vec<(String, u64)> {
    let window = state.recent.window();
    let (mut total, mut recent) = (Tally::default(), Tally::default());
    state.meter.by_database().values().for_each(|tally| total.merge(tally));
    window.by_database().values().for_each(|tally| recent.merge(tally));
    Counters::total(&total)
        .named("total")
        .chain(Counters::average(&recent, window.span()).named("avg"))
        .collect()
}

pub(super) const TOTALS: View<(String, u64)> = View {
    collect_rows: together,
    columns: &[("name", Text, |row| Value::text(&row.0)), ("value", Numeric, |row| Value::Int(row.1))],
};

pub(super) const STATS: View<Stats> = View {
    collect_rows: by_database,
    columns: &[
        ("database", Text, |row| Value::text(&row.database)),
        ("total_server_assignment_count", Numeric, |row| Value::Int(row.total.assignments)),
        ("total_xact_count", Numeric, |row| Value::Int(row.total.transactions)),
        ("total_query_count", Numeric, |row| Value::Int(row.total.statements)),
        ("total_received", Numeric, |row| Value::Int(row.total.received)),
        ("total_sent", Numeric, |row| Value::Int(row.total.sent)),
        ("total_xact_time", Numeric, |row| Value::Int(row.total.transaction_time)),
        ("total_query_time", Numeric, |row| Value::Int(row.total.statement_time)),
        ("total_wait_time", Numeric, |row| Value::Int(row.total.wait_time)),
        ("total_client_parse_count", Numeric, null),
        ("total_server_parse_count", Numeric, null),
        ("total_bind_count", Numeric, null),
        ("avg_server_assignment_count", Numeric, |row| Value::Int(row.average.assignments)),
        ("avg_xact_count", Numeric, |row| Value::Int(row.average.transactions)),
        ("avg_query_count", Numeric, |row| Value::Int(row.average.statements)),
        ("avg_recv", Numeric, |row| Value::Int(row.average.received)),
        ("avg_sent", Numeric, |row| Value::Int(row.average.sent)),
        ("avg_xact_time", Numeric, |row| Value::Int(row.average.transaction_time)),
        ("avg_query_time", Numeric, |row| Value::Int(row.average.statement_time)),
        ("avg_wait_time", Numeric, |row| Value::Int(row.average.wait_time)),
        ("avg_client_parse_count", Numeric, null),
        ("avg_server_parse_count", Numeric, null),
        ("avg_bind_count", Numeric, null),
        ("total_client_login_count", Numeric, |row| Value::Int(row.total.logins)),
        ("avg_client_login_count", Numeric, |row| Value::Int(row.average.logins)),
        // PgBouncer's old name for total_query_count, which Debian's exporter still reads.
        ("total_requests", Numeric, |row| Value::Int(row.total.statements)),
    ],
};

pub(super) const STATS_TOTALS: View<Stats> = View {
    collect_rows: by_database,
    columns: &[
        ("database", Text, |row| Value::text(&row.database)),
        ("server_assignment_count", Numeric, |row| Value::Int(row.total.assignments)),
        ("xact_count", Numeric, |row| Value::Int(row.total.transactions)),
        ("query_count", Numeric, |row| Value::Int(row.total.statements)),
        ("bytes_received", Numeric, |row| Value::Int(row.total.received)),
        ("bytes_sent", Numeric, |row| Value::Int(row.total.sent)),
        ("xact_time", Numeric, |row| Value::Int(row.total.transaction_time)),
        ("query_time", Numeric, |row| Value::Int(row.total.statement_time)),
        ("wait_time", Numeric, |row| Value::Int(row.total.wait_time)),
        ("client_parse_count", Numeric, null),
        ("server_parse_count", Numeric, null),
        ("bind_count", Numeric, null),
        ("client_login_count", Numeric, |row| Value::Int(row.total.logins)),
    ],
};

pub(super) const STATS_AVERAGES: View<Stats> = View {
    collect_rows: by_database,
    columns: &[
        ("database", Text, |row| Value::text(&row.database)),
        ("server_assignment_count", Numeric, |row| Value::Int(row.average.assignments)),
        ("xact_count", Numeric, |row| Value::Int(row.average.transactions)),
        ("query_count", Numeric, |row| Value::Int(row.average.statements)),
        ("bytes_received", Numeric, |row| Value::Int(row.average.received)),
        ("bytes_sent", Numeric, |row| Value::Int(row.average.sent)),
        ("xact_time", Numeric, |row| Value::Int(row.average.transaction_time)),
        ("query_time", Numeric, |row| Value::Int(row.average.statement_time)),
        ("wait_time", Numeric, |row| Value::Int(row.average.wait_time)),
        ("avg_client_parse_count", Numeric, null),
        ("avg_server_parse_count", Numeric, null),
        ("avg_bind_count", Numeric, null),
        ("avg_client_login_count", Numeric, |row| Value::Int(row.average.logins)),
    ],
};
