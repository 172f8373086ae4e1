//! Days and months in UTC, the periods by which usage is counted.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use chrono::{DateTime, Datelike, Days, Months, NaiveDate, NaiveTime, Utc};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Day(pub(super) NaiveDate);

/// Held as its first day, and written as `2026-03`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Month(NaiveDate);

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("write the month as YYYY-MM, such as 2026-03")]
pub(crate) struct ParseMonthError;

impl Day {
    pub(super) fn of(time: SystemTime) -> Self {
        Self(DateTime::<Utc>::from(time).date_naive())
    }

    pub(super) fn month(self) -> Month {
        Month(self.0 - Days::new(self.0.day0().into()))
    }
}

impl Month {
    pub(crate) fn current() -> Self {
        Day::of(SystemTime::now()).month()
    }

    /// The first moment of the next month.
    pub(super) fn end(self) -> SystemTime {
        (self.0 + Months::new(1)).and_time(NaiveTime::MIN).and_utc().into()
    }
}

impl fmt::Display for Month {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.format("%Y-%m").fmt(f)
    }
}

impl FromStr for Month {
    type Err = ParseMonthError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let first = format!("{}-01", text.trim());
        // chrono alone would read `26-3` as a month of the year 26.
        let is_in_full = |day: &NaiveDate| (1970..=9999).contains(&day.year()) && day.to_string() == first;
        first.parse().ok().filter(is_in_full).map(Self).ok_or(ParseMonthError)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time(text: &str) -> SystemTime {
        humantime::parse_rfc3339(text).unwrap()
    }

    #[test]
    fn a_month_runs_to_the_first_moment_of_the_next() {
        for (moment, month, end) in [
            ("2028-02-29T23:59:59Z", "2028-02", "2028-03-01T00:00:00Z"),
            ("2026-12-01T00:00:00Z", "2026-12", "2027-01-01T00:00:00Z"),
            ("2027-01-31T12:00:00Z", "2027-01", "2027-02-01T00:00:00Z"),
        ] {
            let found = Day::of(time(moment)).month();
            assert_eq!((found.to_string().as_str(), found.end()), (month, time(end)));
            assert_eq!(month.parse(), Ok(found));
        }
    }

    #[test]
    fn other_spellings_of_a_month_are_refused() {
        for bad in ["", "2026-13", "03/2026", "2026-03-01", "March", "26-03", "2026-3", "+12026-03"] {
            assert!(bad.parse::<Month>().is_err(), "{bad}");
        }
    }
}
