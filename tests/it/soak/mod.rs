//! Tenants write numbered rows and check every reply, while faults rain on the pooler. See docs/testing.md.

mod book;
mod cable;
mod client;
mod faults;
mod packets;
mod quiet;
mod rig;
mod topology;
mod work;

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::book::Breach;
use self::cable::Rewrites;
use self::rig::Rig;
use self::topology::Topology;
use self::work::{Application, LOGINS};
use crate::support::message::{bind, execute, parse, sync};
use crate::support::{Cluster, Database, Setup, eventually};

const CLIENTS: usize = 12;
/// A shorter run ends while buffers and the allocator's pages are still filling, so its memory says nothing.
const WARM: Duration = Duration::from_secs(300);
/// How far the last quarter's usual memory may lie above the second's.
const MEMORY_SLACK_KIB: usize = 4 * 1024;

fn option<T: FromStr>(name: &str, default: &str) -> T {
    let text = std::env::var(name).unwrap_or(default.into());
    text.parse().unwrap_or_else(|_| panic!("{name}={text} is not valid; the default is {default}"))
}

fn binary() -> PathBuf {
    let path: PathBuf = option("SOAK_BIN", env!("CARGO_BIN_EXE_landlord"));
    path.canonicalize().unwrap_or_else(|error| panic!("SOAK_BIN={}: {error}", path.display()))
}

/// The clients at work.
struct Traffic {
    application: Application,
    tasks: JoinSet<()>,
}

impl Traffic {
    fn start(rig: &Rig, random: &mut StdRng) -> Traffic {
        let pause = Duration::from_millis(option("SOAK_PAUSE_MS", "20"));
        let authority = rig.servers.full.as_ref().map(|full| full.authority.clone());
        let application = Application {
            port: rig.front.port,
            authority,
            pause,
            book: rig.book.clone(),
            done: Default::default(),
        };
        let logins = LOGINS.into_iter().cycle().take(CLIENTS);
        let tasks = logins.map(|login| application.clone().run(login, StdRng::from_rng(random))).collect();
        Traffic { application, tasks }
    }

    async fn stop(self) {
        self.application.done.store(true, Ordering::Relaxed);
        self.tasks.join_all().await;
    }
}

/// Plays whole rounds of faults until the time is up or a promise is broken. Returns the memory after each fault.
async fn storm(rig: &Rig, length: Duration, random: &mut StdRng) -> Vec<usize> {
    let (end, mut memory) = (Instant::now() + length, Vec::new());
    while memory.is_empty() || Instant::now() < end && rig.book.breaches().is_empty() {
        let mut deck = faults::deck();
        deck.shuffle(random);
        for fault in deck {
            sleep(Duration::from_millis(random.random_range(0..400))).await;
            rig.inflict(fault, random).await;
            memory.push(rig.pooler.memory_kib());
        }
    }
    memory
}

fn median(samples: &[usize]) -> usize {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted[sorted.len() / 2]
}

fn report(rig: &Rig, memory: &[usize]) {
    for (what, count) in rig.book.counts() {
        println!("{count:>9}  {what}");
    }
    let tenths: Vec<_> = memory.chunks(memory.len().div_ceil(10)).map(median).collect();
    println!("memory in KiB, by tenths of the run: {tenths:?}, at most {}", memory.iter().max().unwrap());
    let peaks = [1, 2, 3].map(|tenant| rig.book.peak(Some(tenant)));
    println!("servers held at once: {peaks:?} by each tenant, {} by all", rig.book.peak(None));
}

#[tokio::test]
async fn every_promise_holds_under_faults() {
    soak().await;
}

