//! The bounded queue between those who log and the one thread that may block on standard error.

use std::io::{self, Write};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// As much again may be on its way out.
const MAX_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: Vec<u8>,
    writing: bool,
    dropped: u64,
    reported: u64,
}

impl Queue {
    /// Writes the lines as they come, for ever.
    pub(super) fn copy_to(&self, mut output: impl Write) {
        loop {
            let mut state = self.state.lock();
            state.writing = false;
            self.changed.notify_all();
            self.changed.wait_while(&mut state, |state| state.lines.is_empty());
            state.writing = true;
            let lines = std::mem::take(&mut state.lines);
            drop(state);
            // One write for each, so that another process's lines on the same pipe do not cut into them.
            for line in lines.split_inclusive(|&byte| byte == b'\n') {
                if output.write_all(line).is_err() {
                    self.state.lock().dropped += 1;
                }
            }
        }
    }

    pub(super) fn wait_until_written(&self, timeout: Duration) {
        let unwritten = |state: &mut State| state.writing || !state.lines.is_empty();
        self.changed.wait_while_for(&mut self.state.lock(), unwritten, timeout);
    }

    pub(super) fn dropped(&self) -> u64 {
        self.state.lock().dropped
    }

    /// The lines dropped since the last report, once the reader has caught up.
    pub(super) fn take_unreported(&self) -> Option<u64> {
        let state = &mut *self.state.lock();
        (state.dropped > state.reported && state.lines.len() < MAX_BYTES / 2)
            .then(|| state.dropped - std::mem::replace(&mut state.reported, state.dropped))
    }
}

/// Each write is one line, which is queued or dropped whole.
impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.state.lock();
        if state.lines.len() + line.len() > MAX_BYTES {
            state.dropped += 1;
        } else {
            state.lines.extend_from_slice(line);
            self.changed.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
