//! Log output on standard error, as text for people or as JSON lines for collectors.

mod limit;
mod queue;

use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

use self::limit::Limiter;
use self::queue::Queue;
use crate::config::{LogFormat, LogLevel};

/// Global because the subscriber that it steers is.
static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();
static QUEUE: LazyLock<Queue> = LazyLock::new(Queue::default);
static LIMITER: LazyLock<Limiter> = LazyLock::new(Limiter::default);

/// How long the process's exit waits for a reader to take the last lines.
const LAST_LINES_TIMEOUT: Duration = Duration::from_secs(1);

/// Starts logging, unless this process already logs.
pub(crate) fn start(format: LogFormat, level: LogLevel) -> io::Result<()> {
    let (filter, handle) = reload::Layer::new(targets(level));
    let colour =
        io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    // An error would otherwise be reported straight to standard error, which may block.
    let layer = fmt::layer().with_writer(|| OneLine(&*QUEUE)).with_target(false).log_internal_errors(false);
    let layer = match format {
        LogFormat::Text => layer.with_ansi(colour).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let subscriber = Registry::default().with(filter).with(&*LIMITER).with(layer);
    if tracing::subscriber::set_global_default(subscriber).is_ok() {
        FILTER.get_or_init(|| handle);
        std::thread::Builder::new().name("log".into()).spawn(|| QUEUE.copy_to(io::stderr()))?;
    }
    Ok(())
}

/// Gives the lines that are still queued a moment to be written.
pub(crate) fn finish() {
    report_losses();
    QUEUE.wait_until_written(LAST_LINES_TIMEOUT);
}

/// Logs how many lines have been lost since the last call.
pub(super) fn report_losses() {
    for (like, lines) in LIMITER.take_unreported() {
        tracing::warn!(lines, like, "log lines were left out, because too many were alike");
    }
    if let Some(lines) = QUEUE.take_unreported() {
        tracing::error!(lines, "log lines were dropped, because standard error was not read in time");
    }
}

/// All lines that have been left out or dropped.
pub(super) fn lost_lines() -> u64 {
    LIMITER.left_out() + QUEUE.dropped()
}

pub(crate) fn set_level(level: LogLevel) {
    if let Some(filter) = FILTER.get() {
        // It fails only once the subscriber is gone.
        let _ = filter.reload(targets(level));
    }
}

/// The target of the record of who changed what, which no log level hides.
pub(crate) const CHANGES: &str = "changes";

/// Libraries are left out, since their debug output may hold parameters and passwords.
fn targets(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    };
    Targets::new().with_target(env!("CARGO_CRATE_NAME"), level).with_target(CHANGES, LevelFilter::INFO)
}

/// Keeps an event, which arrives in one write, on one line, so that a client's text cannot pose as another.
struct OneLine<W>(W);

impl<W: Write> Write for OneLine<W> {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let mut line = Vec::with_capacity(event.len());
        for &byte in event.strip_suffix(b"\n").unwrap_or(event) {
            match byte {
                b'\n' | b'\r' | 0 => line.extend(byte.escape_ascii()),
                _ => line.push(byte),
            }
        }
        line.push(b'\n');
        self.0.write_all(&line).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_breaks_inside_an_event_are_escaped() {
        let mut log = OneLine(Vec::new());
        log.write_all(b"user=a\r\nINFO forged\n").unwrap();
        assert_eq!(log.0, b"user=a\\r\\nINFO forged\n");
    }
}
