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

    /// Counts in years that begin on 1 March, in which a leap day comes last and so shifts nothing.
    pub(super) fn month(self) -> Month {
        /// From 1 March 1600, the start of a 400-year cycle, to 1 January 1970.
        const CYCLE_TO_EPOCH: u32 = 135_080;
        let mut day = (self.0 + CYCLE_TO_EPOCH) % 146_097;
        day -= (day / 36_524).min(3) * 36_524;
        day %= 1461;
        day -= (day / 365).min(3) * 365;
        for length in [31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31] {
            let Some(rest) = day.checked_sub(length) else { break };
            day = rest;
        }
        Month { first: Self(self.0 - day) }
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
        f.write_str(&humantime::format_rfc3339(self.first.start()).to_string()[..7])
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
    fn every_day_of_five_centuries_falls_in_its_month() {
        for day in (0..183_000).map(Day) {
            let date = humantime::format_rfc3339(day.start()).to_string();
            assert_eq!(day.0 - day.month().first.0 + 1, date[8..10].parse::<u32>().unwrap(), "{date}");
        }
    }

    #[test]
    fn other_spellings_of_a_month_are_refused() {
        for bad in ["", "2026-13", "03/2026", "2026-03-01", "March"] {
            assert!(bad.parse::<Month>().is_err(), "{bad}");
        }
    }
}
