//! The kinds of value that a key can have. No problem here quotes the value: it may be a misplaced secret.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use super::error::Problem;

pub(super) const MASK: &str = "********";

/// A value that is written as text.
pub(crate) trait Parse: Sized {
    /// Whether a comma belongs to the value, and so cannot separate the items of a list.
    const HAS_COMMAS: bool = false;

    fn parse(text: &str) -> Result<Self, Problem>;

    /// What to show in place of the text, if that holds a secret.
    fn masked(&self) -> Option<String> {
        None
    }

    /// Makes relative paths start at `base`.
    fn anchor(&mut self, _base: &Path) {}

    /// Whether using it reads a secret from a file or runs a command, which only the operator may ask for.
    fn fetches_secrets(&self) -> bool {
        false
    }
}

/// Declares an enum that is written as one of a few words.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal),+ $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum $name { $($(#[$doc])* $variant),+ }

        impl $name {
            pub(crate) fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word),+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl $crate::config::Parse for $name {
            fn parse(text: &str) -> std::result::Result<Self, $crate::config::Problem> {
                $(if text.trim().eq_ignore_ascii_case($word) { return Ok(Self::$variant) })+
                let fix = format!("use one of: {}", [$($word),+].join(", "));
                Err($crate::config::Problem::new("not a known choice", fix))
            }
        }
    };
}
pub(crate) use words;

/// Text that must never be logged or shown.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Secret(Arc<str>);

impl Secret {
    pub(crate) fn new(text: &str) -> Self {
        Self(text.into())
    }

    pub(crate) fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(MASK)
    }
}

impl Parse for Secret {
    fn parse(text: &str) -> Result<Self, Problem> {
        String::parse(text).map(|text| Self::new(&text))
    }

    fn masked(&self) -> Option<String> {
        Some(MASK.into())
    }
}

impl Parse for String {
    fn parse(text: &str) -> Result<Self, Problem> {
        if text.is_empty() {
            Err(Problem::new("is empty", "give it a value, or remove the key"))
        } else if text.contains('\0') {
            Err(Problem::new("has a NUL character, which PostgreSQL cannot carry", "remove it"))
        } else {
            Ok(text.to_owned())
        }
    }
}

impl Parse for PathBuf {
    fn parse(text: &str) -> Result<Self, Problem> {
        String::parse(text).map(Self::from)
    }

    fn anchor(&mut self, base: &Path) {
        *self = base.join(&self);
    }
}

impl Parse for bool {
    fn parse(text: &str) -> Result<Self, Problem> {
        match text.trim().to_ascii_lowercase().as_str() {
            "true" | "on" | "yes" | "1" => Ok(true),
            "false" | "off" | "no" | "0" => Ok(false),
            _ => Err(Problem::new("expected true or false", "write true or false")),
        }
    }
}

/// Counts stop far enough below the end of their type that sums of them cannot overflow.
const MAX_COUNT: u64 = 1_000_000_000;

fn whole_number(text: &str, least: u64, most: u64) -> Result<u64, Problem> {
    let number = text.trim().replace('_', "").parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| {
        Problem::new("not a number in range", format!("write a whole number from {least} to {most}"))
    })
}

impl Parse for u64 {
    fn parse(text: &str) -> Result<Self, Problem> {
        whole_number(text, 0, i64::MAX as u64)
    }
}

impl Parse for u32 {
    fn parse(text: &str) -> Result<Self, Problem> {
        whole_number(text, 0, MAX_COUNT).map(|number| number as Self)
    }
}

impl Parse for usize {
    fn parse(text: &str) -> Result<Self, Problem> {
        whole_number(text, 0, MAX_COUNT).map(|number| number as Self)
    }
}

/// A count of at least one.
pub(super) struct Positive(pub u32);

impl Positive {
    pub fn get(self) -> u32 {
        self.0
    }
}

impl Parse for Positive {
    fn parse(text: &str) -> Result<Self, Problem> {
        whole_number(text, 1, MAX_COUNT).map(|number| Self(number as u32))
    }
}

/// A number of threads; `auto` is one for each core.
pub(super) struct Workers(pub usize);

