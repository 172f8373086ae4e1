//! Whose rights a role has, and which schemas it searches.

use std::sync::OnceLock;

use foldhash::{HashMap, HashSet};

use super::catalog::{Catalog, Oid, PUBLIC, Role, Schema, Source};

/// `pg_read_all_data` and `pg_write_all_data`, which need no grants.
const ALL_DATA: [Oid; 2] = [6181, 6182];

pub(super) struct Roles {
    by_name: HashMap<Box<str>, usize>,
    by_oid: HashMap<Oid, usize>,
    schemas: HashMap<Oid, usize>,
    /// For each role, itself and all that it inherits. Worked out on first use, since few roles are ever asked for.
    inherited: Vec<OnceLock<HashSet<Oid>>>,
    pub server_role: ServerRole,
}

/// The role that `landlord install` was told of. Neither it nor a role that it can become is ever exempt.
#[derive(Default)]
pub(super) struct ServerRole {
    oid: Option<Oid>,
    memberships: HashSet<Oid>,
}

impl ServerRole {
    fn new(catalog: &Catalog, by_oid: &HashMap<Oid, usize>) -> Option<Self> {
        let schema = catalog.schemas.iter().find(|it| it.name == "landlord")?.oid;
        let function =
            catalog.functions.iter().find(|it| it.schema == schema && &*it.name == "server_role")?;
        let Source::Parsed(body) = &function.source else { return None };
        // A constant of the type `name` is padded with zeros.
        let name = body.constants.first()?.split(|byte| *byte == 0).next()?;
        let role = catalog.roles.iter().find(|it| it.name.as_bytes() == name)?;
        let (mut memberships, mut pending) = (HashSet::default(), vec![role.oid]);
        while let Some(oid) = pending.pop() {
            if let Some(position) = by_oid.get(&oid).filter(|_| !role.is_superuser && memberships.insert(oid))
            {
                pending.extend(&catalog.roles[*position].member_of);
            }
        }
        Some(Self { oid: Some(role.oid), memberships })
    }

    pub(super) fn is(&self, role: Oid) -> bool {
        self.oid == Some(role)
    }

    pub(super) fn can_become(&self, role: Oid) -> bool {
        self.memberships.contains(&role)
    }
}

/// A role, with all the rights that it inherits.
#[derive(Clone, Copy)]
pub(super) struct Rights<'a> {
    pub role: &'a Role,
    inherited: &'a HashSet<Oid>,
}

impl Roles {
    pub(super) fn new(catalog: &Catalog) -> Self {
        let roles = || catalog.roles.iter().enumerate();
        let by_oid = roles().map(|(position, role)| (role.oid, position)).collect();
        Self {
            server_role: ServerRole::new(catalog, &by_oid).unwrap_or_default(),
            by_name: roles().map(|(position, role)| (role.name.as_str().into(), position)).collect(),
            by_oid,
            schemas: catalog.schemas.iter().enumerate().map(|(position, it)| (it.oid, position)).collect(),
            inherited: roles().map(|_| OnceLock::new()).collect(),
        }
    }

    pub(super) fn named<'a>(&'a self, catalog: &'a Catalog, name: &str) -> Option<Rights<'a>> {
        self.by_name.get(name).map(|position| self.rights(catalog, *position))
    }

    pub(super) fn with_oid<'a>(&'a self, catalog: &'a Catalog, oid: Oid) -> Option<Rights<'a>> {
        self.by_oid.get(&oid).map(|position| self.rights(catalog, *position))
    }

    fn rights<'a>(&'a self, catalog: &'a Catalog, position: usize) -> Rights<'a> {
        let role = &catalog.roles[position];
        let inherited = self.inherited[position].get_or_init(|| {
            let (mut found, mut pending) = (HashSet::from_iter([PUBLIC]), vec![role.oid]);
            while let Some(oid) = pending.pop() {
                if let Some(position) = self.by_oid.get(&oid).filter(|_| found.insert(oid)) {
                    pending.extend(&catalog.roles[*position].inherits);
                }
            }
            found
        });
        Rights { role, inherited }
    }

    pub(super) fn schema<'a>(&self, catalog: &'a Catalog, oid: Oid) -> Option<&'a Schema> {
        self.schemas.get(&oid).map(|position| &catalog.schemas[*position])
    }
}

impl<'a> Rights<'a> {
    pub(super) fn include(self, role: Oid) -> bool {
        self.inherited.contains(&role)
    }

    pub(super) fn are_granted<'g>(self, grantees: impl IntoIterator<Item = &'g Oid>) -> bool {
        self.role.is_superuser || grantees.into_iter().chain(&ALL_DATA).any(|role| self.include(*role))
    }

    /// A role that cannot log in is reached by SET ROLE, which keeps the path of the login.
    pub(super) fn default_path(self, catalog: &'a Catalog) -> &'a str {
        let own = self.role.search_path.as_deref().filter(|_| self.role.can_log_in && !self.role.is_reader);
        own.unwrap_or(&catalog.search_path)
    }
}
