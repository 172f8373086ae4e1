//! Keeps what a client's RESET must not take: the tenant, the seal, and the settings that the session began with.

use std::fmt::Write;

use super::joined::Link;
use crate::protocol::seal;
use crate::protocol::session::pipeline::Disposition;
use crate::protocol::session::rules::{Binding, lookup};
use crate::protocol::session::server::Portal;
use crate::protocol::session::setup::layered;
use crate::protocol::statement::Scope;
use crate::protocol::wire::Setting;

/// Text as an SQL expression that means the same in every encoding and quoting mode.
pub(super) fn expression(text: &str) -> String {
    format!("pg_catalog.convert_from(pg_catalog.decode('{}', 'hex'), 'UTF8')", hex::encode(text))
}

impl Link<'_> {
    /// What a RESET of `name`, or of all, would lose that a private connection keeps: the login's settings and
    /// the tenant's.
    pub(super) fn lost_by_reset(&self, name: Option<&str>) -> Vec<Setting> {
        let Some(context) = self.context() else { return Vec::new() };
        let is_reset = |setting: &&Setting| name.map_or(setting.0 != "role", |name| setting.0 == name);
        let mut lost: Vec<Setting> =
            layered(&context.settings, &self.session.settings.startup_under(context))
                .filter(is_reset)
                .cloned()
                .collect();
        let setting = &*self.session.rules.tenant_setting;
        if self.session.binding == Binding::Fixed
            && name.is_none_or(|name| name == setting)
            && lookup(&lost, setting).is_none()
        {
            lost.push((setting.to_owned(), context.id.to_string()));
        }
        lost
    }

    fn loses_seal(&self, name: Option<&str>) -> bool {
        !self.server.setup.seal().is_empty() && name.is_none_or(|name| name == seal::SETTING)
    }

    /// Puts back, after the Execute of a RESET, what it should not have taken.
    pub(super) fn restore(&mut self, name: Option<&str>, scope: Scope) {
        for (name, value) in self.lost_by_reset(name) {
            self.server.set(&name, &value, scope, Portal::Internal, Disposition::Swallow);
        }
        if self.loses_seal(name) {
            self.put_back_seal(scope);
        }
    }

    /// A DO block to stand in for a RESET inside a Query. The seal is carried over in a variable, so that it
    /// appears in no query text.
    pub(super) fn keeping_block(&self, name: Option<&str>, scope: Scope) -> Option<String> {
        let (lost, loses_seal) = (self.lost_by_reset(name), self.loses_seal(name));
        if lost.is_empty() && !loses_seal {
            return None;
        }
        let (local, setting) = (scope == Scope::Transaction, seal::SETTING);
        let mut block = format!(
            "DO $$DECLARE seal pg_catalog.text := pg_catalog.current_setting('{setting}', true); BEGIN "
        );
        // A value such as a DateStyle of `ISO` changes only a part of the one before it.
        match name.map(expression) {
            Some(name) => block += &format!("PERFORM pg_catalog.set_config({name}, NULL, {local}); "),
            None => block += "RESET ALL; ",
        }
        for (name, value) in lost {
            let _ = write!(
                block,
                "PERFORM pg_catalog.set_config({}, {}, {local}); ",
                expression(&name),
                expression(&value)
            );
        }
        if loses_seal {
            let _ = write!(block, "PERFORM pg_catalog.set_config('{setting}', seal, {local}); ");
        }
        Some(block + "END$$")
    }
}
