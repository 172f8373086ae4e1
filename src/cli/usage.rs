//! `landlord usage`: a month by tenant, with storage and each tenant's share of a bill.

use std::collections::{BTreeMap, HashMap};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use super::output::{Cell, Format};
use super::{ConfigPath, Outcome, block_on};
use crate::catalog::{self, Month, Survey, Wanted};
use crate::config::Config;
use crate::config::tenancy::TenantName;
use crate::manage::lifecycle::{self, Size};
use crate::pool::metering::Totals;

const COLUMNS: [&str; 16] = [
    "month",
    "tenant",
    "tier",
    "transactions",
    "statements",
    "rows",
    "bytes_in",
    "bytes_out",
    "errors",
    "refusals",
    "server_seconds",
    "wait_seconds",
    "stored_rows",
    "stored_bytes",
    "share_percent",
    "cost",
];

#[derive(clap::Args)]
pub(super) struct Args {
    /// The month, in UTC [default: this one]
    #[arg(long, value_name = "YYYY-MM")]
    month: Option<Month>,
    /// An amount to divide among the tenants, such as 1250.00
    #[arg(long, value_name = "AMOUNT", value_parser = cents)]
    bill: Option<u64>,
    /// What shares go by
    #[arg(long, value_enum, ignore_case = true, default_value = "server-time")]
    by: Basis,
    /// Do not count stored rows, which reads every tenant table
    #[arg(long)]
    no_storage: bool,
    /// How to print the report
    #[arg(long, value_enum, ignore_case = true, default_value = "table")]
    format: Format,
    #[command(flatten)]
    config: ConfigPath,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Basis {
    ServerTime,
    Transactions,
    Storage,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot measure storage (--no-storage skips it)")]
    Storage(#[from] lifecycle::Error),
    #[error("--by storage needs owner_url on every database and stamp, and no --no-storage")]
    StorageUnknown,
    #[error("nothing was used in {0}, so there is nothing to divide the bill by")]
    NothingUsed(Month),
}

/// One tenant. One that has been deleted has usage and no tier.
#[derive(Default)]
struct Line {
    tier: Option<String>,
    used: Totals,
    stored: Option<Size>,
}

pub(super) fn run(args: Args) -> Outcome {
    let config = Arc::new(Config::load(&args.config.path)?);
    let month = args.month.unwrap_or_else(Month::current);
    block_on(async {
        let mut lines: BTreeMap<String, Line> = BTreeMap::new();
        for (tenant, used) in catalog::usage_in(&catalog::connect(&config).await?, month).await? {
            lines.entry(tenant).or_default().used = used;
        }
        let survey = Survey::take(&config, Wanted::AllTenants).await?;
        let sizes = storage(&args, &config, &survey).await?;
        for tenant in survey.directory.tenants() {
            let line = lines.entry(tenant.name.to_string()).or_default();
            (line.tier, line.stored) = (Some(tenant.tier.name.to_string()), sizes.get(&tenant.name).copied());
        }
        let columns = &COLUMNS[..COLUMNS.len() - usize::from(args.bill.is_none())];
        args.format.print(columns, &tabulate(month, lines, args.by, args.bill)?)?;
        Ok(ExitCode::SUCCESS)
    })
}

async fn storage(args: &Args, config: &Config, survey: &Survey) -> Result<HashMap<TenantName, Size>, Error> {
    let sizes = if args.no_storage { HashMap::new() } else { lifecycle::storage(config, survey).await? };
    if sizes.len() < survey.directory.tenants().len() {
        if args.by == Basis::Storage {
            return Err(Error::StorageUnknown);
        }
        if !args.no_storage {
            eprintln!("note: storage is blank for tenants whose database has no owner_url");
        }
    }
    Ok(sizes)
}

fn tabulate(
    month: Month,
    lines: BTreeMap<String, Line>,
    by: Basis,
    bill: Option<u64>,
) -> Result<Vec<Vec<Cell>>, Error> {
    let weights: Vec<u128> = lines.values().map(|line| line.weight(by)).collect();
    let total: u128 = weights.iter().sum();
    if bill.is_some() && total == 0 {
        return Err(Error::NothingUsed(month));
    }
    let mut costs = bill.into_iter().flat_map(|cents| apportion(cents, &weights));
    let mut rows = Vec::new();
    for ((tenant, line), &weight) in lines.into_iter().zip(&weights) {
        let mut row = vec![Cell::Text(month.to_string()), Cell::Text(tenant)];
        row.extend(line.cells());
        row.push(Cell::Number(format!("{:.2}", 100.0 * weight as f64 / total.max(1) as f64)));
        row.extend(costs.next().map(|cents| Cell::Number(format!("{}.{:02}", cents / 100, cents % 100))));
        rows.push(row);
    }
    Ok(rows)
}

impl Line {
    fn weight(&self, by: Basis) -> u128 {
        match by {
            Basis::ServerTime => self.used.server_time.as_micros(),
            Basis::Transactions => self.used.transactions.into(),
            Basis::Storage => self.stored.unwrap_or_default().bytes.into(),
        }
    }

    /// The columns from `tier` to `stored_bytes`.
    fn cells(self) -> Vec<Cell> {
        let number = |number: u64| Cell::Number(number.to_string());
        let seconds = |time: Duration| Cell::Number(format!("{:.3}", time.as_secs_f64()));
        let Totals { transactions, statements, rows, bytes_in, bytes_out, errors, refusals, .. } = self.used;
        let mut cells = vec![self.tier.map_or(Cell::Unknown, Cell::Text)];
        cells.extend([transactions, statements, rows, bytes_in, bytes_out, errors, refusals].map(number));
        cells.extend([self.used.server_time, self.used.wait_time].map(seconds));
        cells.extend(
            self.stored.map_or([Cell::Unknown, Cell::Unknown], |size| [size.rows, size.bytes].map(number)),
        );
        cells
    }
}

/// Divides `cents` so that the parts add up exactly: odd cents go to the largest remainders.
fn apportion(cents: u64, weights: &[u128]) -> Vec<u64> {
    let total = weights.iter().sum::<u128>().max(1);
    let mut parts: Vec<u64> =
        weights.iter().map(|weight| (u128::from(cents) * weight / total) as u64).collect();
    let mut order: Vec<usize> = (0..weights.len()).collect();
    order.sort_by_key(|&place| std::cmp::Reverse(u128::from(cents) * weights[place] % total));
    let odd = cents - parts.iter().sum::<u64>();
    order.into_iter().take(odd as usize).for_each(|place| parts[place] += 1);
    parts
}

/// Separators are refused, not guessed at: 1,250 and 1.250 each mean two things.
fn cents(text: &str) -> Result<u64, &'static str> {
    let (whole, fraction) = text.trim().split_once('.').unwrap_or((text.trim(), ""));
    let digits = format!("{whole}{fraction:0<2}");
    let is_plain =
        (1..=15).contains(&whole.len()) && fraction.len() <= 2 && digits.bytes().all(|b| b.is_ascii_digit());
    digits
        .parse()
        .ok()
        .filter(|_| is_plain)
        .ok_or("write up to 15 digits, then a point and up to two more, as in 1250.50")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_add_up_to_the_bill() {
        assert_eq!(apportion(10_000, &[1, 1, 1, 0]), [3334, 3333, 3333, 0]);
        assert_eq!(apportion(10, &[14, 29, 57]), [1, 3, 6]);
    }

    #[test]
    fn an_amount_is_read_exactly_or_refused() {
        assert_eq!(["1250", "1250.5", " 0.07 "].map(cents), [Ok(125_000), Ok(125_050), Ok(7)]);
        for bad in ["1,250", "1.250", "$5", "-5", "", "1e3", "12,50"] {
            assert!(cents(bad).is_err(), "{bad}");
        }
    }
}
