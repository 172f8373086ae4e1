//! Who may log in to what, from where and how: HBA rules, as the keys of pooler.toml can put them.
//!
//! The rules' networks cut the addresses into ranges within which no rule changes. For each user, the keys are
//! drawn from what the rules allow, and then compared with the rules for every database and range.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use super::hba::{Method, Origin, Rule};

const CONSOLE: &str = "pgbouncer";
const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// The transports that clients may use, which are the same for all users.
#[derive(Clone, Copy, Default)]
pub(super) struct Transports {
    pub socket: bool,
    pub tls: bool,
    pub plain_from_loopback: bool,
    pub plain_from_elsewhere: bool,
}

/// What one user may do.
#[derive(Clone)]
pub(super) struct Login {
    pub by_certificate: bool,
    /// `None` means all.
    pub databases: Option<Vec<String>>,
    /// Empty means all.
    pub networks: Vec<IpNet>,
    pub console: bool,
}

pub(super) struct Access {
    pub transports: Transports,
    /// `None` for a user who may not log in at all.
    pub users: BTreeMap<String, Option<Login>>,
    /// Whether users that only the auth query knows may log in.
    pub admits_others: bool,
    pub unresolved: Vec<String>,
}

/// The users and databases that the rules are tried for.
pub(super) struct LoginCandidates<'a> {
    pub names: BTreeSet<String>,
    pub console_users: Vec<&'a str>,
    pub has_auth_query: bool,
    pub databases: Vec<&'a str>,
}

impl Transports {
    fn carry(self, origin: Origin) -> bool {
        match origin {
            Origin::Socket => self.socket,
            Origin::Tls(_) => self.tls,
            Origin::Plain(address) if address.is_loopback() => self.plain_from_loopback,
            Origin::Plain(_) => self.plain_from_elsewhere,
        }
    }
}

impl Login {
    fn admits(&self, database: &str, origin: Origin) -> bool {
        let may_use = match &self.databases {
            _ if database == CONSOLE => self.console,
            Some(names) => names.iter().any(|name| name == database),
            None => true,
        };
        let covers =
            |address| self.networks.is_empty() || self.networks.iter().any(|net| net.contains(&address));
        may_use
            && match origin {
                Origin::Tls(address) => covers(address),
                _ if self.by_certificate => false,
                Origin::Plain(address) => covers(address),
                Origin::Socket => LOCALHOST.into_iter().any(covers),
            }
    }
}

impl Access {
    /// One method for everyone, as without an HBA file.
    pub fn uniform(candidates: LoginCandidates<'_>, transports: Transports, by_certificate: bool) -> Self {
        let login = Login { by_certificate, databases: None, networks: Vec::new(), console: true };
        let users = candidates.names.into_iter().map(|name| (name, Some(login.clone()))).collect();
        Self { transports, users, admits_others: !by_certificate, unresolved: Vec::new() }
    }

    /// `offered` is what PgBouncer listened for.
    pub fn by_rules(mut candidates: LoginCandidates<'_>, offered: Transports, rules: &[Rule]) -> Self {
        if candidates.has_auth_query {
            candidates.names.extend(rules.iter().flat_map(Rule::named_users).map(str::to_owned));
            if rules.iter().any(Rule::has_same_user) {
                candidates.names.extend(candidates.databases.iter().map(|&name| name.to_owned()));
            }
        }
        let table = Table::new(&candidates, offered, rules);
        let named = candidates.names.iter().map(|name| Some(&**name));
        let everyone: Vec<_> = named.chain(candidates.has_auth_query.then_some(None)).collect();
        let transports = table.transports_used_by(&everyone, offered);
        let mut access =
            Self { transports, users: BTreeMap::new(), admits_others: false, unresolved: Vec::new() };
        for user in everyone {
            let cases = table.cases(user);
            let login = table.login(&cases);
            access.unresolved.extend(difference(user, login.as_ref(), transports, &cases));
            match (user, login) {
                (Some(name), login) => drop(access.users.insert(name.to_owned(), login)),
                (None, None) => {}
                (None, Some(Login { by_certificate: false, databases: None, networks, .. })) if networks.is_empty() => {
                    access.admits_others = true;
                }
                (None, Some(_)) => access.unresolved.push(
                    "auth_hba_file restricts the users that only auth_query knows, and query_direct cannot; give \
                     each a [users.NAME] with direct = true and its `networks`, `databases` or `certificate`"
                        .into(),
                ),
            }
        }
        access
    }
}

