//! A tenant that asks for little, and must be served whatever the others do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::book::Breach;
use super::client::judge;
use super::rig::{Rig, TENANT_SERVERS};
use super::topology::QUIET;
use crate::support::message::query;
use crate::support::{PASSWORD, PATIENCE, Wire};

const READ: &str = "select count(*), min(tenant_id) from orders";
/// Longer than any chain of faults keeps it waiting.
const LONGEST_GAP: Duration = Duration::from_secs(45);

impl Rig {
    pub async fn add_quiet_tenant(&self) {
        let (name, id) = QUIET;
        self.servers.db().run(&format!("insert into orders values ({id}, 1)")).await;
        let tenant = format!("insert into tenants (name, id, tier) values ('{name}', '{id}', 'standard')");
        let user =
            format!("insert into users (name, password, tenant) values ('{name}', '{PASSWORD}', '{name}')");
        self.servers.edit_catalog(&format!("{tenant}; {user}")).await;
        let can_log_in = async || self.pooler.startup(name).connect().await.is_ok();
        crate::support::eventually("the quiet tenant can log in", can_log_in).await;
    }

    /// Reads a row ten times a second until `done`.
    pub async fn be_quiet_tenant(&self, done: &AtomicBool) {
        let (mut wire, mut served) = (None, Instant::now());
        while !done.load(Ordering::Relaxed) {
            if wire.is_none() {
                let login = self.pooler.startup(QUIET.0).connect().await;
                wire = login.inspect_err(|error| judge(&self.book, error, false, &"the quiet login")).ok();
            }
            let is_served = match &mut wire {
                Some(wire) => self.read_quietly(wire).await,
                None => false,
            };
            if served.elapsed() > LONGEST_GAP {
                return self.book.breach(Breach::Starved, format!("not served for {:?}", served.elapsed()));
            } else if is_served {
                served = Instant::now();
                self.book.count("quiet tenant served");
            } else {
                wire = None;
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    async fn read_quietly(&self, wire: &mut Wire) -> bool {
        wire.send(&[query(READ)]).await;
        let mut rows = Vec::new();
        while let Ok(Some(reply)) = tokio::time::timeout(PATIENCE, wire.next()).await {
            match reply.tag {
                'D' => rows.push(reply.cells()),
                'E' => {
                    judge(&self.book, &reply.error(), false, &READ);
                    break;
                }
                'Z' if rows == [["1".to_owned(), QUIET.1.to_string()]] => return true,
                'Z' => {
                    self.book.breach(Breach::ForeignRow, format!("the quiet tenant read {rows:?}"));
                    break;
                }
                _ => {}
            }
        }
        false
    }

    /// Two tenants take all that they can get, and keep it until the quiet one has been served several times.
    pub async fn hog(&self) {
        let mut hogs = Vec::new();
        for user in ["alice", "bob"].repeat(TENANT_SERVERS) {
            if let Ok(mut hog) = self.pooler.startup(user).connect().await {
                hog.send(&[query("begin; select 1")]).await;
                hogs.push(hog);
            }
        }
        let served = || self.book.counts().get("quiet tenant served").copied().unwrap_or(0);
        let (wanted, deadline) = (served() + 5, Instant::now() + LONGEST_GAP);
        while served() < wanted {
            if Instant::now() > deadline {
                return self.book.breach(Breach::Starved, "two tenants took every server".into());
            }
            sleep(Duration::from_millis(50)).await;
        }
    }
}
