//! Two equal databases, one reached privately and one through the pooler.

use std::time::Duration;

use tokio_postgres::Client;

use super::difference::{Difference, Divergence};
use super::neighbours::{Company, Neighbours};
use super::script::Script;
use super::transcript::Player;
use crate::support::{ClientExt, Database, PASSWORD, PATIENCE, Pooler, Setup, Startup, message};

const FIXTURES: &str = include_str!("fixtures.sql");

/// A user who keeps one server for the whole connection.
pub const IN_SESSION_MODE: &str = "sam";

/// A login that chooses its tenant with SET, as its private connection then does.
pub const SERVICE: &str = "web";

pub struct Rig {
    private: Side,
    pooled: Side,
    setup: Setup,
    pub user: &'static str,
    company: Company,
    /// Absent after a difference, which may have left the pool in any state.
    running: Option<(Pooler, Neighbours)>,
    /// How long silence must last to count as a missing reply.
    pub patience: Duration,
}

struct Side {
    db: Database,
    root: Client,
}

impl Side {
    async fn new() -> Side {
        let db = Database::new().await;
        let root = db.client("postgres").await;
        root.run(FIXTURES).await;
        Side { db, root }
    }

    async fn player(
        &self,
        login: Startup,
        script: &Script,
        patience: Duration,
    ) -> Result<Player<'_>, Difference> {
        self.root.run("call start_afresh()").await;
        let login = script.startup.iter().fold(login, |login, (name, value)| login.parameter(name, value));
        let wire = login.connect().await.map_err(Difference::Login)?;
        Ok(Player::new(wire, &self.root, patience))
    }
}

impl Rig {
    /// `user` must be of tenant 1.
    pub async fn new(user: &'static str, company: Company, adjust: impl AsyncFnOnce(Setup) -> Setup) -> Rig {
        let (private, pooled) = tokio::join!(Side::new(), Side::new());
        let protect =
            "alter table loads enable row level security; create policy any_row on loads using (true)";
        pooled.root.run(protect).await;
        let sam = format!("[users.sam]\npassword = '{PASSWORD}'\ntenant = 'acme'\npool_mode = 'session'");
        let setup = adjust(Setup::new(&pooled.db).more(&sam)).await;
        Rig { private, pooled, setup, user, company, running: None, patience: PATIENCE / 3 }
    }

    /// Plays the script on both sides, and describes the first difference.
    pub async fn compare(&mut self, script: &Script) -> Result<(), Difference> {
        let (pooler, mut neighbours) = match self.running.take() {
            Some(running) => running,
            None => {
                let pooler = self.setup.start().await;
                let neighbours = Neighbours::move_in(&pooler, self.company, self.patience).await;
                (pooler, neighbours)
            }
        };
        self.play(script, &pooler, &mut neighbours).await?;
        self.running = Some((pooler, neighbours));
        Ok(())
    }

    async fn play(
        &self,
        script: &Script,
        pooler: &Pooler,
        neighbours: &mut Neighbours,
    ) -> Result<(), Difference> {
        let (oracle, choice) = match self.private.db.startup("app") {
            oracle if self.user == SERVICE => (oracle, Some("set app.tenant_id = 1")),
            oracle => (oracle.parameter("app.tenant_id", "1"), None),
        };
        let mut private = self.private.player(oracle, script, PATIENCE).await.unwrap();
        let mut pooled = self.pooled.player(pooler.startup(self.user), script, self.patience).await?;
        let mut pins = script.pins || self.user == IN_SESSION_MODE;
        let harmed = |when: &str, harm| Difference::Neighbour { when: when.into(), harm };
        let lines = script.lines.iter().map(String::as_str).enumerate();
        for (index, line) in choice.map(|line| (0, line)).into_iter().chain(lines) {
            tokio::join!(private.play(line), pooled.play(line));
            if let Some(divergence) = Divergence::find(index, &private.transcript, &pooled.transcript) {
                if !private.has_lost_its_transaction().await {
                    return Err(Difference::Replies(divergence));
                }
                // It is no oracle from here on, but the neighbours must still be unharmed.
                pins = true;
                break;
            }
            private.transcript.clear();
            pooled.transcript.clear();
            neighbours.churn().await.map_err(|harm| harmed(&format!("after   > {line}"), harm))?;
        }
        if !pins {
            neighbours.take_turns(true).await.map_err(|harm| harmed("with the client idle", harm))?;
        }
        for mut player in [private, pooled] {
            player.wire.send(&[message::terminate()]).await;
            player.wire.until_closed().await;
        }
        neighbours.take_turns(true).await.map_err(|harm| harmed("after the client left", harm))
    }
}
