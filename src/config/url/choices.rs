//! The parameters of a connection string that take one of a few words.

use crate::config::value::words;

words! {
    /// libpq's `sslmode`.
    SslMode {
        Disable = "disable",
        Allow = "allow",
        Prefer = "prefer",
        Require = "require",
        VerifyCa = "verify-ca",
        VerifyFull = "verify-full",
    }
}

impl SslMode {
    pub(crate) fn allows_plaintext(self) -> bool {
        matches!(self, Self::Disable | Self::Allow | Self::Prefer)
    }
}

words! {
    /// libpq's `channel_binding`.
    ChannelBinding { Disable = "disable", Prefer = "prefer", Require = "require" }
}

words! {
    /// libpq's `sslnegotiation`.
    SslNegotiation { Postgres = "postgres", Direct = "direct" }
}

words! {
    /// libpq's `ssl_min_protocol_version` and `ssl_max_protocol_version`.
    #[derive(PartialOrd, Ord)]
    TlsVersion { V1_0 = "TLSv1", V1_1 = "TLSv1.1", V1_2 = "TLSv1.2", V1_3 = "TLSv1.3" }
}

words! {
    /// An item of libpq's `require_auth`.
    AuthMethod {
        Password = "password",
        Md5 = "md5",
        Scram = "scram-sha-256",
        Gss = "gss",
        Sspi = "sspi",
        Oauth = "oauth",
        None = "none",
    }
}

words! {
    /// libpq's `target_session_attrs`.
    TargetSession {
        Any = "any",
        ReadWrite = "read-write",
        ReadOnly = "read-only",
        Primary = "primary",
        Standby = "standby",
        PreferStandby = "prefer-standby",
    }
}

impl TargetSession {
    /// Whether such a session will do. On a standby every session is read-only.
    pub(crate) fn accepts(self, is_standby: bool, is_read_only: bool) -> bool {
        match self {
            Self::Any | Self::PreferStandby => true,
            Self::ReadWrite => !is_standby && !is_read_only,
            Self::ReadOnly => is_standby || is_read_only,
            Self::Primary => !is_standby,
            Self::Standby => is_standby,
        }
    }

    /// Whether a primary that takes writes is the first choice.
    pub(crate) fn prefers_primary(self) -> bool {
        matches!(self, Self::Any | Self::ReadWrite | Self::Primary)
    }
}
