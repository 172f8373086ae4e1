//! Knows when a server has said all that it will say before the client writes again.

use std::collections::VecDeque;

/// The tags of the messages that are not answered yet.
#[derive(Default)]
pub struct Owed {
    sent: VecDeque<char>,
    state: State,
}

#[derive(Default, PartialEq)]
enum State {
    #[default]
    Answering,
    /// After an error in the extended protocol.
    SkippingToSync,
    /// In COPY FROM STDIN, where Sync and Flush mean nothing.
    Copying,
}

impl Owed {
    pub fn sent(&mut self, tag: char) {
        self.sent.push_back(tag);
        self.settle();
    }

    pub fn received(&mut self, tag: char) {
        let Some(&oldest) = self.sent.front() else { return };
        match (oldest, tag) {
            ('Q' | 'E', 'G') => self.state = State::Copying,
            ('P' | 'B' | 'D' | 'E' | 'C', 'E') => self.state = State::SkippingToSync,
            (_, 'E') => self.state = State::Answering,
            ('P', '1')
            | ('B', '2')
            | ('C', '3')
            | ('D', 'T' | 'n')
            | ('E', 'C' | 'I' | 's')
            | ('Q' | 'F' | 'S', 'Z') => drop(self.sent.pop_front()),
            _ => {}
        }
        self.settle();
    }

    /// Whether a reply is certain to come: one is owed, and something makes the server flush it.
    pub fn is_due(&self) -> bool {
        self.state != State::Copying && self.sent.iter().any(|tag| "QFSH".contains(*tag))
    }

    pub fn is_empty(&self) -> bool {
        self.sent.is_empty()
    }

    /// Drops the messages that get no answer.
    fn settle(&mut self) {
        while self.state == State::Copying {
            match self.sent.remove(1) {
                None => return,
                Some('d' | 'S' | 'H') => {}
                Some(_) => self.state = State::Answering,
            }
        }
        while let Some(&oldest) = self.sent.front() {
            if oldest == 'S' {
                self.state = State::Answering;
            }
            if self.state == State::Answering && !"Hdcf".contains(oldest) {
                return;
            }
            self.sent.pop_front();
        }
    }
}
