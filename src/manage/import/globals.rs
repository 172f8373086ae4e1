//! `[pgbouncer]`: listening and client limits.

use std::net::IpAddr;

use super::access::Transports;
use super::ini::Timeout;
use super::session::check_reset_query;
use super::{Import, ImportError};
use crate::config::SslMode;

const DEFAULT_PORT: u32 = 6432;
/// Those in which docker/landlord.service lets the pooler write.
const UNIT_SOCKET_DIRS: [&str; 3] = ["/tmp", "/run/postgresql", "/run/pgbouncer"];

impl Import<'_> {
    /// The transports that PgBouncer listened on, before any HBA rule.
    pub(super) fn offered_transports(&self) -> Result<Transports, ImportError> {
        let (globals, mode) = (&self.ini.globals, self.client_tls_mode()?);
        let has_tcp = !globals.list("listen_addr").is_empty();
        Ok(Transports {
            socket: self.socket_dir().is_some(),
            tls: has_tcp && mode != SslMode::Disable,
            plain: has_tcp && mode.allows_plaintext(),
        })
    }

    pub(super) fn globals(&mut self, transports: Transports) -> Result<(), ImportError> {
        let globals = &self.ini.globals;
        if self.listen()? && transports.plain {
            self.draft.key("allow_plaintext", true, "PgBouncer let clients from other hosts in without TLS");
        }
        self.unix_socket(transports.socket);
        if globals.count("disable_pqexec")?.is_some() {
            let fix =
                "simple queries are always served; accept that a client can send several statements at once";
            globals.leave_unresolved("disable_pqexec", fix);
        }
        check_reset_query(globals);
        if globals.count("so_reuseport")?.is_some() {
            self.draft.key("reuse_port", true, "so_reuseport");
        }
        match globals.number("max_client_conn")? {
            Some(0) => {
                globals.leave_unresolved("max_client_conn", "0 kept every client out; set max_clients")
            }
            Some(count) => self.draft.key("max_clients", count, "max_client_conn"),
            None => {}
        }
        match globals.seconds("client_login_timeout")? {
            Some(Timeout::Off) => globals.remark("client_login_timeout", "logins always time out"),
            Some(time) => self.draft.key("login_timeout", time, "client_login_timeout"),
            None => {}
        }
        if let Some(time) = globals.seconds("client_idle_timeout")? {
            self.draft.key("client_idle_timeout", time, "");
        }
        self.tls(transports)
    }

    /// Returns whether other hosts can connect.
    fn listen(&mut self) -> Result<bool, ImportError> {
        let globals = &self.ini.globals;
        let port = globals.count("listen_port")?.unwrap_or(DEFAULT_PORT);
        let mut hosts = globals.list("listen_addr");
        if hosts.is_empty() && port != DEFAULT_PORT {
            let fix = "listen_addr is unset, and the Unix socket takes its port from `listen`; accept port 6432, or \
                       open TCP with listen = \"127.0.0.1:PORT\"";
            globals.leave_unresolved("listen_port", fix);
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

    fn socket_dir(&self) -> Option<&str> {
        let globals = &self.ini.globals;
        match globals.text("unix_socket_dir") {
            Some(dir) if dir.starts_with('@') => {
                globals.remark("unix_socket_dir", "there are no abstract sockets");
                None
            }
            None if !globals.has("unix_socket_dir") => Some("/tmp"),
            dir => dir,
        }
    }

    fn unix_socket(&mut self, is_used: bool) {
        let globals = &self.ini.globals;
        let mode = globals.text("unix_socket_mode");
        let Some(dir) = self.socket_dir().map(str::to_owned) else { return };
        if !is_used {
            self.remarks.push("there is no Unix socket, since no HBA rule takes a password there".into());
            return;
        }
        if !UNIT_SOCKET_DIRS
            .contains(&dir.strip_prefix("/var").filter(|it| it.starts_with("/run")).unwrap_or(&dir))
        {
            globals.remark("unix_socket_dir", "under systemd, add this folder to the unit's ReadWritePaths");
        }
        self.draft.key("unix_socket_dir", dir, "");
        let Some(mode) = mode else { return };
        // PgBouncer reads it as C does: octal only with a leading zero.
        let bits = if mode.starts_with('0') { u32::from_str_radix(mode, 8) } else { mode.parse() };
        self.draft.key(
            "unix_socket_mode",
            bits.as_ref().map_or(mode.into(), |bits| format!("0{bits:o}")),
            "",
        );
        if bits.is_ok_and(|bits| bits >> 3 & 7 != bits & 7) {
            let fix = "the socket gets the group of the process; start Landlord with this group";
            globals.leave_unresolved("unix_socket_group", fix);
        }
    }
}
