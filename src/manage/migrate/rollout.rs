//! Running the waves: a few places of each server at a time, each under its lock and with retries.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet, VecDeque};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;

use super::options::Options;
use super::plan::{Change, Source, Waves};
use crate::manage::lifecycle::migrations::{Failure, Place, Record, Session, State, apply};
use crate::manage::lifecycle::{Error, Result};
use crate::util::with_causes;

/// With `--jobs`, this bounds the connections and processes of a run.
const MAX_SERVERS_AT_ONCE: usize = 32;

/// How a run ended. Counts are of the selected places.
pub(crate) struct Summary {
    pub(crate) name: String,
    pub(crate) applied: usize,
    pub(crate) already_done: usize,
    pub(crate) not_run: usize,
    /// Each place with its error.
    pub(crate) failures: Vec<(String, String)>,
    pub(crate) warnings: Vec<String>,
    /// New tenants that were suspended until now.
    pub(crate) resumed: Vec<String>,
}

pub(super) struct Rollout<'r> {
    record: Record<'r>,
    change: &'r Change<'r>,
    options: &'r Options,
    progress: &'r ProgressBar,
    applied: Cell<usize>,
    failures: RefCell<Vec<(String, String)>>,
    warnings: RefCell<Vec<String>>,
    /// The kinds of place whose tables have been noted before and after.
    sampled: RefCell<HashSet<String>>,
}

/// One server's work. The places of an inner list run one after another.
type Queue<'p> = RefCell<VecDeque<Vec<&'p Place<'p>>>>;

impl<'r> Rollout<'r> {
    pub(super) fn new(
        record: Record<'r>,
        change: &'r Change<'r>,
        options: &'r Options,
        progress: &'r ProgressBar,
    ) -> Self {
        let (applied, failures, warnings, sampled) = Default::default();
        Self { record, change, options, progress, applied, failures, warnings, sampled }
    }

    pub(super) fn is_stopped(&self) -> bool {
        !self.options.keep_going && !self.failures.borrow().is_empty()
    }

    pub(super) fn summary(&self, done: usize, pending: usize, resumed: Vec<String>) -> Summary {
        let (applied, failures) = (self.applied.get(), self.failures.take());
        if done + pending == 0 {
            let idle = "there is no place to run it on; shared tables that no tenant uses need --only shared";
            self.warnings.borrow_mut().push(idle.to_owned());
        }
        Summary {
            name: self.change.name.to_owned(),
            already_done: done.saturating_sub(applied),
            not_run: pending.saturating_sub(failures.len()),
            warnings: self.warnings.take(),
            applied,
            failures,
            resumed,
        }
    }

    /// Fails only if the catalog does, or the tool cannot be started.
    pub(super) async fn run(&self, waves: &Waves<'_>) -> Result<()> {
        self.progress.inc_length(waves.iter().map(|(_, places)| places.len() as u64).sum());
        for (wave, places) in waves {
            self.progress.set_prefix(wave.as_str());
            let serve = |queue| async move {
                try_join_all((0..self.options.jobs).map(|_| self.work(&queue))).await.map(drop)
            };
            stream::iter(self.queues(places)?)
                .map(Ok)
                .try_for_each_concurrent(MAX_SERVERS_AT_ONCE, serve)
                .await?;
        }
        Ok(())
    }

