//! What the tenants' applications do, at random.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use super::book::{Book, Breach, Fate, Hold};
use super::client::{Client, Stop, judge};
use crate::support::certificates::Authority;
use crate::support::message::{bind, execute, flush, parse, query, sync, unnamed};
use crate::support::{Message, ServerError, Startup, Wire};

/// Users and their tenants. `web` starts with none, and roams between 1 and 2.
pub const LOGINS: [(&str, u32); 6] =
    [("alice", 1), ("bob", 2), ("carol", 3), ("web.globex", 2), ("carol", 3), ("web", 0)];

const INSERT: &str = "insert into entries (n, size) values ($1, length($2)) returning n, tenant_id, size";
const READ: &str = "select tenant_id, $1::text, coalesce(current_setting('soak.mine', true), ''), \
    coalesce(current_setting('soak.litter', true), ''), repeat('x', $2::int) from orders";

#[derive(Clone)]
pub struct Application {
    pub port: u16,
    /// With one, half of the logins use TLS.
    pub authority: Option<Arc<Authority>>,
    pub pause: Duration,
    pub book: Arc<Book>,
    pub done: Arc<AtomicBool>,
}

impl Application {
    /// Works until the soak is done, and connects again whenever it must.
    pub async fn run(self, (user, tenant): (&str, u32), mut random: StdRng) {
        while !self.done.load(Ordering::Relaxed) {
            match self.log_in(user, &mut random).await {
                Ok(wire) => {
                    self.book.count("login");
                    let client = Client {
                        wire,
                        book: self.book.clone(),
                        random: StdRng::from_rng(&mut random),
                        tenant,
                        roams: tenant == 0,
                        mine: String::new(),
                        has_prepared: false,
                        cancelling: false,
                        latest: None,
                    };
                    self.work(client).await;
                }
                Err(error) => judge(&self.book, &error, false, &"a login"),
            }
            sleep(self.pause).await;
        }
    }

    async fn log_in(&self, user: &str, random: &mut StdRng) -> Result<Wire, ServerError> {
        let startup = Startup::new(self.port, user).minor_version(random.random_range(0..2) * 2);
        let Some(authority) = self.authority.as_ref().filter(|_| random.random()) else {
            return startup.connect().await;
        };
        let closed = |_| ServerError { code: "08006".into(), ..Default::default() };
        let stream = authority.connect(self.port).await.map_err(closed)?;
        self.book.count("login: TLS");
        startup.connect_over(stream).await
    }

    async fn work(&self, mut client: Client) {
        while !self.done.load(Ordering::Relaxed) {
            let outcome = client.act().await;
            client.cancelling = false;
            if outcome == Err(Stop::Closed)
                || client.wire.status != 'I' && client.run("rollback").await.is_err()
            {
                return;
            }
            sleep(self.pause.mul_f64(client.random.random_range(0.0..2.0))).await;
        }
    }
}

impl Client {
    async fn act(&mut self) -> Result<(), Stop> {
        match self.random.random_range(0..100) {
            _ if self.tenant == 0 => self.change_settings().await,
            0..24 => self.write().await,
            24..40 => self.read().await,
            40..48 => self.read_only_transaction().await,
            48..68 => self.transaction().await,
            68..74 => self.pipeline().await,
            74..80 => self.read_latest_write().await,
            80..85 => self.change_settings().await,
            85..89 => self.litter().await,
            89..94 => self.cancel_a_write().await,
            94..96 => self.copy().await,
            96..97 => self.pin().await,
            97..98 => self.vanish().await,
            _ => self.prepare().await,
        }
    }

    /// Mostly small, and sometimes more than the pooler buffers.
    fn size(&mut self, large: usize) -> usize {
        let limit = if self.random.random_ratio(1, 30) { large } else { 20 };
        self.random.random_range(0..limit)
    }

