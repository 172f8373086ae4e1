//! A connection string and the global server settings, as one URL.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::ini::{Settings, Timeout};
use super::session::startup_options;
use super::{Import, ImportError};
use crate::config::{Role, SslMode};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const RESERVED_IN_QUERY: &AsciiSet = &RESERVED.remove(b'/');

impl Import<'_> {
    /// The URL of `database` on the server that a connection string names.
    pub(super) fn url(
        &self,
        own: &Settings,
        role: Option<&Role>,
        database: &str,
    ) -> Result<String, ImportError> {
        let escape = |text| utf8_percent_encode(text, RESERVED);
        let login = match role {
            Some(Role { name, password: Some(password) }) => {
                format!("{}:{}@", escape(name), escape(password.expose()))
            }
            Some(Role { name, password: None }) => format!("{}@", escape(name)),
            None => String::new(),
        };
        let port = own.count("port")?.unwrap_or(5432);
        let mut hosts = own.list("host");
        match hosts.len() {
            0 => hosts.push(self.ini.globals.text("unix_socket_dir").unwrap_or("/tmp")),
            1 => {}
            _ => own.remark("host", "connections go to whichever host is the primary, not to each in turn"),
        }
        let address = |host: &&str| {
            let host = host.trim_matches(['[', ']']);
            if host.contains(':') {
                format!("[{host}]:{port}")
            } else {
                format!("{}:{port}", utf8_percent_encode(host, RESERVED))
            }
        };
        let hosts: Vec<String> = hosts.iter().map(address).collect();
        Ok(format!(
            "postgres://{login}{}/{}?{}",
            hosts.join(","),
            escape(database),
            self.url_parameters(own)?
        ))
    }

    fn url_parameters(&self, own: &Settings) -> Result<String, ImportError> {
        let globals = &self.ini.globals;
        let mode = globals.choice("server_tls_sslmode")?.unwrap_or(SslMode::Prefer);
        // Given a CA, a URL checks the certificate in every mode, and PgBouncer only in these.
        let is_verified = matches!(mode, SslMode::VerifyCa | SslMode::VerifyFull);
        if !is_verified {
            globals.remark("server_tls_ca_file", "unused, since server_tls_sslmode checks no certificate");
        }
        let timeout = match globals.seconds("server_connect_timeout")? {
            Some(Timeout::Millis(millis)) => Some(millis.div_ceil(1000).to_string()),
            Some(Timeout::Off) => {
                globals
                    .remark("server_connect_timeout", "connecting always times out, by default after 10 s");
                None
            }
            None => None,
        };
        let parameters = [
            ("sslmode", Some(mode.to_string())),
            ("sslrootcert", self.file("server_tls_ca_file").filter(|_| is_verified)),
            ("sslcert", self.file("server_tls_cert_file")),
            ("sslkey", self.file("server_tls_key_file")),
            ("connect_timeout", timeout),
            ("application_name", own.text("application_name").map(str::to_owned)),
            ("options", Some(startup_options(own)).filter(|options| !options.is_empty())),
        ];
        let pair = |(name, value): (&str, Option<String>)| {
            Some(format!("{name}={}", utf8_percent_encode(&value?, RESERVED_IN_QUERY)))
        };
        Ok(parameters.into_iter().filter_map(pair).collect::<Vec<_>>().join("&"))
    }
}
