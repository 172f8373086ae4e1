//! Reads the `auth_hba_file`.

use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;

use super::ImportError;
use super::ini::locate;
use crate::config::{content_lines, read_text, unquote};

pub(super) struct Rule {
    /// As `file:line`.
    pub place: String,
    connection: Connection,
    databases: Vec<Name>,
    users: Vec<Name>,
    /// `None` is every address.
    pub network: Option<IpNet>,
    pub method: Method,
}

#[derive(Clone, Copy, PartialEq)]
enum Connection {
    Local,
    Host,
    HostSsl,
    HostNoSsl,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    Reject,
    Trust,
    Password,
    Certificate,
    Peer,
    /// LDAP, PAM, or any method with options such as `map=`.
    Unsupported,
}

#[derive(PartialEq)]
enum Name {
    All,
    SameUser,
    Exactly(String),
}

/// How a client arrives.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Socket,
    Plain(IpAddr),
    Tls(IpAddr),
}

impl Rule {
    /// `None` is a user that no rule names.
    pub fn covers_user(&self, user: Option<&str>) -> bool {
        self.users.contains(&Name::All) || self.named_users().any(|name| Some(name) == user)
    }

    pub fn named_users(&self) -> impl Iterator<Item = &str> {
        self.users.iter().filter_map(|name| if let Name::Exactly(name) = name { Some(&**name) } else { None })
    }

    pub fn has_same_user(&self) -> bool {
        self.databases.contains(&Name::SameUser)
    }

    pub fn covers_database(&self, database: &str, user: Option<&str>) -> bool {
        self.databases.iter().any(|name| match name {
            Name::All => true,
            Name::SameUser => user == Some(database),
            Name::Exactly(name) => name == database,
        })
    }

    pub fn covers_origin(&self, origin: Origin) -> bool {
        match (self.connection, origin) {
            (Connection::Local, Origin::Socket) => true,
            (Connection::Host | Connection::HostNoSsl, Origin::Plain(address))
            | (Connection::Host | Connection::HostSsl, Origin::Tls(address)) => {
                self.network.is_none_or(|network| network.contains(&address))
            }
            _ => false,
        }
    }
}

/// A line that is not understood fails the whole file, since it may be the one that rejects. The error never
/// quotes the line, which may hold an LDAP password.
pub(super) fn read(path: &Path) -> Result<Vec<Rule>, ImportError> {
    let mut rules = Vec::new();
    for (place, fields) in lines(path)? {
        rules.push(rule(&place, &fields, path).map_err(|error| ImportError::at(&place, error))?);
    }
    Ok(rules)
}

/// One item of a field. In quotes, a keyword is a plain name.
struct Word {
    text: String,
    is_quoted: bool,
}

/// Words joined by commas.
type Field = Vec<Word>;

fn lines(path: &Path) -> Result<Vec<(String, Vec<Field>)>, ImportError> {
    let text = read_text(path).map_err(|error| ImportError::Unreadable { path: path.to_owned(), error })?;
    let read = |(line, number)| {
        let place = format!("{}:{number}", path.display());
        let fields =
            fields(line).ok_or_else(|| ImportError::at(&place, "a quote or a comma is out of place"))?;
        Ok((place, fields))
    };
    content_lines(&text).map(read).collect()
}

fn fields(mut rest: &str) -> Option<Vec<Field>> {
    let (mut fields, mut field) = (Vec::new(), Field::new());
    while !rest.is_empty() && !rest.starts_with('#') {
        let is_quoted = rest.starts_with('"');
        let (text, after) = if is_quoted {
            unquote(rest, '"')?
        } else {
            let end = rest.find(|c: char| c.is_whitespace() || ",#".contains(c)).unwrap_or(rest.len());
            (end > 0).then(|| (rest[..end].to_owned(), &rest[end..]))?
        };
        field.push(Word { text, is_quoted });
        rest = after.trim_start();
        match rest.strip_prefix(',') {
            Some(more) => rest = more.trim_start(),
            None => fields.push(std::mem::take(&mut field)),
        }
    }
    field.is_empty().then_some(fields)
}

#[derive(Debug, thiserror::Error)]
enum RuleError {
    #[error("expected {0}")]
    Expected(&'static str),
    /// In a file that the rule names with `@`.
    #[error(transparent)]
    Included(#[from] ImportError),
}

fn rule(place: &str, fields: &[Field], path: &Path) -> Result<Rule, RuleError> {
    let expected = |what: &'static str| RuleError::Expected(what);
    let word = |at: usize| match fields.get(at).map(Vec::as_slice) {
        Some([word]) => word.text.as_str(),
        _ => "",
    };
    let connection = match word(0) {
        "local" => Connection::Local,
        "host" => Connection::Host,
        "hostssl" => Connection::HostSsl,
        "hostnossl" => Connection::HostNoSsl,
        _ => return Err(expected("local, host, hostssl or hostnossl, in lower case")),
    };
    let (network, method_at) = match (connection, word(3)) {
        (Connection::Local, _) => (None, 3),
        (_, "all") => (None, 4),
        (_, address) => {
            let found =
                network(address, word(4)).ok_or_else(|| expected("all, or a network such as 10.0.0.0/8"))?;
            (Some(found), if address.contains('/') { 4 } else { 5 })
        }
    };
    let method = match word(method_at) {
        "" => return Err(expected("a method at the end")),
        "reject" => Method::Reject,
        "peer" => Method::Peer,
        _ if fields.len() > method_at + 1 => Method::Unsupported,
        "trust" => Method::Trust,
        "scram-sha-256" | "md5" | "password" | "plain" => Method::Password,
        "cert" => Method::Certificate,
        _ => Method::Unsupported,
    };
    let (databases, users) = (names(&fields[1], true, Some(path))?, names(&fields[2], false, Some(path))?);
    Ok(Rule { place: place.to_owned(), connection, databases, users, network, method })
}

/// With bits set beyond its mask an address is refused, rather than taken for the whole network.
fn network(address: &str, mask: &str) -> Option<IpNet> {
    let with_mask = || IpNet::with_netmask(address.parse().ok()?, mask.parse().ok()?).ok();
    address.parse().ok().or_else(with_mask).filter(|network: &IpNet| network.trunc() == *network)
}

/// `@file` is looked for beside `hba`, which is `None` inside such a file.
fn names(field: &[Word], are_databases: bool, hba: Option<&Path>) -> Result<Vec<Name>, RuleError> {
    let mut found = Vec::new();
    for Word { text, is_quoted } in field {
        match (text.as_str(), text.strip_prefix('@').zip(hba)) {
            _ if *is_quoted => found.push(Name::Exactly(text.clone())),
            ("all", _) => found.push(Name::All),
            ("sameuser", _) if are_databases => found.push(Name::SameUser),
            // It matches only replication connections, which are all refused.
            ("replication", _) if are_databases => {}
            (_, Some((file, hba))) => {
                let words = lines(&locate(file, hba))?.into_iter().flat_map(|(_, fields)| fields).flatten();
                found.extend(names(&words.collect::<Field>(), are_databases, None)?);
            }
            _ if text.starts_with(['+', '/', '@']) || ["samerole", "samegroup"].contains(&&**text) => {
                return Err(RuleError::Expected("names, not a group, a pattern or a nested @file"));
            }
            _ => found.push(Name::Exactly(text.clone())),
        }
    }
    Ok(found)
}
