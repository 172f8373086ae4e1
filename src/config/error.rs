//! What is wrong with a configuration, and where.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// Where a value was written.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Origin {
    Line(Arc<Path>, usize),
    File(Arc<Path>),
    Variable(Arc<str>),
    /// The console, the catalog or a default: the caller knows better than we do.
    Elsewhere,
}

/// A refused configuration. It never quotes the source line, which may hold a secret.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) struct ConfigError {
    origin: Origin,
    key: String,
    problem: Problem,
}

/// What is wrong with one value, and how to mend it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{what}; {fix}")]
pub(crate) struct Problem {
    what: String,
    fix: String,
}

impl Problem {
    pub(crate) fn new(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { what: what.into(), fix: fix.into() }
    }

    pub(crate) fn at(self, origin: &Origin, key: impl Into<String>) -> ConfigError {
        ConfigError { origin: origin.clone(), key: key.into(), problem: self }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.origin {
            Origin::Line(path, line) => write!(f, "{}:{line}: ", path.display())?,
            Origin::File(path) => write!(f, "{}: ", path.display())?,
            Origin::Variable(name) => write!(f, "environment variable {name}: ")?,
            Origin::Elsewhere => {}
        }
        if !self.key.is_empty() {
            write!(f, "{}: ", self.key)?;
        }
        self.problem.fmt(f)
    }
}

/// Advice for a word that is not among `known`: the likely spelling, or else the choices.
pub(crate) fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    const LISTED: usize = 40;
    let mut known: Vec<&str> = known.into_iter().collect();
    known.sort_unstable();
    known.dedup();
    match nearest(word, known.iter().copied()) {
        Some(near) => Some(format!("did you mean `{near}`?")),
        None => (1..=LISTED).contains(&known.len()).then(|| format!("use one of: {}", known.join(", "))),
    }
}

/// The one of `known` that `word` is most likely a misspelling of.
pub(super) fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    known
        .map(|candidate| (strsim::osa_distance(&word, &candidate.to_lowercase()), candidate))
        .filter(|(distance, candidate)| *distance <= (candidate.len() / 3).clamp(1, 3))
        .min()
        .map(|(_, candidate)| candidate)
}
