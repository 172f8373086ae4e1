//! What one tenant may use.

use std::fmt;
use std::time::Duration;

use crate::config::{Parse, Problem, words};

/// A tier's limits, with a tenant's overrides applied. Each is for one tenant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    pub max_connections: u32,
    /// At least one.
    pub weight: u32,
    pub max_queue: u32,
    pub queue_timeout: Duration,
    pub rate: Option<Rate>,
    /// As written; `burst()` has the default.
    pub burst: Option<u32>,
    pub on_rate: OnRate,
    pub max_clients: Option<u32>,
    /// Whether session state may pin a server.
    pub pinning: bool,
    pub statement_timeout: Option<Duration>,
    pub transaction_timeout: Option<Duration>,
    pub idle_in_transaction_timeout: Option<Duration>,
    /// Whether read-only transactions go to replicas.
    pub replicas: bool,
    pub monthly_transactions: Option<u64>,
    pub monthly_server_time: Option<Duration>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_connections: 10,
            weight: 1,
            max_queue: 10_000,
            queue_timeout: Duration::from_secs(30),
            rate: None,
            burst: None,
            on_rate: OnRate::Refuse,
            max_clients: None,
            pinning: true,
            statement_timeout: None,
            transaction_timeout: None,
            idle_in_transaction_timeout: None,
            replicas: false,
            monthly_transactions: None,
            monthly_server_time: None,
        }
    }
}

impl Limits {
    /// How many transactions may come at once: at least one, and by default one second's worth.
    pub(crate) fn burst(&self) -> u32 {
        let one_second = |rate: Rate| rate.count.div_ceil(rate.period.as_secs() as u32);
        self.burst.or(self.rate.map(one_second)).unwrap_or(1)
    }
}

words! {
    /// What happens to a transaction over the rate.
    OnRate { Refuse = "refuse", Delay = "delay" }
}

/// `count` transactions in each `period`. Neither is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rate {
    pub count: u32,
    pub period: Duration,
}

impl Rate {
    /// The time in which one token comes back.
    pub(crate) fn interval(self) -> Duration {
        self.period / self.count
    }
}

impl Parse for Rate {
    fn parse(text: &str) -> Result<Self, Problem> {
        let rate = text.split_once('/').and_then(|(count, unit)| {
            let seconds = match unit.trim().to_ascii_lowercase().as_str() {
                "s" | "sec" | "second" => 1,
                "m" | "min" | "minute" => 60,
                "h" | "hour" => 3600,
                _ => return None,
            };
            let count = u32::parse(count).ok().filter(|count| *count > 0)?;
            Some(Self { count, period: Duration::from_secs(seconds) })
        });
        rate.ok_or_else(|| {
            Problem::new("not a rate", "write one such as \"60/min\" or \"200/s\", or \"off\"")
        })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = match self.period.as_secs() {
            1 => "s",
            60 => "min",
            _ => "h",
        };
        write!(f, "{}/{unit}", self.count)
    }
}