/// One user's attempt at one database from one origin, and the first rule that matches it.
struct Case<'a> {
    database: &'a str,
    origin: Origin,
    rule: Option<&'a Rule>,
}

impl Case<'_> {
    /// A peer login counts as refused: a password must not open what only a Unix account did.
    fn is_allowed(&self) -> bool {
        self.rule.is_some_and(|rule| match rule.method {
            Method::Trust | Method::Password => true,
            Method::Certificate => matches!(self.origin, Origin::Tls(_)),
            Method::Reject | Method::Peer | Method::Unsupported => false,
        })
    }

    fn has(&self, method: Method) -> bool {
        self.rule.is_some_and(|rule| rule.method == method)
    }
}

struct Table<'a> {
    candidates: &'a LoginCandidates<'a>,
    rules: &'a [Rule],
    /// The first address of each range.
    ranges: BTreeMap<IpAddr, Vec<IpNet>>,
    origins: Vec<Origin>,
}

impl<'a> Table<'a> {
    fn new(candidates: &'a LoginCandidates<'a>, offered: Transports, rules: &'a [Rule]) -> Self {
        let ranges = ranges(rules.iter().filter_map(|rule| rule.network));
        let over_tcp = ranges.keys().flat_map(|&address| [Origin::Plain(address), Origin::Tls(address)]);
        let origins = over_tcp.chain([Origin::Socket]).filter(|&origin| offered.carry(origin)).collect();
        Self { candidates, rules, ranges, origins }
    }

    /// `None` stands for a user that only the auth query knows.
    fn cases(&self, user: Option<&str>) -> Vec<Case<'a>> {
        let console =
            user.is_some_and(|name| self.candidates.console_users.contains(&name)).then_some(CONSOLE);
        let mut cases = Vec::new();
        for database in self.candidates.databases.iter().copied().chain(console) {
            let rules = self
                .rules
                .iter()
                .filter(|rule| rule.covers_user(user) && rule.covers_database(database, user));
            let rules: Vec<_> = rules.collect();
            let first = |origin| rules.iter().copied().find(|rule| rule.covers_origin(origin));
            cases.extend(self.origins.iter().map(|&origin| Case { database, origin, rule: first(origin) }));
        }
        cases
    }

    fn transports_used_by(&self, users: &[Option<&str>], offered: Transports) -> Transports {
        // Where there is no TLS, no key refuses plain TCP.
        let mut used = match offered.tls {
            true => Transports { tls: true, ..Transports::default() },
            false => Transports { socket: false, ..offered },
        };
        for case in users.iter().flat_map(|&user| self.cases(user)).filter(Case::is_allowed) {
            match case.origin {
                Origin::Socket => used.socket = true,
                Origin::Tls(_) => {}
                Origin::Plain(address) => {
                    // No key lets other hosts go without TLS while this one may not.
                    used.plain_from_loopback = true;
                    used.plain_from_elsewhere |= !address.is_loopback();
                }
            }
        }
        used
    }

    /// The narrowest keys that admit every case that is allowed.
    fn login(&self, cases: &[Case<'_>]) -> Option<Login> {
        let allowed: Vec<_> = cases.iter().filter(|case| case.is_allowed()).collect();
        allowed.first()?;
        let mut databases: BTreeSet<_> = allowed.iter().map(|case| case.database).collect();
        let console = databases.remove(CONSOLE);
        let addresses = allowed.iter().filter_map(|case| match case.origin {
            Origin::Plain(address) | Origin::Tls(address) => Some(address),
            Origin::Socket => None,
        });
        let mut addresses: BTreeSet<_> = addresses.collect();
        if allowed.iter().any(|case| case.origin == Origin::Socket)
            && !LOCALHOST.iter().any(|ip| addresses.contains(ip))
        {
            addresses.insert(LOCALHOST[0]);
        }
        let is_some_addresses = addresses.len() < self.ranges.len();
        let networks = addresses.iter().filter(|_| is_some_addresses).flat_map(|first| &self.ranges[first]);
        Some(Login {
            by_certificate: allowed.iter().any(|case| case.has(Method::Certificate)),
            databases: (databases.len() < self.candidates.databases.len())
                .then(|| databases.into_iter().map(str::to_owned).collect()),
            networks: IpNet::aggregate(&networks.copied().collect()),
            console,
        })
    }
}

