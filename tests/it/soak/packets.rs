//! Real packet loss. These tests change the firewall, so they run only in a network namespace of their own.

use std::process::Command;

use crate::caps::{COUNT, holding};
use crate::support::message::query;
use crate::support::*;

/// Drops the packets on loopback that match a rule, until it is dropped itself.
struct Loss(Vec<String>);

impl Loss {
    fn of(rule: &str) -> Loss {
        let is_private = std::fs::read_link("/proc/self/ns/net").unwrap().into_os_string()
            == std::env::var_os("LANDLORD_TEST_NAMESPACE").unwrap_or_default();
        assert!(is_private, "run this by `make check-packet-loss`");
        let loss = Loss(format!("INPUT -i lo -p tcp {rule} -j DROP").split(' ').map(str::to_owned).collect());
        assert!(loss.iptables("-A"), "iptables failed");
        loss
    }

    fn iptables(&self, action: &str) -> bool {
        Command::new("iptables").arg(action).args(&self.0).status().is_ok_and(|status| status.success())
    }
}

impl Drop for Loss {
    fn drop(&mut self) {
        self.iptables("-D");
    }
}

#[tokio::test]
#[ignore = "needs root: make check-packet-loss"]
async fn every_promise_holds_while_packets_are_lost() {
    let _loss = Loss::of(&format!(
        "-m statistic --mode random --probability {}",
        super::option::<f64>("SOAK_LOSS", "0.01")
    ));
    super::soak().await;
}

/// With no new connection to ask on and both clients still there, only TCP's own timers can end these.
#[tokio::test]
#[ignore = "needs root: make check-packet-loss"]
async fn connections_to_a_host_that_has_vanished_end_by_themselves() {
    let db = Database::on(&Cluster::new().await).await;
    let pooler = Setup::new(&db).size(4).start().await;
    let (mut sending, mut idle) = (holding(&pooler, "alice").await, holding(&pooler, "bob").await);
    let loss = Loss::of(&format!("--dport {}", db.cluster.port));
    sending.send(&[query(COUNT)]).await;
    for client in [&mut sending, &mut idle] {
        assert_eq!(client.until_closed().await.error().unwrap().code, "08006");
    }
    drop(loss);
    assert_eq!(pooler.wire("carol").await.value(COUNT).await, "30");
}
