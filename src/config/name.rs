//! Names that are checked once, when they are read, and are cheap to clone.

use super::error::Problem;
use super::value::Parse;

/// PostgreSQL cuts longer names short, which could make two of them one.
pub(crate) const MAX_NAME: usize = 63;

/// Declares a shared string that only its `Parse` can make.
macro_rules! name {
    ($(#[$meta:meta])* $name:ident) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
        pub(crate) struct $name(std::sync::Arc<str>);

        impl $name {
            pub(crate) fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                self.as_str()
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                self
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self)
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::config::Problem;

            fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
                $crate::config::Parse::parse(text)
            }
        }
    };
}
pub(crate) use name;

name! {
    /// The database name that clients ask for.
    DatabaseName
}

impl DatabaseName {
    pub(crate) const WILDCARD: &str = "*";

    /// The name of the wildcard's own section, which no client can ask for.
    pub(crate) fn wildcard() -> Self {
        Self(Self::WILDCARD.into())
    }

    pub(crate) fn console() -> Self {
        Self("landlord".into())
    }

    /// Whether `name` asks for the admin console.
    pub(crate) fn is_console(name: &str) -> bool {
        matches!(name, "landlord" | "pgbouncer")
    }
}

impl Parse for DatabaseName {
    fn parse(text: &str) -> Result<Self, Problem> {
        if Self::is_console(text) {
            return Err(Problem::new("this name belongs to the admin console", "choose another"));
        }
        if text == Self::WILDCARD {
            return Err(Problem::new("is not the name of a database", "name each one"));
        }
        Identifier::parse(text).map(|_| Self(text.into()))
    }
}

/// The name of something in PostgreSQL, to be quoted wherever it enters SQL.
pub(crate) struct Identifier(pub String);

impl Parse for Identifier {
    fn parse(text: &str) -> Result<Self, Problem> {
        if text.is_empty() || text.len() > MAX_NAME || text.trim() != text || text.contains(char::is_control)
        {
            let fix = "use 1 to 63 bytes, with no control character and no space at either end";
            return Err(Problem::new("not a valid name", fix));
        }
        Ok(Self(text.to_owned()))
    }
}

/// A PostgreSQL setting's name, in lower case.
pub(crate) struct SettingName(pub String);

impl Parse for SettingName {
    fn parse(text: &str) -> Result<Self, Problem> {
        let is_word = |word: &str| {
            word.len() <= MAX_NAME
                && word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
                && word.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
        };
        if !text.split('.').all(is_word) {
            return Err(Problem::new(
                "not a setting's name",
                "use letters, digits and _, as in work_mem or app.plan",
            ));
        }
        Ok(Self(text.to_ascii_lowercase()))
    }
}
