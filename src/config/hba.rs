//! `auth.rules`: who may log in to what, from where and how, written as the lines of a pg_hba.conf.

use std::net::IpAddr;

use ipnet::IpNet;

use super::error::Problem;
use super::name::DatabaseName;
use super::text::unquote;
use super::value::{Parse, words};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub connection: Connection,
    databases: Vec<Name>,
    users: Vec<Name>,
    /// `None` is every address.
    network: Option<IpNet>,
    pub method: Method,
}

words! {
    Connection { Local = "local", Host = "host", HostSsl = "hostssl", HostNoSsl = "hostnossl" }
}

words! {
    Method {
        Reject = "reject",
        /// SCRAM, or a token for a user that has `token`.
        Password = "password",
        Certificate = "cert",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Name {
    All,
    SameUser,
    Exactly(String),
}

/// A login, as the rules see it.
pub(crate) struct Attempt<'a> {
    pub database: &'a str,
    /// The name that the client gave, and the user that it stands for: `web.acme` and `web`.
    pub names: [&'a str; 2],
    /// `None` for the Unix socket.
    pub address: Option<IpAddr>,
    pub is_tls: bool,
}

impl Attempt<'_> {
    /// That of the first rule that matches. With none, the login is rejected.
    pub(crate) fn method(&self, rules: &[Rule]) -> Method {
        rules.iter().find(|rule| rule.matches(self)).map_or(Method::Reject, |rule| rule.method)
    }
}

impl Rule {
    pub(crate) fn covers_user(&self, user: &str) -> bool {
        self.users.contains(&Name::All) || self.named_users().any(|name| name == user)
    }

    pub(crate) fn named_users(&self) -> impl Iterator<Item = &str> {
        self.users.iter().filter_map(|name| if let Name::Exactly(name) = name { Some(&**name) } else { None })
    }

    fn matches(&self, &Attempt { database, names, address, is_tls }: &Attempt<'_>) -> bool {
        let is_its_origin = match (self.connection, address) {
            (Connection::Local, _) | (_, None) => self.connection == Connection::Local && address.is_none(),
            (Connection::HostSsl, _) if !is_tls => false,
            (Connection::HostNoSsl, _) if is_tls => false,
            (_, Some(address)) => self.network.is_none_or(|network| network.contains(&address)),
        };
        let is_its_database = |name: &Name| match name {
            Name::All => true,
            Name::SameUser => names.contains(&database),
            // The console has two names.
            Name::Exactly(name) if DatabaseName::is_console(name) => DatabaseName::is_console(database),
            Name::Exactly(name) => name == database,
        };
        is_its_origin
            && self.databases.iter().any(is_its_database)
            && names.iter().any(|name| self.covers_user(name))
    }
}

/// One item of a field. In quotes, a keyword is a plain name.
#[derive(Clone)]
pub(crate) struct Word {
    pub text: String,
    pub is_quoted: bool,
}

/// Words joined by commas.
pub(crate) type Field = Vec<Word>;

fn expected(what: &str) -> Problem {
    Problem::new(format!("expected {what}"), "a rule reads as in: hostssl app ann,bob 10.0.0.0/8 password")
}

/// Splits a line into its fields, up to any comment.
pub(crate) fn fields(line: &str) -> Result<Vec<Field>, Problem> {
    let misplaced = || expected("a word on each side of a comma, and quotes in pairs");
    let (mut fields, mut field, mut rest) = (Vec::new(), Field::new(), line.trim());
    while !rest.is_empty() && !rest.starts_with('#') {
        let is_quoted = rest.starts_with('"');
        let (text, after) = if is_quoted {
            unquote(rest, '"').ok_or_else(misplaced)?
        } else {
            let end = rest.find(|c: char| c.is_whitespace() || ",#".contains(c)).unwrap_or(rest.len());
            (end > 0).then(|| (rest[..end].to_owned(), &rest[end..])).ok_or_else(misplaced)?
        };
        field.push(Word { text, is_quoted });
        rest = after.trim_start();
        match rest.strip_prefix(',') {
            Some(more) => rest = more.trim_start(),
            None => fields.push(std::mem::take(&mut field)),
        }
    }
    field.is_empty().then_some(fields).ok_or_else(misplaced)
}

/// The field at this place if it is one word, or else nothing.
pub(crate) fn word(fields: &[Field], at: usize) -> &str {
    match fields.get(at).map(Vec::as_slice) {
        Some([word]) => &word.text,
        _ => "",
    }
}

/// Where the method stands: a Unix socket has no address, and a mask may be a field of its own.
pub(crate) fn method_position(fields: &[Field]) -> usize {
    match word(fields, 3) {
        _ if word(fields, 0).eq_ignore_ascii_case(Connection::Local.as_str()) => 3,
        address if address.parse::<IpAddr>().is_ok() => 5,
        _ => 4,
    }
}

impl Parse for Rule {
    const HAS_COMMAS: bool = true;

    fn parse(text: &str) -> Result<Self, Problem> {
        let fields = fields(text)?;
        let (word, method_at) = (|at| word(&fields, at), method_position(&fields));
        let connection =
            Connection::parse(word(0)).map_err(|_| expected("local, host, hostssl or hostnossl"))?;
        let network = match word(3) {
            address if connection == Connection::Local || address == "all" => None,
            address => Some(network(address, word(4)).ok_or_else(|| expected("all, or a network"))?),
        };
        let method = Method::parse(word(method_at)).ok().filter(|_| fields.len() == method_at + 1);
        let method = method.ok_or_else(|| expected("password, cert or reject at the end"))?;
        Ok(Self {
            connection,
            databases: names(&fields[1], true)?,
            users: names(&fields[2], false)?,
            network,
            method,
        })
    }
}

/// With bits set beyond its mask an address is refused, rather than taken for the whole network.
fn network(address: &str, mask: &str) -> Option<IpNet> {
    let with_mask = || IpNet::with_netmask(address.parse().ok()?, mask.parse().ok()?).ok();
    address.parse().ok().or_else(with_mask).filter(|network: &IpNet| network.trunc() == *network)
}

fn names(field: &[Word], are_databases: bool) -> Result<Vec<Name>, Problem> {
    let mut found = Vec::new();
    for Word { text, is_quoted } in field {
        match text.as_str() {
            _ if *is_quoted => found.push(Name::Exactly(text.clone())),
            "all" => found.push(Name::All),
            "sameuser" if are_databases => found.push(Name::SameUser),
            // It matches only replication connections, which are all refused.
            "replication" if are_databases => {}
            _ if text.starts_with(['+', '/', '@']) || ["samerole", "samegroup"].contains(&&**text) => {
                return Err(expected("names, not a group, a pattern or an @file"));
            }
            _ => found.push(Name::Exactly(text.clone())),
        }
    }
    Ok(found)
}
