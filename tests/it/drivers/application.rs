//! An application's folder, with a sealed, guarded and empty database behind a pool of two.

use std::env;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use super::{PROGRAMS, beside_a_busy_tenant, page};
use crate::support::*;

pub struct Application {
    pub db: Database,
    pub pooler: Pooler,
    /// Where the page's `COPY_URL` and `DEVELOPMENT_URL` lead. It exists only once a test has created it.
    pub second: Database,
}

impl Application {
    pub async fn new() -> Application {
        Application::on(Database::empty().await).await
    }

    pub async fn on(db: Database) -> Application {
        db.run(&format!("alter database {} owner to migrator", db.name)).await;
        let setup = Setup::new(&db).database(&format!("seal_key = \"{}\"", "5e".repeat(32))).more(&format!(
            "[databases.app.maintenance]\nrole = \"migrator\"\nrole_password = \"{PASSWORD}\"\n\
             [users.deploy]\npassword = \"{PASSWORD}\"\nmaintenance = true"
        ));
        let mut pooler = Pooler::prepare(&setup.text());
        // Only a superuser adds the guard.
        for role in ["migrator", "postgres"] {
            pooler.command(&["install", "--database", "app", "--url", &db.url(role)]).await.success();
        }
        pooler.serve().await;
        let second = Database { cluster: db.cluster.clone(), name: format!("{}_second", db.name) };
        let application = Application { db, pooler, second };
        application.follow("Logins and grants").await;
        application
    }

    /// Copies a folder of tests/drivers to where commands run, since the tools write beside their input.
    pub async fn with(self, folder: &str) -> Application {
        let programs = Path::new(PROGRAMS);
        let mut copy = Command::new("cp");
        copy.arg("-R").arg(programs.join(folder).join(".")).arg(programs.join("package.json"));
        run(copy.arg(self.pooler.dir())).await.success();
        symlink(programs.join("node_modules"), self.pooler.dir().join("node_modules")).unwrap();
        self
    }

    /// Runs the shell and SQL blocks under a heading of docs/frameworks.md, and returns their output.
    pub async fn follow(&self, heading: &str) -> String {
        let mut outputs = Vec::new();
        for block in page::blocks().into_iter().filter(|block| block.heading == heading) {
            match block.language {
                "sh" => outputs.push(self.shell(block.code).await.success()),
                "sql" => outputs.push(self.migrate(block.code).await),
                _ => {}
            }
        }
        assert!(!outputs.is_empty(), "the page has nothing to run under {heading}");
        outputs.concat()
    }

    /// Runs a psql script as the tables' owner, through the pooler.
    pub async fn migrate(&self, script: &str) -> String {
        std::fs::write(self.pooler.dir().join("script.sql"), script).unwrap();
        self.shell(r#"psql -Xq -v ON_ERROR_STOP=1 -f script.sql "$MIGRATION_URL""#).await.success()
    }

    /// Runs commands with the variables that the page names.
    pub async fn shell(&self, commands: &str) -> Outcome {
        let programs = [Path::new(env!("CARGO_BIN_EXE_landlord")), &pg_tool("psql")]
            .map(|program| program.parent().unwrap().display().to_string());
        let second_url = self.second.url("migrator");
        let mut shell = Command::new("sh");
        shell.args(["-ec", commands]).current_dir(self.pooler.dir()).envs([
            ("PATH", format!("{}:{}", programs.join(":"), env::var("PATH").unwrap())),
            ("DATABASE_URL", self.pooler.url("web")),
            ("MIGRATION_URL", self.pooler.url("deploy")),
            ("TENANT_URL", self.pooler.url("web.acme")),
            ("TEMPLATE_URL", self.db.cluster.url("postgres", "template1")),
            ("DEVELOPMENT_URL", second_url.clone()),
            ("COPY_URL", second_url),
            ("GOPATH", env::var("PGX_GOPATH").unwrap_or_else(|_| "/usr/share/gocode".into())),
            ("GO111MODULE", "off".into()),
            // Prisma and npm would ask the network for their newest version.
            ("CHECKPOINT_DISABLE", "1".into()),
            ("npm_config_offline", "true".into()),
            ("npm_config_update_notifier", "false".into()),
        ]);
        beside_a_busy_tenant(&self.pooler, "landlord.tenant_id() = '3'", run(&mut shell)).await
    }

    /// Every program gives an invoice, as its total, the id of the tenant that it is meant for.
    pub async fn expect_invoices_for_each_tenant(&self, count: usize) {
        let found =
            self.db.rows("select total, tenant_id, count(*) from invoices group by 1, 2 order by 1").await;
        let count = count.to_string();
        assert_eq!(found, [["1", "1", &count], ["2", "2", &count]]);
    }
}
