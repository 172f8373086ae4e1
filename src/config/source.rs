//! What a configuration was read from: the file, the environment, and the console's SET.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use super::DEFAULT_PATH;
use super::environment::Variables;
use super::error::{Origin, Problem};
use super::section::{Context, Result};
use super::text::read_text;
use super::tree::Node;

/// Kept for SET and RELOAD. It holds text, which is a tenth the size of the tree that it parses to.
#[derive(Clone)]
pub(super) struct Source {
    pub path: Arc<Path>,
    /// `None` where the variables stand in for a file.
    text: Option<Arc<str>>,
    variables: Variables,
    /// Values by dotted key, in the order given.
    assignments: Vec<(String, String)>,
}

impl Source {
    /// Only the default file may be absent, so that a mistyped path never yields some other configuration.
    pub fn load(path: &Path) -> Result<Self> {
        let variables = Variables::of_process();
        let may_be_absent = path == Path::new(DEFAULT_PATH) && variables.name_a_database();
        let text = match read_text(path) {
            Ok(text) => Some(text.into()),
            Err(error) if error.kind() == ErrorKind::NotFound && may_be_absent => None,
            Err(error) => {
                let fix = "name a UTF-8 file with --config, or write one with `landlord init`";
                let problem = Problem::new(format!("cannot be read: {error}"), fix);
                return Err(problem.at(&Origin::File(path.into()), ""));
            }
        };
        Ok(Self { path: path.into(), text, variables, assignments: Vec::new() })
    }

    /// `text` as if it were the file at `path`, with no variables.
    pub fn of_text(text: &str, path: &Path) -> Self {
        let (variables, assignments) = Default::default();
        Self { path: path.into(), text: Some(text.into()), variables, assignments }
    }

    pub fn with_assignment(&self, key: &str, value: &str) -> Self {
        let mut source = self.clone();
        source.assignments.retain(|(earlier, _)| earlier != key);
        source.assignments.push((key.to_owned(), value.to_owned()));
        source
    }

    pub fn tree(&self) -> Result<Node> {
        let mut root = match &self.text {
            Some(text) => Node::from_toml(text, &self.path)?,
            None => self.variables.simple_case()?,
        };
        self.variables.override_keys(&mut root)?;
        for (key, value) in &self.assignments {
            let origin = Origin::Elsewhere;
            root.set(&root.split_key(key), value, &origin).map_err(|problem| problem.at(&origin, key))?;
        }
        Ok(root)
    }

    pub fn context(&self) -> Context<'_> {
        Context::new(Some(self.path.parent().unwrap_or(Path::new(""))))
    }
}