    /// A statement as a Query, as the unnamed statement or, once prepared, by its name.
    fn request(&mut self, name: &str, sql: &str, values: [&str; 2]) -> Vec<Message> {
        match self.random.random_range(0..4) {
            0 => vec![query(
                &sql.replace("$1", &format!("'{}'", values[0])).replace("$2", &format!("'{}'", values[1])),
            )],
            2.. if self.has_prepared => vec![bind("", name, &values), execute("", 0), sync()],
            _ => vec![unnamed(sql, &values), sync()],
        }
    }

    fn insert(&mut self) -> (usize, usize, Vec<Message>) {
        let (number, size) = (self.book.write(self.tenant), self.size(400_000));
        (number, size, self.request("insert", INSERT, [&number.to_string(), &"x".repeat(size)]))
    }

    async fn prepare(&mut self) -> Result<(), Stop> {
        if !self.has_prepared {
            // Which of the two exists after a failure is not worth tracking.
            let request = [parse("insert", INSERT), parse("read", READ), sync()];
            self.exchange(&request).await.or(Err(Stop::Closed))?;
            self.has_prepared = true;
        }
        Ok(())
    }

    async fn write(&mut self) -> Result<(), Stop> {
        let (number, size, request) = self.insert();
        let answer = self.exchange(&request).await;
        self.settle(number, answer).map(|replies| self.check_entry(&replies, number, size))
    }

    async fn read(&mut self) -> Result<(), Stop> {
        let (mark, padding) = (self.random.random::<u64>().to_string(), self.size(40_000));
        let request = self.request("read", READ, [&mark, &padding.to_string()]);
        self.exchange(&request).await.map(|replies| self.check_orders(&replies, &mark, padding))
    }

    /// It goes to the replica, if there is one in service.
    async fn read_only_transaction(&mut self) -> Result<(), Stop> {
        self.run("begin read only").await?;
        self.read().await?;
        if self.run("select pg_is_in_recovery(); commit").await?.rows() == [["t"]] {
            self.book.count("read on the replica");
        }
        Ok(())
    }

    async fn read_latest_write(&mut self) -> Result<(), Stop> {
        let Some((owner, number)) = self.latest else { return Ok(()) };
        let rows = self.run(&format!("select n from entries where n = {number}")).await?.rows();
        let breach = match (rows.len(), owner == self.tenant) {
            (0, false) | (1, true) => return Ok(()),
            (0, true) => Breach::LostCommit,
            (_, true) => Breach::AppliedTwice,
            (_, false) => Breach::ForeignRow,
        };
        self.expect(false, breach, || format!("write {number} of tenant {owner} reads as {rows:?}"));
        Ok(())
    }

    /// A block, in which a service login may act for another tenant than its session's.
    async fn transaction(&mut self) -> Result<(), Stop> {
        let usual = self.tenant;
        self.run("begin").await?;
        if self.roams {
            let chosen = self.random.random_range(1..=2);
            self.run(&format!("set local app.tenant_id = '{chosen}'")).await?;
            self.tenant = chosen;
        }
        let outcome = self.finish_transaction().await;
        self.tenant = usual;
        outcome
    }

    async fn finish_transaction(&mut self) -> Result<(), Stop> {
        let (number, size, request) = self.insert();
        let replies = self.exchange(&request).await?;
        let from = Instant::now();
        self.check_entry(&replies, number, size);
        sleep(Duration::from_millis(self.random.random_range(0..30))).await;
        if self.random.random_ratio(1, 4) {
            let undone = self.book.write(self.tenant);
            self.run(&format!("savepoint s; insert into entries (n, size) values ({undone}, 0)")).await?;
            self.run("rollback to s").await?;
        }
        let to = Instant::now();
        self.read().await?;
        self.book.hold(Hold { tenant: self.tenant, from, to });
        if self.random.random_ratio(1, 5) {
            return self.run("rollback").await.map(drop);
        }
        let answer = self.run("commit").await;
        self.settle(number, answer).map(drop)
    }

