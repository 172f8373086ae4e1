//! `client_tls_*`, and the protocols and ciphers of both sides.

use super::access::Transports;
use super::ini::Settings;
use super::{Import, ImportError};
use crate::config::SslMode;

/// Cipher lists that allow all of ours.
const BROAD_CIPHERS: [&str; 6] = ["default", "secure", "fast", "normal", "all", "high"];

impl Import<'_> {
    pub(super) fn client_tls_mode(&self) -> Result<SslMode, ImportError> {
        Ok(self.ini.globals.choice("client_tls_sslmode")?.unwrap_or(SslMode::Disable))
    }

    pub(super) fn tls(&mut self, transports: Transports) -> Result<(), ImportError> {
        let (globals, mode) = (&self.ini.globals, self.client_tls_mode()?);
        if globals.choice("server_tls_sslmode")? != Some(SslMode::Disable) {
            check_algorithms(globals, "server");
        }
        let [cert, key, ca] = ["cert", "key", "ca"].map(|kind| format!("client_tls_{kind}_file"));
        if mode == SslMode::Disable {
            [cert, key, ca]
                .iter()
                .for_each(|name| globals.remark(name, "unused, since client_tls_sslmode is disable"));
            return Ok(());
        }
        check_algorithms(globals, "client");
        let (Some(cert), Some(key)) = (self.file(&cert), self.file(&key)) else {
            return Err(ImportError::Incomplete(
                "client_tls_sslmode needs client_tls_cert_file and client_tls_key_file",
            ));
        };
        self.draft.section(&["tls"]);
        self.draft.key("cert", cert, "");
        self.draft.key("key", key, "");
        if let Some(ca) = self.file(&ca) {
            self.draft.key("client_ca", ca, "");
        }
        self.draft.key("required", !transports.plain, "");
        if matches!(mode, SslMode::VerifyCa | SslMode::VerifyFull) {
            self.draft.key("client_cert_required", true, "client_tls_sslmode");
        }
        Ok(())
    }
}

/// Leaves unresolved a choice of protocols or ciphers that may be narrower than ours. `side` is client or server.
fn check_algorithms(globals: &Settings, side: &str) {
    let check = |name: &str, is_broad: fn(&str) -> bool| {
        let name = format!("{side}_{name}");
        match globals.word(&name) {
            Some(choice) if !is_broad(&choice) => globals.leave_unresolved(
                &name,
                "TLS 1.2 and 1.3 are both spoken, with AES-GCM or ChaCha20; accept that, or restrict the other end",
            ),
            _ => globals.remark(&name, "TLS is 1.2 or 1.3 with strong ciphers, and has no such setting"),
        }
    };
    check("tls_protocols", |list| {
        ["tlsv1.2", "secure", "default", "all", "legacy"].iter().any(|word| list.contains(word))
            && !list.contains('!')
    });
    check("tls_ciphers", |list| {
        BROAD_CIPHERS.iter().any(|start| list.starts_with(start))
            && !list.contains("aes")
            && !list.contains("chacha")
    });
    check("tls13_ciphers", |list| {
        ["aes_128_gcm", "aes_256_gcm", "chacha20"].iter().all(|ours| list.contains(ours))
    });
}
