//! Days and months in UTC, the periods by which usage is counted.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Day(u32);

/// Written as `2026-03`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Month {
    first: Day,
}

impl Day {
    pub(super) fn of(time: SystemTime) -> Self {
        Self((time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() / DAY.as_secs()) as u32)
    }

    pub(super) fn since_epoch(self) -> u32 {
        self.0
    }

    fn start(self) -> SystemTime {
        UNIX_EPOCH + DAY * self.0
    }

    /// `2026-03-09T00:00:00Z`.
    fn timestamp(self) -> String {
        humantime::format_rfc3339_seconds(self.start()).to_string()
    }

    pub(super) fn month(self) -> Month {
        let day_of_month: u32 = self.timestamp()[8..10].parse().expect("two digits");
        Month { first: Self(self.0 + 1 - day_of_month) }
    }
}

impl Month {
    pub(crate) fn current() -> Self {
        Day::of(SystemTime::now()).month()
    }

    /// The first moment of the next month.
    pub(super) fn end(self) -> SystemTime {
        Day(self.first.0 + 31).month().first.start()
    }
}

impl fmt::Display for Month {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.first.timestamp()[..7])
    }
}

impl FromStr for Month {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let start = humantime::parse_rfc3339(&format!("{}-01T00:00:00Z", text.trim()));
        Ok(Day::of(start.map_err(|_| "write the month as YYYY-MM, such as 2026-03")?).month())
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
        for bad in ["", "2026-13", "03/2026", "2026-03-01", "March"] {
            assert!(bad.parse::<Month>().is_err(), "{bad}");
        }
    }
}