    /// Several transactions in one write, with no wait between them.
    async fn pipeline(&mut self) -> Result<(), Stop> {
        let writes: Vec<_> = (0..self.random.random_range(2..6)).map(|_| self.insert()).collect();
        writes.iter().for_each(|(number, ..)| self.book.settle(*number, Fate::InDoubt));
        self.wire.send(&writes.iter().flat_map(|(.., request)| request.clone()).collect::<Vec<_>>()).await;
        for (number, size, request) in writes {
            let answer = self.receive(&request).await;
            match self.settle(number, answer) {
                Ok(replies) => self.check_entry(&replies, number, size),
                Err(Stop::Failed) => {}
                Err(Stop::Closed) => return Err(Stop::Closed),
            }
        }
        Ok(())
    }

    async fn change_settings(&mut self) -> Result<(), Stop> {
        if self.roams {
            let chosen = self.random.random_range(1..=2);
            self.run(&format!("set app.tenant_id = '{chosen}'")).await?;
            self.tenant = chosen;
        }
        let value = self.random.random::<u32>().to_string();
        self.run(&format!("set soak.mine = '{value}'")).await?;
        self.mine = value;
        Ok(())
    }

    /// Makes, by dynamic SQL, a setting and the tenant's rows in a table that shadows the real one.
    async fn litter(&mut self) -> Result<(), Stop> {
        let tenant = self.tenant;
        let sql =
            format!("set soak.litter = {tenant}; create temp table if not exists orders as table orders");
        let backwards: String = sql.chars().rev().collect();
        let littered = async {
            self.run(&format!("select conceal('{backwards}')")).await?;
            self.read().await?;
            if self.random.random_ratio(1, 4) {
                return Err(Stop::Closed);
            }
            self.run("discard temp").await
        };
        littered.await.map(drop).or(Err(Stop::Closed))
    }

    /// The cancel may find the write queued, running or over. The next statement must not feel it.
    async fn cancel_a_write(&mut self) -> Result<(), Stop> {
        let number = self.book.write(self.tenant);
        let request =
            [query(&format!("insert into entries (n, size) select {number}, 0 from pg_sleep(0.01)"))];
        self.wire.send(&request).await;
        sleep(Duration::from_millis(self.random.random_range(0..25))).await;
        self.cancelling = true;
        self.wire.cancel().await;
        self.book.count("fault: cancel sent");
        let answer = self.receive(&request).await;
        self.settle(number, answer).map(drop)
    }

    async fn copy(&mut self) -> Result<(), Stop> {
        let replies = self.run("copy (select tenant_id from orders) to stdout").await?;
        let lines: Vec<_> = replies.0.iter().filter(|reply| reply.tag == 'd').collect();
        let is_own = lines.iter().all(|line| line.body == format!("{}\n", self.tenant).as_bytes());
        self.expect(is_own, Breach::ForeignRow, || format!("COPY gave {replies:?}"));
        self.expect(!lines.is_empty(), Breach::WrongReply, || format!("COPY gave {replies:?}"));
        Ok(())
    }

    /// Keeps a server for a few statements, and then frees it or leaves.
    async fn pin(&mut self) -> Result<(), Stop> {
        let pinned = async {
            self.run(&format!("select pg_advisory_lock_shared({})", self.tenant)).await?;
            self.write().await?;
            self.read().await?;
            if self.random.random() {
                return Err(Stop::Closed);
            }
            self.run("discard temp; select pg_advisory_unlock_all()").await
        };
        pinned.await.map(drop).or(Err(Stop::Closed))
    }

    /// Leaves with a write that has no Sync, and so must never be committed.
    async fn vanish(&mut self) -> Result<(), Stop> {
        let number = self.book.write(self.tenant).to_string();
        let mut request = vec![unnamed(INSERT, &[&number, ""]), flush()];
        if self.random.random() {
            request.push(unnamed("select pg_sleep(0.5)", &[]));
        }
        self.wire.send(&request).await;
        sleep(Duration::from_millis(self.random.random_range(0..30))).await;
        self.book.count("fault: client vanished in a batch");
        Err(Stop::Closed)
    }
}
