//! The faults that come from outside a client.

use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use rustix::process::Signal;
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::cable::Harm;
use super::rig::{DESCRIPTORS, Rig, SERVERS, TENANT_SERVERS};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillBackend,
    Crash,
    Restart,
    HarmClients,
    HarmServers,
    Reload,
    BadReload,
    Reconnect,
    Pause,
    ExhaustDescriptors,
    Silence,
    Promote,
    EditCatalog,
    Hog,
}

/// One round. The faults that stop all work are the rare ones, so that most of the time has traffic.
pub fn deck() -> Vec<Fault> {
    use Fault::*;
    let rare = [Crash, Restart, BadReload, Reconnect, Pause, ExhaustDescriptors, Promote, Hog];
    [
        &rare[..],
        &[Silence; 2],
        &[EditCatalog; 2],
        &[Reload; 3],
        &[KillBackend; 6],
        &[HarmClients; 8],
        &[HarmServers; 8],
    ]
    .concat()
}

fn up_to(milliseconds: u64, random: &mut StdRng) -> Duration {
    Duration::from_millis(random.random_range(0..milliseconds))
}

impl Rig {
    pub async fn inflict(&self, fault: Fault, random: &mut StdRng) {
        match fault {
            Fault::KillBackend => self.kill_backends(random.random_range(1..=SERVERS)).await,
            Fault::Crash => self.servers.db().cluster.crash().await,
            Fault::Restart => self.servers.db().cluster.stop().await,
            Fault::HarmClients | Fault::HarmServers | Fault::Silence => return self.harm(fault, random),
            Fault::Reload => self.reload(random),
            Fault::BadReload => {
                self.pooler.write_config("[databases.app");
                self.pooler.signal(Signal::HUP);
            }
            Fault::Reconnect => drop(self.console.lock().await.rows("RECONNECT").await),
            Fault::Pause => {
                self.pooler.signal(Signal::USR1);
                sleep(up_to(300, random)).await;
                self.resume().await;
            }
            Fault::ExhaustDescriptors => self.exhaust_descriptors(random).await,
            Fault::Promote => self.servers.promote().await,
            Fault::EditCatalog => {
                let settings = format!("jsonb_build_object('soak.edition', '{}')", random.random::<u32>());
                self.servers.edit_catalog(&format!("update tenants set settings = {settings}")).await;
            }
            Fault::Hog => self.hog().await,
        }
        if matches!(fault, Fault::Crash | Fault::Restart) {
            sleep(up_to(300, random)).await;
            self.servers.db().cluster.start().await;
        }
        self.book.count(format!("fault: {fault:?}"));
    }

    /// A signal is acted on some time after it is sent, and RESUME must not overtake it.
    async fn resume(&self) {
        let mut console = self.console.lock().await;
        let paused = async || console.query("SHOW DATABASES").await.column("paused").contains(&"1".into());
        crate::support::eventually("the pooler is paused", paused).await;
        console.rows("RESUME").await;
    }

    async fn kill_backends(&self, count: usize) {
        let victims =
            format!("select pid from pg_stat_activity where usename = 'app' order by random() limit {count}");
        self.servers.db().run(&format!("select pg_terminate_backend(pid) from ({victims}) victims")).await;
    }

    fn harm(&self, fault: Fault, random: &mut StdRng) {
        let cable = match (fault, &self.servers.full) {
            (Fault::HarmClients, _) => &self.front,
            (_, Some(full)) if random.random_ratio(1, 4) => &full.to_replica,
            _ => self.servers.to_primary(),
        };
        if matches!(fault, Fault::Silence) {
            return cable.harm(random.random::<u32>() as usize, random.random_range(0..1500), Harm::Silence);
        }
        for _ in 0..2 {
            let harm = if random.random() { Harm::Cut } else { Harm::Stall(up_to(400, random)) };
            let reach = if random.random_ratio(1, 5) { 100_000 } else { 1500 };
            cable.harm(random.random::<u32>() as usize, random.random_range(0..reach), harm);
        }
    }

    /// Moves the caps, never above those that the audit checks, and changes how statements are prepared.
    fn reload(&self, random: &mut StdRng) {
        let (less, each_less) = (random.random_ratio(1, 4), random.random_ratio(1, 4));
        let (unnamed, statements) = (random.random::<bool>(), [2, 1000][random.random_range(0..2)]);
        let setup = self
            .setup
            .clone()
            .top(&format!("prepare_unnamed = {unnamed}\nmax_prepared_statements = {statements}"));
        self.pooler.write_config(&self.config(
            setup,
            SERVERS - usize::from(less),
            TENANT_SERVERS - usize::from(each_less),
        ));
        self.pooler.signal(Signal::HUP);
    }

    /// Fills the pooler's descriptors with silent connections, at a moment when it needs new servers.
    async fn exhaust_descriptors(&self, random: &mut StdRng) {
        let mut silent = Vec::new();
        for _ in 0..DESCRIPTORS + 20 {
            silent.push(TcpStream::connect(("127.0.0.1", self.pooler.port)).await.unwrap());
        }
        self.kill_backends(2).await;
        sleep(Duration::from_millis(200) + up_to(600, random)).await;
    }
}
