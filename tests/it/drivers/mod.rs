//! Real drivers with their default settings, through a pool of two beside a busy second tenant.
//!
//! The programs in tests/drivers check what they read. Here we check what they wrote, and as whom.

mod application;
mod frameworks;
mod page;

use std::env;
use std::ffi::OsStr;
use std::pin::pin;
use std::process::Command;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{SinkExt, TryStreamExt};
use tokio_postgres::IsolationLevel;

use crate::support::*;

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/drivers");

/// Runs `work` while two clients of the third tenant keep taking the servers. For them, `check` must be true.
async fn beside_a_busy_tenant<T>(pooler: &Pooler, check: &str, work: impl Future<Output = T>) -> T {
    let check = format!("select ({check}), current_setting('work_mem')");
    let neighbour = async |mut carol: Wire| loop {
        carol.rows("begin").await;
        assert_eq!(carol.rows(&check).await, [["t", "4MB"]]);
        tokio::time::sleep(Duration::from_millis(2)).await;
        carol.rows("commit").await;
    };
    let (first, second) = (pooler.wire("carol").await, pooler.wire("carol").await);
    tokio::select! {
        result = work => result,
        never = neighbour(first) => never,
        never = neighbour(second) => never,
    }
}

struct Matrix {
    db: Database,
    pooler: Pooler,
}

impl Matrix {
    async fn new() -> Matrix {
        let db = Database::new().await;
        Matrix { pooler: Setup::new(&db).start().await, db }
    }

    async fn beside_a_busy_tenant<T>(&self, work: impl Future<Output = T>) -> T {
        beside_a_busy_tenant(&self.pooler, "select count(*) = 30 and min(tenant_id) = 3 from orders", work)
            .await
    }

    /// The output of a program that logs in as `user` by libpq's environment variables.
    async fn run(&self, user: &str, program: impl AsRef<OsStr>, arguments: &[&str]) -> String {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(PROGRAMS).env("PYTHONDONTWRITEBYTECODE", "1");
        command.envs([
            ("PGHOST", "127.0.0.1"),
            ("PGPORT", &self.pooler.port.to_string()),
            ("PGDATABASE", "app"),
        ]);
        command.envs([("PGUSER", user), ("PGPASSWORD", PASSWORD)]);
        self.beside_a_busy_tenant(run(&mut command)).await.success()
    }

    async fn expect_notes_by_acme(&self, count: usize) {
        let notes = self.db.rows("select tenant, count(*) from notes group by 1").await;
        assert_eq!(notes, [["1", &count.to_string()]]);
    }
}

fn python() -> String {
    let python = format!("{PROGRAMS}/.venv/bin/python");
    assert!(std::fs::exists(&python).unwrap(), "the drivers are not installed: run `make drivers`");
    python
}

/// Runs a program as alice, which must leave this many notes.
async fn passes(program: impl AsRef<OsStr>, arguments: &[&str], notes: usize) -> String {
    let matrix = Matrix::new().await;
    let output = matrix.run("alice", program, arguments).await;
    matrix.expect_notes_by_acme(notes).await;
    output
}

/// Runs a program as the service login, which must leave 20 notes for each of its two tenants.
async fn passes_as_a_service(program: impl AsRef<OsStr>, script: &str) {
    let matrix = Matrix::new().await;
    matrix.run("web", program, &[script]).await;
    let notes = matrix.db.rows("select n, tenant, count(*) from notes group by 1, 2 order by 1").await;
    assert_eq!(notes, [["1", "1", "20"], ["2", "2", "20"]]);
}

#[tokio::test]
async fn psql_works() {
    let output = passes(pg_tool("psql"), &["-XqAt", "-f", "psql.sql"], 3).await;
    let expected = "10|1|Europe/Paris\n42501\n8\n9\n10\n10\ntenant_id|bigint\npublic|orders|table|migrator\n";
    assert_eq!(output, expected);
}

