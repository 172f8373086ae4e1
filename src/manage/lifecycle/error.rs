//! Why a lifecycle step did not happen.

use std::io;

use crate::catalog;

pub(crate) type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The request cannot be met as it stands. The text says what to change.
    #[error("{0}")]
    Refused(String),
    #[error("the move was cancelled by `tenant move --cancel`")]
    Cancelled,
    #[error(transparent)]
    Catalog(#[from] catalog::Error),
    #[error(transparent)]
    Database(#[from] tokio_postgres::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{doing}")]
    While { doing: String, source: Box<dyn std::error::Error + Send + Sync> },
}

/// Returns [`Error::Refused`] with a formatted reason.
macro_rules! refuse {
    ($($reason:tt)*) => {
        return Err($crate::manage::lifecycle::Error::Refused(format!($($reason)*)))
    };
}
pub(crate) use refuse;

pub(crate) trait Context<T> {
    /// Says what was being attempted.
    fn context(self, doing: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: std::error::Error + Send + Sync + 'static> Context<T> for std::result::Result<T, E> {
    fn context(self, doing: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|source| Error::While { doing: doing(), source: Box::new(source) })
    }
}
