//! Configuration from environment variables, over a file or in place of one.

use std::collections::BTreeMap;

use super::error::{Origin, Problem};
use super::section::Result;
use super::tree::Node;
use super::url::ServerUrl;
use super::value::Parse;

/// `LANDLORD__DATABASES__APP__URL` is the key `databases.app.url`.
const KEY_PREFIX: &str = "LANDLORD__";
const DATABASE_URL: &str = "LANDLORD_DATABASE_URL";

#[derive(Clone, Default)]
pub(super) struct Variables(BTreeMap<String, String>);

impl Variables {
    /// An empty variable counts as unset, which is how Compose passes one that it lacks.
    pub fn of_process() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        let ours = |(name, value): &(String, String)| name.starts_with("LANDLORD_") && !value.is_empty();
        Self(std::env::vars_os().filter_map(text).filter(ours).collect())
    }

    /// Whether the variables can stand in for a file.
    pub fn name_a_database(&self) -> bool {
        self.0.keys().any(|name| name == DATABASE_URL || name.starts_with("LANDLORD__DATABASES__"))
    }

    pub fn override_keys(&self, root: &mut Node) -> Result<()> {
        for (name, value) in &self.0 {
            let Some(path) = name.strip_prefix(KEY_PREFIX).map(str::to_lowercase) else { continue };
            set(root, name, &path.split("__").collect::<Vec<_>>(), value)?;
        }
        Ok(())
    }

    /// The simple case: one database, one tier, and one service login for all tenants.
    pub fn simple_case(&self) -> Result<Node> {
        let mut root = Node::empty(Origin::Elsewhere);
        let Some(url) = self.0.get(DATABASE_URL) else { return Ok(root) };
        let database =
            ServerUrl::parse(url).map_err(|problem| problem.at(&origin(DATABASE_URL), ""))?.database;
        let user = self.0.get("LANDLORD_USER").map_or("web", String::as_str);
        let password = "LANDLORD_PASSWORD";
        if !self.0.contains_key(password) {
            let problem =
                Problem::new("is not set", format!("set it to the password that `{user}` logs in with"));
            return Err(problem.at(&origin(password), ""));
        }
        let short_forms: [(&str, &[&str]); 7] = [
            (DATABASE_URL, &["databases", &database, "url"]),
            ("LANDLORD_MAX_CONNECTIONS", &["databases", &database, "max_connections"]),
            ("LANDLORD_SEAL_KEY", &["databases", &database, "seal_key"]),
            ("LANDLORD_TENANT_CONNECTIONS", &["tiers", "default", "max_connections"]),
            ("LANDLORD_CATALOG_URL", &["catalog", "url"]),
            (password, &["users", user, "password"]),
            ("LANDLORD_ADMIN_PASSWORD", &["users", "admin", "password"]),
        ];
        set(&mut root, DATABASE_URL, &["tiers", "default", "weight"], "1")?;
        for (name, path) in short_forms {
            if let Some(value) = self.0.get(name) {
                set(&mut root, name, path, value)?;
            }
        }
        set(&mut root, password, &["users", user, "tenants"], "*")?;
        if self.0.contains_key("LANDLORD_ADMIN_PASSWORD") {
            set(&mut root, "LANDLORD_ADMIN_PASSWORD", &["users", "admin", "admin"], "true")?;
        }
        self.add_tenants(&mut root).map(|()| root)
    }

    /// From `acme=1,globex=2`. A tenant with no `=` has its name for an id.
    fn add_tenants(&self, root: &mut Node) -> Result<()> {
        const NAME: &str = "LANDLORD_TENANTS";
        let items = self.0.get(NAME).into_iter().flat_map(|list| list.split([',', '\n']));
        let mut seen = std::collections::HashSet::new();
        for item in items.map(str::trim).filter(|item| !item.is_empty()) {
            let (name, id) = item.split_once('=').map_or((item, item), |(name, id)| (name.trim(), id.trim()));
            if !seen.insert(name) {
                return Err(Problem::new("is listed twice", "keep one of the two").at(&origin(NAME), name));
            }
            set(root, NAME, &["tenants", name, "id"], id)?;
            set(root, NAME, &["tenants", name, "tier"], "default")?;
        }
        Ok(())
    }
}

fn origin(variable: &str) -> Origin {
    Origin::Variable(variable.into())
}

fn set(root: &mut Node, variable: &str, path: &[&str], value: &str) -> Result<()> {
    let origin = origin(variable);
    root.set(path, value, &origin).map_err(|problem| problem.at(&origin, path.join(".")))
}