impl Parse for Workers {
    fn parse(text: &str) -> Result<Self, Problem> {
        if text.eq_ignore_ascii_case("auto") {
            return Ok(Self(std::thread::available_parallelism().map_or(1, NonZero::get)));
        }
        whole_number(text, 1, 1024).map(|number| Self(number as usize))
    }
}

/// A number of bytes. As in PostgreSQL, `MB` is 1,024 `kB`.
pub(super) struct Size(pub usize);

impl Parse for Size {
    fn parse(text: &str) -> Result<Self, Problem> {
        let text = text.trim().to_ascii_lowercase();
        let (digits, unit) =
            text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
        let shift = match unit {
            "" | "b" => Some(0),
            "kb" | "kib" => Some(10),
            "mb" | "mib" => Some(20),
            "gb" | "gib" => Some(30),
            _ => None,
        };
        shift
            .and_then(|shift| {
                whole_number(digits, 1, (1 << 30) >> shift).ok().map(|count| Self((count << shift) as usize))
            })
            .ok_or_else(|| {
                Problem::new("not a size", "write one such as \"512KiB\" or \"64MiB\", up to \"1GiB\"")
            })
    }
}

fn duration(text: &str, most_days: u64) -> Result<Duration, Problem> {
    let range = Duration::from_millis(1)..=Duration::from_secs(most_days * 24 * 3600);
    // In lower case, so that "5M" is five minutes and not five months.
    let duration = humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok();
    duration.filter(|duration| range.contains(duration)).ok_or_else(|| {
        let fix =
            format!("write one with a unit, such as \"500ms\" or \"5min\", from 1ms to {most_days} days");
        Problem::new("not a duration", fix)
    })
}

/// PostgreSQL's own timeouts end just above this limit.
impl Parse for Duration {
    fn parse(text: &str) -> Result<Self, Problem> {
        duration(text, 24)
    }
}

/// A sum of time over many servers, which may be longer than any timeout.
pub(super) struct Quota(pub Duration);

impl Parse for Quota {
    fn parse(text: &str) -> Result<Self, Problem> {
        duration(text, 100_000).map(Self)
    }
}

/// `off` turns a limit off. So does a zero that is not itself a valid value, as in PostgreSQL.
impl<T: Parse> Parse for Option<T> {
    fn parse(text: &str) -> Result<Self, Problem> {
        let among = |words: &[&str]| words.iter().any(|word| text.trim().eq_ignore_ascii_case(word));
        match T::parse(text) {
            Ok(value) => Ok(Some(value)),
            Err(_) if among(&["off", "none", "false", "0", "0s", "0ms"]) => Ok(None),
            Err(problem) => Err(problem),
        }
    }
}

impl Parse for SocketAddr {
    fn parse(text: &str) -> Result<Self, Problem> {
        let text = text.trim();
        let text = text.strip_prefix("*:").map_or_else(|| text.to_owned(), |port| format!("0.0.0.0:{port}"));
        // Clients that are given `localhost` try IPv4 too, and not every machine has IPv6.
        let best = text.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
        best.ok_or_else(|| {
            Problem::new(
                "not an address",
                "write host and port, such as \"127.0.0.1:6432\" or \"[::1]:6432\"",
            )
        })
    }
}

impl Parse for IpNet {
    fn parse(text: &str) -> Result<Self, Problem> {
        let text = text.trim();
        text.parse().or_else(|_| text.parse::<IpAddr>().map(Self::from)).map_err(|_| {
            Problem::new("not a network", "write an address or a range, such as \"192.0.2.0/24\"")
        })
    }
}

/// Unix permission bits, in octal.
pub(super) struct Mode(pub u32);

impl Parse for Mode {
    fn parse(text: &str) -> Result<Self, Problem> {
        let mode =
            u32::from_str_radix(text.trim().trim_start_matches("0o"), 8).ok().filter(|mode| *mode <= 0o777);
        mode.map(Self).ok_or_else(|| Problem::new("not a file mode", "write octal digits, such as \"0770\""))
    }
}