#[tokio::test]
async fn pgbench_works_in_every_query_mode() {
    for mode in ["simple", "extended", "prepared"] {
        // A thread for each client: pgbench blocks its thread while it prepares.
        let arguments = ["-n", "-f", "pgbench.sql", "-M", mode, "-c", "4", "-j", "4", "-t", "25"];
        passes(pg_tool("pgbench"), &arguments, 100).await;
    }
}

#[tokio::test]
async fn pg_dump_dumps_the_schema_and_one_tenants_rows() {
    let dump = Matrix::new().await.run("alice", pg_tool("pg_dump"), &["--enable-row-security"]).await;
    assert!(
        dump.contains("CREATE POLICY own_rows") && dump.contains("CREATE FUNCTION public.conceal"),
        "{dump}"
    );
    let rows: Vec<&str> = dump.lines().filter(|line| line.ends_with("\twidget")).collect();
    assert_eq!(rows.len(), 10);
    assert!(rows.iter().all(|row| row.starts_with("1\t")), "{rows:?}");
}

#[tokio::test]
async fn tokio_postgres_works() {
    let matrix = Matrix::new().await;
    let mut client = matrix.pooler.client("alice").await;
    let work = async {
        let own = client.prepare("select count(*), min(tenant_id) from orders where id > $1").await?;
        let (shared, own) = (&client, &own);
        let pipelined = try_join_all((0..10).map(|n: i32| async move { shared.query_one(own, &[&n]).await }));
        let seen: Vec<(i64, i64)> = pipelined.await?.iter().map(|row| (row.get(0), row.get(1))).collect();
        assert_eq!(seen, (0..10).map(|n| (10 - n, 1)).collect::<Vec<_>>());
        assert_eq!(sqlstate(client.execute("insert into orders values ($1, 99)", &[&2_i64]).await), "42501");

        let transaction =
            client.build_transaction().isolation_level(IsolationLevel::Serializable).start().await?;
        let portal = transaction.bind("select id from orders", &[]).await?;
        assert_eq!(transaction.query_portal(&portal, 7).await?.len(), 7);
        transaction.execute("insert into notes values ($1)", &[&1]).await?;
        assert_eq!(transaction.query_portal(&portal, 7).await?.len(), 3);
        transaction.commit().await?;

        let mut sink = pin!(client.copy_in("copy notes (n) from stdin").await?);
        sink.send(&b"2\n3\n"[..]).await?;
        assert_eq!(sink.finish().await?, 2);
        client.copy_out("copy orders (tenant_id) to stdout").await?.try_collect::<Vec<_>>().await
    };
    let copied = matrix.beside_a_busy_tenant(within("the driver", work)).await.unwrap();
    assert_eq!(copied.concat(), b"1\n".repeat(10));
    matrix.expect_notes_by_acme(3).await;
}

#[tokio::test]
async fn psycopg_works() {
    passes(python(), &["with_psycopg.py"], 4).await;
}

#[tokio::test]
async fn asyncpg_works() {
    passes(python(), &["with_asyncpg.py"], 4).await;
}

#[tokio::test]
async fn sqlalchemy_works() {
    passes(python(), &["with_sqlalchemy.py"], 24).await;
}

#[tokio::test]
async fn django_works_with_its_migrations() {
    passes(python(), &["with_django.py"], 1).await;
}

#[tokio::test]
async fn node_postgres_works() {
    passes("node", &["with_node_postgres.js"], 1).await;
}

#[tokio::test]
async fn postgres_js_works() {
    passes("node", &["with_postgres_js.js"], 4).await;
}

#[tokio::test]
async fn pgjdbc_works() {
    let jar = env::var("JDBC_JAR").unwrap_or_else(|_| "/usr/share/java/postgresql.jar".into());
    passes("java", &["-cp", &jar, "WithJdbc.java"], 302).await;
}

#[tokio::test]
async fn php_pdo_works() {
    passes("php", &["with_pdo.php"], 2).await;
}

#[tokio::test]
async fn sqlalchemy_serves_many_tenants_from_one_engine() {
    passes_as_a_service(python(), "service_sqlalchemy.py").await;
}

#[tokio::test]
async fn node_postgres_serves_many_tenants_from_one_pool() {
    passes_as_a_service("node", "service_node_postgres.js").await;
}
