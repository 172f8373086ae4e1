//! `[pgbouncer]`: listening, client limits and TLS.

use std::net::IpAddr;

use super::ini::Timeout;
use super::{Import, ImportError};
use crate::config::SslMode;

const DEFAULT_PORT: u32 = 6432;

impl Import<'_> {
    pub(super) fn globals(&mut self) -> Result<(), ImportError> {
        let globals = &self.ini.globals;
        let tls_mode = globals.choice("client_tls_sslmode")?.unwrap_or(SslMode::Disable);
        if self.listen()? && tls_mode.allows_plaintext() {
            self.draft.key("allow_plaintext", true, "PgBouncer let clients from other hosts in without TLS");
        }
        self.unix_socket();
        if globals.count("so_reuseport")?.is_some() {
            self.draft.key("reuse_port", true, "so_reuseport");
        }
        if let Some(count) = globals.count("max_client_conn")? {
            self.draft.key("max_clients", count, "max_client_conn");
        }
        match globals.seconds("client_login_timeout")? {
            Some(Timeout::Off) => globals.remark("client_login_timeout", "logins always time out"),
            Some(time) => self.draft.key("login_timeout", time, "client_login_timeout"),
            None => {}
        }
        if let Some(time) = globals.seconds("client_idle_timeout")? {
            self.draft.key("client_idle_timeout", time, "");
        }
        self.tls(tls_mode)
    }

    /// Returns whether other hosts can connect.
    fn listen(&mut self) -> Result<bool, ImportError> {
        let globals = &self.ini.globals;
        let port = globals.count("listen_port")?.unwrap_or(DEFAULT_PORT);
        let mut hosts = globals.list("listen_addr");
        if hosts.is_empty() {
            self.remarks
                .push("listen_addr is unset: Landlord listens on 127.0.0.1 beside the Unix socket".into());
            hosts.push("127.0.0.1");
        } else if hosts.contains(&"*") {
            globals
                .remark("listen_addr", "* became every IPv4 address; add \"[::]:PORT\" to `listen` for IPv6");
            hosts = vec!["0.0.0.0"];
        }
        let address = |host: &&str| {
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
        };
        self.draft.key("listen", hosts.iter().map(address).collect::<Vec<_>>(), "listen_addr, listen_port");
        let is_loopback =
            |host: &&str| *host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        Ok(!hosts.iter().all(is_loopback))
    }

    fn unix_socket(&mut self) {
        let globals = &self.ini.globals;
        match globals.text("unix_socket_dir") {
            Some(dir) if dir.starts_with('@') => {
                globals.remark("unix_socket_dir", "there are no abstract sockets")
            }
            Some(dir) => self.draft.key("unix_socket_dir", dir, ""),
            None if globals.has("unix_socket_dir") => {}
            None => self.draft.key("unix_socket_dir", "/tmp", "PgBouncer's default"),
        }
        if let Some(mode) = globals.text("unix_socket_mode") {
            self.draft.key("unix_socket_mode", mode, "");
        }
    }

    fn tls(&mut self, mode: SslMode) -> Result<(), ImportError> {
        let globals = &self.ini.globals;
        let [cert, key, ca] = ["cert", "key", "ca"].map(|kind| format!("client_tls_{kind}_file"));
        if mode == SslMode::Disable {
            [cert, key, ca]
                .iter()
                .for_each(|name| globals.remark(name, "unused, since client_tls_sslmode is disable"));
            return Ok(());
        }
        let (Some(cert), Some(key)) = (self.file(&cert), self.file(&key)) else {
            return Err(ImportError(
                "client_tls_sslmode needs client_tls_cert_file and client_tls_key_file".into(),
            ));
        };
        self.draft.section(&["tls"]);
        self.draft.key("cert", cert, "");
        self.draft.key("key", key, "");
        if let Some(ca) = self.file(&ca) {
            self.draft.key("client_ca", ca, "");
        }
        self.draft.key("required", !mode.allows_plaintext(), "client_tls_sslmode");
        if matches!(mode, SslMode::VerifyCa | SslMode::VerifyFull)
            && globals.word("auth_type").as_deref() != Some("cert")
        {
            let reason = "A PASSWORD NOW SUFFICES, with no certificate; replace each user's `password` with `certificate`";
            globals.remark("client_tls_sslmode", reason);
        }
        Ok(())
    }
}
