//! The container image and the files in docker/.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

fn shipped(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("docker").join(name)
}

/// Podman with a store of its own. Dropping it removes the container, and so frees the port.
struct Podman(TempDir);

impl Podman {
    const NAME: &str = "landlord";

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("podman");
        for (option, folder) in [("--root", "store"), ("--runroot", "run"), ("--tmpdir", "tmp")] {
            command.arg(option).arg(self.0.path().join(folder));
        }
        command.args([
            "--storage-driver=vfs",
            "--runtime=runc",
            "--cgroup-manager=cgroupfs",
            "--events-backend=none",
        ]);
        command.args(arguments);
        command
    }

    async fn run(&self, arguments: &[&str]) -> String {
        run(&mut self.command(arguments)).await.success().trim().to_owned()
    }

    /// Builds the Dockerfile's last stage around the binary under test, which needs no registry.
    async fn build(&self) {
        let rootfs = self.0.path().join("rootfs");
        run(Command::new(shipped("make-rootfs")).arg(env!("CARGO_BIN_EXE_landlord")).arg(&rootfs))
            .await
            .success();
        let (context, folder) = (format!("rootfs={}", rootfs.display()), shipped("").display().to_string());
        let options = ["build", "--format=docker", "--pull-never", "--build-context", &context];
        self.run(&[&options[..], &["--tag", Self::NAME, &folder]].concat()).await;
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        let _ = self.command(&["rm", "--force", "--time=0", "--ignore", Self::NAME]).output();
    }
}

#[tokio::test]
#[ignore = "needs the right to run containers; `make check-image` and CI run it"]
async fn the_image_pools_queries_without_root_and_from_variables_alone() {
    let (db, podman, port) = (Database::new().await, Podman(TempDir::new().unwrap()), free_port());
    podman.build().await;
    let mut start =
        podman.command(&["run", "--detach", "--name", Podman::NAME, "--network=host", "--pull=never"]);
    start.args(["--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024", "--read-only", "--cap-drop=ALL"]);
    for variable in [
        // By name, to show that the image can resolve one.
        format!("LANDLORD_DATABASE_URL={}", db.url("app").replace("127.0.0.1", "localhost")),
        format!("LANDLORD_PASSWORD={PASSWORD}"),
        format!("LANDLORD__LISTEN=127.0.0.1:{port}"),
        "LANDLORD_TENANTS=acme=1,globex=2".to_owned(),
    ] {
        start.args(["--env", &variable]);
    }
    run(start.arg(Podman::NAME)).await.success();
    let is_healthy =
        async || run(&mut podman.command(&["healthcheck", "run", Podman::NAME])).await.code == Some(0);
    eventually("the health check passes", is_healthy).await;

    for (user, id) in [("web.acme", "1"), ("web.globex", "2")] {
        let mut client = Startup::new(port, user).database(&db.name).connect().await.unwrap();
        assert_eq!(client.value("select distinct tenant_id from orders").await, id);
    }
    assert_eq!(podman.run(&["inspect", "--format={{.Config.User}}", Podman::NAME]).await, "65532:65532");
    podman.run(&["stop", "--time=30", Podman::NAME]).await;
    assert_eq!(podman.run(&["inspect", "--format={{.State.ExitCode}}", Podman::NAME]).await, "0");
}

#[tokio::test]
async fn the_compose_files_variables_and_schema_keep_two_tenants_apart() {
    let (db, folder) = (Database::empty().await, TempDir::new().unwrap());
    let schema = std::fs::read_to_string(shipped("sample.sql")).unwrap();
    // The test cluster has this role already.
    db.run(&schema.replace("CREATE ROLE", "-- CREATE ROLE")).await;

    let compose = std::fs::read_to_string(shipped("compose.yaml")).unwrap();
    let pairs = compose.lines().filter_map(|line| line.trim().split_once(": "));
    let variables = pairs.filter(|(name, _)| name.starts_with("LANDLORD_"));
    let (port, mut serve) = (free_port(), landlord());
    serve
        .arg("serve")
        .current_dir(&folder)
        .envs(variables.map(|(name, value)| (name, value.trim_matches('"'))));
    serve.env("LANDLORD_DATABASE_URL", db.url("app")).env("LANDLORD__LISTEN", format!("127.0.0.1:{port}"));
    serve.env("LANDLORD__HTTP__LISTEN", format!("127.0.0.1:{}", free_port()));
    let _pooler = spawn_until_listening(&mut serve, port).await;

    for tenant in ["acme", "globex"] {
        let login = Startup::new(port, &format!("web.{tenant}")).database(&db.name).password("web-password");
        let note = login.connect().await.unwrap().value("select body from notes").await;
        assert_eq!(note, format!("a note of {tenant}"));
    }
}