    fn queues<'p>(&self, places: &[&'p Place<'p>]) -> Result<Vec<Queue<'p>>> {
        // A tool may lock the whole database, and concurrent index builds in one database wait for each other.
        let is_serial = match &self.change.source {
            Source::File(file) => !file.is_transaction,
            Source::Tool(_) => !self.options.parallel_schemas,
        };
        let (mut servers, mut positions) = (HashMap::<_, Queue<'p>>::new(), HashMap::new());
        for &place in places {
            let url = place.owner_url()?;
            let queue = servers.entry(url.hosts.clone()).or_default().get_mut();
            let at = if is_serial {
                *positions.entry((url.hosts, url.database)).or_insert(queue.len())
            } else {
                queue.len()
            };
            match queue.get_mut(at) {
                Some(list) => list.push(place),
                None => queue.push_back(vec![place]),
            }
        }
        Ok(servers.into_values().collect())
    }

    async fn work(&self, queue: &Queue<'_>) -> Result<()> {
        let mut session = None;
        for place in std::iter::from_fn(|| queue.borrow_mut().pop_front()).flatten() {
            if self.is_stopped() {
                break;
            }
            self.progress.set_message(printable(&place.name));
            self.migrate(&mut session, place).await?;
            self.progress.inc(1);
        }
        Ok(())
    }

    async fn migrate(&self, session: &mut Option<Session>, place: &Place<'_>) -> Result<()> {
        let (record, name) = (self.record, self.change.name);
        for attempt in 0.. {
            if record.try_lock(place).await? {
                break;
            }
            let moving =
                Failure::Busy(Error::Refused("a tenant is being moved from or to this place".into()));
            if let Err(error) = self.options.lock_policy().pause(attempt, moving).await {
                self.failures.borrow_mut().push((place.to_string(), with_causes(&error)));
                return Ok(());
            }
        }
        if !record.is_vacated(place).await? {
            record.set_state(place, name, State::Started, None).await?;
            match self.attempts(session, place).await {
                Ok(()) => {
                    record.set_state(place, name, State::Done, None).await?;
                    self.applied.set(self.applied.get() + 1);
                }
                Err(error) => self.fail(place, error).await?,
            }
        }
        record.unlock(place).await
    }

    async fn fail(&self, place: &Place<'_>, error: Error) -> Result<()> {
        let (name, text) = (self.change.name, with_causes(&error).replace('\0', ""));
        self.failures.borrow_mut().push((place.to_string(), text.clone()));
        // The answer to a COMMIT may have been lost, so only the place can tell that it has nothing.
        let has_any = async {
            let mut session = Session::reuse(None, place).await?;
            session.enter(place, self.options.lock_policy().timeout * 4).await?;
            session.has_any_of(place, name).await
        };
        let state = if matches!(has_any.await, Ok(false)) { State::Failed } else { State::Started };
        self.record.set_state(place, name, state, Some(&text)).await?;
        match &self.change.source {
            Source::Tool(tool) if tool.cannot_start() => Err(error),
            _ => Ok(()),
        }
    }

    async fn attempts(&self, last: &mut Option<Session>, place: &Place<'_>) -> Result<()> {
        for attempt in 0.. {
            let mut session = Session::reuse(last.take(), place).await?;
            let Err(failure) = self.attempt(&mut session, place).await else {
                *last = Some(session);
                break;
            };
            // That rolls back, and frees the locks for the pause.
            drop(session);
            self.options.lock_policy().pause(attempt, failure).await?;
        }
        Ok(())
    }

    async fn attempt(&self, session: &mut Session, place: &Place<'_>) -> std::result::Result<(), Failure> {
        let (name, timeout) = (self.change.name, self.options.lock_policy().timeout);
        session.enter(place, timeout).await?;
        if self.options.mark_done {
            session.mark_done(place, name, self.change.checksum()).await?;
            return Ok(session.leave().await?);
        }
        let is_sample =
            !self.sampled.borrow().contains(&place.scope()) && !session.has_any_of(place, name).await?;
        let before = if is_sample { Some(session.tables(place).await?.checksum()) } else { None };
        let new = match &self.change.source {
            Source::File(file) => apply(session, place, name, file).await?,
            Source::Tool(tool) => tool.apply(session, place, name, timeout).await?,
        };
        session.leave().await?;
        // The migration has committed, whatever becomes of the rest.
        let review = async {
            if let Some(before) = before {
                self.record.note_tables(name, &before, &session.tables(place).await?.checksum()).await?;
                self.sampled.borrow_mut().insert(place.scope());
            }
            session.exposures(place, &new).await
        };
        let warnings =
            review.await.unwrap_or_else(|error| vec![format!("cannot review: {}", with_causes(&error))]);
        self.warnings.borrow_mut().extend(warnings.iter().map(|warning| format!("{place}: {warning}")));
        Ok(())
    }
}

/// Names and errors are other people's text, which must not steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}
