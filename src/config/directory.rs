//! Tiers, tenants and users, from the file's sections or from the catalog's rows, which have the same keys.

use super::Config;
use super::section::{Context, Result, Section};
use super::tenants::read_tenant;
use super::tiers::read_tier;
use super::tree::Node;
use super::users::{check_references, read_user};
use super::value::Parse;
use crate::config::tenancy::{Directory, Tenant, Tier, User};

pub(super) fn read_directory(section: &mut Section<'_>, config: &Config) -> Result<Directory> {
    section.unlisted();
    let mut directory = Directory::default();
    section.each("tiers", |name, section| {
        directory.put_tier(read_tier(name, section, config)?);
        Ok(())
    })?;
    section.each("tenants", |name, section| {
        let tenant = read_tenant(name, section, config, &directory)?;
        directory.put_tenant(tenant).map_err(|problem| section.error("id", problem))
    })?;
    section.each("users", |name, section| {
        let user = read_user(name, section, config)?;
        check_references(&user, section, config, &directory)?;
        directory.put_user(user).map_err(|problem| section.error("", problem))
    })?;
    Ok(directory)
}

/// A row is a JSON object with the keys of the file's section. It cannot name a file or a variable.
impl Config {
    pub(crate) fn tier_from_row(&self, name: &str, row: &serde_json::Value) -> Result<Tier> {
        read_row(name, row, |name, section| read_tier(name, section, self))
    }

    /// The row's tier is looked up in `directory`.
    pub(crate) fn tenant_from_row(
        &self,
        name: &str,
        row: &serde_json::Value,
        directory: &Directory,
    ) -> Result<Tenant> {
        read_row(name, row, |name, section| read_tenant(name, section, self, directory))
    }

    pub(crate) fn user_from_row(&self, name: &str, row: &serde_json::Value) -> Result<User> {
        read_row(name, row, |name, section| read_user(name, section, self))
    }
}

fn read_row<N: Parse, T>(
    name: &str,
    row: &serde_json::Value,
    read: impl FnOnce(N, &mut Section<'_>) -> Result<T>,
) -> Result<T> {
    let node = Node::from_json(row);
    let name = N::parse(name).map_err(|problem| problem.at(&node.origin, "name"))?;
    Context::new(None).read(&node, |section| read(name, section))
}