async fn soak() {
    let (seed, seconds) = (option("SOAK_SEED", "1"), option("SOAK_SECONDS", "5"));
    let (mut random, began) = (StdRng::seed_from_u64(seed), Instant::now());
    let db = Database::on(&Cluster::new().await).await;
    let setup =
        Setup::new(&db).top(&format!("workers = {}", option::<u8>("SOAK_WORKERS", "2"))).sealed().await;
    let book = Arc::default();
    let rig = Rig::start(Topology::full(&db, &book).await, setup, &binary(), book).await;
    rig.add_quiet_tenant().await;
    let mut sleeper = rig.pooler.wire("bob").await;
    sleeper.rows("set soak.mine = 'kept'").await;
    let count = "select count(*), current_setting('soak.mine') from orders";
    sleeper.exchange(&[parse("count", count), sync()]).await.rows();

    let (traffic, done) = (Traffic::start(&rig, &mut random), AtomicBool::new(false));
    let faults = async {
        eventually("the replica serves", async || rig.book.counts().contains_key("read on the replica"))
            .await;
        let memory = storm(&rig, Duration::from_secs(seconds), &mut random).await;
        done.store(true, Ordering::Relaxed);
        traffic.stop().await;
        memory
    };
    let (memory, ()) = tokio::join!(faults, rig.be_quiet_tenant(&done));
    rig.calm().await;
    let awake = sleeper.exchange(&[bind("", "count", &[]), execute("", 0), sync()]).await;
    drop(sleeper);
    rig.check_for_leaks().await;
    rig.check_caps();
    rig.book.audit(&rig.servers.db()).await;

    println!("seed {seed}, {} s", began.elapsed().as_secs());
    report(&rig, &memory);
    let breaches = rig.book.breaches();
    assert!(breaches.is_empty(), "{} breaches: {:#?}", breaches.len(), &breaches[..breaches.len().min(10)]);
    assert_eq!(awake.rows(), [["20", "kept"]], "the client that slept through it all");
    if Duration::from_secs(seconds) >= WARM {
        let quarters: Vec<_> = memory.chunks(memory.len().div_ceil(4)).map(median).collect();
        assert!(quarters[3] <= quarters[1] + MEMORY_SLACK_KIB, "memory grew: {quarters:?} KiB");
    }
    for work in ["write: Acknowledged, stored", "login: TLS", "quiet tenant served"] {
        assert!(rig.book.counts().contains_key(work), "there was no {work:?}");
    }
    assert!(
        !rig.pooler.log().contains("cannot use the server"),
        "a passing fault was taken for a lasting one"
    );
    assert!(rig.pooler.log().contains("cannot accept clients"), "the descriptors never ran out");
}

/// With one server and no TLS, so that the cable can rewrite what passes.
async fn plain_rig(rewrites: Rewrites) -> Rig {
    let (db, book) = (Database::new().await, Arc::default());
    Rig::start(Topology::plain(&db, rewrites, &book).await, Setup::new(&db), &binary(), book).await
}

/// Runs the same clients, with no fault but these changes to what the pooler sends, until they notice `breach`.
async fn sabotage(rewrites: Rewrites, breach: Breach) {
    let rig = plain_rig(rewrites).await;
    let traffic = Traffic::start(&rig, &mut StdRng::seed_from_u64(1));
    let noticed = async || rig.book.breaches().iter().any(|found| found.0 == breach);
    eventually(&format!("the clients notice a {breach:?}"), noticed).await;
    traffic.stop().await;
}

#[tokio::test]
async fn without_the_reset_the_soak_finds_a_foreign_setting() {
    sabotage(&[("RESET ALL", "CLOSE ALL")], Breach::ForeignState).await;
}

#[tokio::test]
async fn without_the_context_the_soak_finds_a_foreign_row() {
    sabotage(&[("app.tenant_id", "app.unrelated")], Breach::ForeignRow).await;
}

#[tokio::test]
async fn without_commits_the_soak_finds_a_lost_write() {
    sabotage(&[("commit\0", "abort \0")], Breach::LostCommit).await;
}

#[tokio::test]
async fn with_wider_caps_the_soak_finds_them_exceeded() {
    let rig = plain_rig(&[]).await;
    rig.pooler.reload(&rig.config(rig.setup.clone(), CLIENTS, CLIENTS)).await;
    let traffic = Traffic::start(&rig, &mut StdRng::seed_from_u64(1));
    eventually("the audit notices", async || {
        rig.check_caps();
        rig.book.breaches().iter().any(|found| found.0 == Breach::CapExceeded)
    })
    .await;
    traffic.stop().await;
}
