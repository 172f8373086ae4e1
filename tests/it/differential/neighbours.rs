//! Two other clients that share the pool of two with the client under test.

use std::time::Duration;

use super::difference::Harm;
use super::script::messages;
use crate::support::{Pooler, Wire};

/// What a neighbour can see of its own session, and of anything that another left in it.
const OWN_VIEW: &str = "select (select count(*) from orders where id < 99), current_user, current_setting('TimeZone'), \
    current_setting('work_mem'), current_setting('search_path'), current_setting('transaction_read_only'), \
    current_setting('transaction_isolation'), coalesce(current_setting('my.flag', true), ''), \
    to_regclass('pg_temp.scratch'), (select count(*) from pg_cursors where is_holdable), \
    (select count(*) from pg_listening_channels()), \
    (select count(*) from pg_prepared_statements where from_sql), \
    (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid())";

const UNDISTURBED: &str = r#"app|Asia/Tokyo|4MB|"$user", public|off|read committed||NULL|0|0|0|0"#;

#[derive(Clone, Copy)]
pub enum Company {
    /// The client keeps getting the server that it used last.
    Nobody,
    OtherTenant,
    SameTenant,
}

/// One of the two always sits in a transaction. They take turns, so the client under test finds its
/// last server taken and the other one freshly used.
pub struct Neighbours {
    holder: Wire,
    waiter: Wire,
    company: Company,
    patience: Duration,
}

impl Neighbours {
    pub async fn move_in(pooler: &Pooler, company: Company, patience: Duration) -> Neighbours {
        let join = async || {
            let user = if let Company::SameTenant = company { "alice" } else { "bob" };
            let mut wire = pooler.wire(user).await;
            wire.rows("set timezone = 'Asia/Tokyo'").await;
            // The name that scripts use most, for another statement.
            wire.exchange(&messages(&format!("P s1 {OWN_VIEW} | S"))).await.rows();
            wire
        };
        let (mut holder, waiter) = (join().await, join().await);
        holder.rows("begin; select 1").await;
        Neighbours { holder, waiter, company, patience }
    }

    /// Runs between two lines of a script.
    pub async fn churn(&mut self) -> Result<(), Harm> {
        match self.company {
            Company::Nobody => Ok(()),
            _ => self.take_turns(false).await,
        }
    }

    /// With `overlap`, the waiter must get its server while the holder still has the other.
    pub async fn take_turns(&mut self, overlap: bool) -> Result<(), Harm> {
        let (orders, mess) = match self.company {
            Company::SameTenant => (10, "select"),
            _ => (20, "select from conceal(reverse('set random_page_cost = 77'))"),
        };
        let turn = async {
            self.waiter.send(&messages(&format!("X begin | B - s1 | E - | X {mess} | Cp - | S"))).await;
            let early = if overlap { Some(self.waiter.ready().await) } else { None };
            let commit = self.holder.query("commit").await;
            match early {
                Some(replies) => (replies, commit),
                None => (self.waiter.ready().await, commit),
            }
        };
        let Ok((replies, commit)) = tokio::time::timeout(self.patience, turn).await else {
            return Err(Harm::NoServer);
        };
        std::mem::swap(&mut self.holder, &mut self.waiter);
        let seen = replies.result().ok().and_then(|rows| Some(rows.first()?.join("|")));
        if seen != Some(format!("{orders}|{UNDISTURBED}")) || commit.tags() != "CZ" {
            return Err(Harm::Disturbed(format!("{replies:?} {commit:?}")));
        }
        Ok(())
    }
}