/// The first case in which the keys would not do what the rules did.
fn difference(
    user: Option<&str>,
    login: Option<&Login>,
    transports: Transports,
    cases: &[Case<'_>],
) -> Option<String> {
    let who = user.map_or("a user that only auth_query knows".into(), |name| format!("user {name}"));
    cases.iter().find_map(|case @ Case { database, origin, rule }| {
        let is_admitted = transports.carry(*origin) && login.is_some_and(|login| login.admits(database, *origin));
        let place = rule.map_or("auth_hba_file", |rule| &rule.place);
        let problem = if case.has(Method::Unsupported) {
            "has a method or an option that Landlord lacks; give it a `password` or a `certificate`"
        } else if is_admitted && !case.is_allowed() {
            "WOULD NOW BE LET IN; its `databases` all share its `networks`, a Unix socket counts as loopback, and \
             TLS is demanded of all users or none, so narrow one of these or split the user in two"
        } else if case.is_allowed() && !case.has(Method::Certificate) && login.is_some_and(|login| login.by_certificate) {
            "needs no certificate, though elsewhere it does; choose `certificate` or `password` for it"
        } else {
            return None;
        };
        let from = match origin {
            Origin::Socket => "the Unix socket".into(),
            Origin::Plain(address) => format!("{address} without TLS"),
            Origin::Tls(address) => format!("{address} with TLS"),
        };
        Some(format!("{place}: {who}, asking for {database} from {from}, {problem}"))
    })
}

/// Cuts all addresses at the edges of `networks` and of loopback.
fn ranges(networks: impl Iterator<Item = IpNet>) -> BTreeMap<IpAddr, Vec<IpNet>> {
    let fixed =
        ["0.0.0.0/0", "::/0", "127.0.0.0/8", "127.0.0.1/32", "::1/128"].into_iter().flat_map(str::parse);
    let next = |address: IpAddr| match address {
        IpAddr::V4(address) => Some(IpAddr::from(Ipv4Addr::from_bits(address.to_bits().checked_add(1)?))),
        IpAddr::V6(address) => Some(IpAddr::from(Ipv6Addr::from_bits(address.to_bits().checked_add(1)?))),
    };
    let edges = networks.chain(fixed).flat_map(|net| [Some(net.network()), next(net.broadcast())]);
    let firsts: BTreeSet<IpAddr> = edges.flatten().collect();
    let followers = firsts.iter().skip(1).map(Some).chain([None]);
    let range = |(&first, following): (&IpAddr, Option<&IpAddr>)| {
        let subnets: IpSubnets = match (first, following) {
            (IpAddr::V4(first), Some(IpAddr::V4(end))) => {
                Ipv4Subnets::new(first, (end.to_bits() - 1).into(), 0).into()
            }
            (IpAddr::V4(first), _) => Ipv4Subnets::new(first, u32::MAX.into(), 0).into(),
            (IpAddr::V6(first), Some(IpAddr::V6(end))) => {
                Ipv6Subnets::new(first, (end.to_bits() - 1).into(), 0).into()
            }
            (IpAddr::V6(first), _) => Ipv6Subnets::new(first, u128::MAX.into(), 0).into(),
        };
        (first, subnets.collect())
    };
    firsts.iter().zip(followers).map(range).collect()
}
