//! Runs docs/migrating-a-table.md, block by block, while the application keeps working.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use super::*;

const GUIDE: &str = include_str!("../../../docs/migrating-a-table.md");

/// The statements of each `sql` block. A blank line parts those that must not share a transaction.
fn blocks() -> Vec<Vec<&'static str>> {
    let blocks = GUIDE.split("```sql").skip(1).map(|rest| rest.split("```").next().unwrap());
    blocks.map(|block| block.split(";\n\n").collect()).collect()
}

#[tokio::test]
async fn the_guide_takes_a_table_to_multi_tenant_under_load() {
    let db = Database::empty().await;
    db.run("grant create on schema public to migrator").await;
    let (owner, blocks) = (db.client("migrator").await, blocks());
    owner.run(&blocks[0].join(";")).await;
    owner.run("insert into invoices (number) select 'old-' || n from generate_series(1, 12000) n").await;
    let key = key_line("seal_key", KEY);
    install(&db, &key, &[]).await.success();
    let pooler = Setup::new(&db).database(&key).start().await;

    let (done, written) = (AtomicBool::new(false), AtomicU32::new(0));
    let application = async {
        let mut alice = pooler.wire("alice").await;
        while !done.load(Ordering::Relaxed) {
            let n = written.load(Ordering::Relaxed) + 1;
            alice.rows(&format!("insert into invoices (number) values ('new-{n}')")).await;
            assert_eq!(alice.value("select count(*) from invoices").await, (12000 + n).to_string());
            written.store(n, Ordering::Relaxed);
        }
    };
    let migration = async {
        for statement in blocks[1..].concat() {
            owner.run(statement).await;
            let before = written.load(Ordering::Relaxed);
            eventually("the application works", async || written.load(Ordering::Relaxed) > before).await;
        }
        done.store(true, Ordering::Relaxed);
    };
    tokio::join!(application, migration);

    let mut bob = pooler.wire("bob").await;
    bob.rows("insert into invoices (number) values ('old-1')").await;
    assert_eq!(bob.rows("select tenant_id, number from invoices").await, [["2", "old-1"]]);
    let report = pooler.command(&["check"]).await.success();
    assert!(report.contains("tenant tables: 1"), "{report}");
}
