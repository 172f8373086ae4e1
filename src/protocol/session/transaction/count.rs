//! Counts the transactions that follow the first without a ReadyForQuery between, so that each can be charged.

#[derive(Default)]
pub struct TransactionCount {
    further: u64,
    /// The latest statement ended a transaction.
    has_ended: bool,
    /// ROLLBACK statements that are on their way. ROLLBACK TO has the same tag, and ends nothing.
    rollbacks_due: u64,
    /// The server's own count ahead of a procedure.
    number_before: Option<u32>,
}

impl TransactionCount {
    pub fn further(&self) -> u64 {
        self.further
    }

    pub fn expect_rollback(&mut self) {
        self.rollbacks_due += 1;
    }

    /// Takes the body of a CommandComplete.
    pub fn complete(&mut self, tag: &[u8]) {
        self.further += u64::from(self.has_ended);
        let is_rollback = tag == b"ROLLBACK\0" && self.rollbacks_due > 0;
        self.rollbacks_due -= u64::from(is_rollback);
        self.has_ended = is_rollback || matches!(tag, b"COMMIT\0" | b"PREPARE TRANSACTION\0");
    }

    pub fn before_procedure(&mut self, number: u32) {
        self.number_before.get_or_insert(number);
    }

    /// The pooler runs a transaction of its own between a procedure and the probe.
    pub fn skip_own(&mut self) {
        self.number_before = self.number_before.map(|number| number.wrapping_add(1));
    }

    /// Two of the transactions since are the procedure's first and the probe's own.
    pub fn after_procedure(&mut self, number: u32) {
        let since = self.number_before.take().map_or(0, |before| number.wrapping_sub(before));
        self.further = self.further.max(since.saturating_sub(2).into());
    }
}
