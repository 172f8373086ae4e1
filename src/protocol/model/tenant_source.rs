//! How closely a value in a policy follows the current tenant.

use foldhash::HashMap;

use super::catalog::{Catalog, FIRST_USER_OID, Oid, Source};
use super::code::Code;
use super::effects::Effects;
use super::expression::{BOOLEAN, Expression, Value};
use super::graph::Closure;
use super::names::{Names, Reference, UseTarget};
use crate::protocol::statement::{Dialect, Lexer, Token};

/// A longer chain of getters, or a cycle, counts as [`TenantSource::Derived`].
const MAX_DEPTH: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TenantSource {
    /// The tenant plays a part in it, as in a look-up.
    Derived,
    /// It is worked out from the tenant alone, as `'org_' || tenant` is.
    Transformed,
    /// It is the tenant, but may be something else when there is none.
    WithFallback,
    Exact,
}

pub(super) struct TenantSources<'a> {
    catalog: &'a Catalog,
    names: &'a Names,
    code: &'a Code,
    closure: &'a Closure,
    known: HashMap<Reference, TenantSource>,
}

impl<'a> TenantSources<'a> {
    pub(super) fn new(
        catalog: &'a Catalog,
        names: &'a Names,
        (code, closure): (&'a Code, &'a Closure),
    ) -> Self {
        Self { catalog, names, code, closure, known: HashMap::default() }
    }

    /// None if the tenant plays no part in it.
    pub(super) fn of_value(&mut self, value: &Value) -> Option<TenantSource> {
        match value {
            Value::Setting(name) => (*name == self.names.tenant_setting).then_some(TenantSource::Exact),
            Value::Call(oid) => self.of_function(Reference::Object(self.names.functions.position(*oid)?), 0),
            Value::Computed(expression) => {
                let is_plain = expression.has_branches
                    && expression.relations.is_empty()
                    && expression.reads.iter().all(|name| *name == self.names.tenant_setting);
                let best = match expression.has_arithmetic {
                    _ if !is_plain => TenantSource::Derived,
                    true => TenantSource::Transformed,
                    false if self.has_fallback(expression) => TenantSource::WithFallback,
                    false => TenantSource::Exact,
                };
                let calls = expression.functions.iter().filter_map(|oid| self.of_value(&Value::Call(*oid)));
                let source = calls.fold(best, TenantSource::min);
                self.is_read_by(expression).then_some(source)
            }
        }
    }

    /// Whether a default is the tenant.
    pub(super) fn is_tenant(&mut self, default: &Expression) -> bool {
        let mut sources = default.functions.iter().filter_map(|oid| self.of_value(&Value::Call(*oid)));
        sources.all(|source| source >= TenantSource::WithFallback)
            && self.is_read_by(default)
            && !default.has_arithmetic
            && default.reads.iter().all(|name| *name == self.names.tenant_setting)
    }

    /// Whether a function does no more than compare its argument with the tenant.
    pub(super) fn is_comparison(&mut self, function: Oid) -> bool {
        const OTHERS: [&str; 9] = ["or", "not", "is", "isnull", "if", "case", "in", "like", "exception"];
        let Some(position) = self.names.functions.position(function) else { return false };
        let Some(body) = self.code.functions.get(&position) else { return false };
        let is_one_equality = match &self.catalog.functions[position].source {
            Source::Parsed(it) => !it.has_logic && it.functions.iter().any(|oid| self.is_equality(*oid)),
            Source::Sql(text) | Source::PlPgSql(text) => {
                let tokens = Lexer::new(text.as_bytes(), Dialect::default());
                let is_other = |token: Token<'_>| {
                    matches!(token, Token::Symbol(b'<' | b'>' | b'!' | b'~'))
                        || OTHERS.iter().any(|word| token.is(word))
                };
                tokens.filter(|token| *token == Token::Symbol(b'=')).count() == 1 && !{ tokens }.any(is_other)
            }
            _ => false,
        };
        let mut is_exact = |target: &UseTarget| match target {
            UseTarget::Function(it) => self.of_function(*it, 0).is_none_or(|it| it == TenantSource::Exact),
            _ => false,
        };
        is_one_equality
            && body.targets.iter().all(&mut is_exact)
            && body.findings.mentions.is_empty()
            && self.effects(Reference::Object(position)).has(Effects::READS_TENANT)
            && !self.body_has_fallback(position)
    }

    /// Whether `function` is that of an operator `=`.
    pub(super) fn is_equality(&self, function: Oid) -> bool {
        let is_built_in =
            |at: usize| function < FIRST_USER_OID && self.catalog.functions[at].name.ends_with("eq");
        self.names.functions.position(function).is_some_and(is_built_in)
            || self
                .catalog
                .operators
                .iter()
                .any(|it| it.function == function && it.symbol.as_deref() == Some("="))
    }

    /// Whether it has something to give in place of the tenant, other than NULL or the empty string.
    fn has_fallback(&self, expression: &Expression) -> bool {
        let mut functions = expression.functions.iter().filter_map(|oid| self.names.functions.position(*oid));
        expression.constants.iter().any(|it| !it.eq_ignore_ascii_case(self.names.tenant_setting.as_bytes()))
            || expression.effects.has(Effects::VARIES)
            || functions.any(|at| self.is_other_source(Reference::Object(at)))
    }

    /// Whether it is a function of the users' that does not read the tenant.
    fn is_other_source(&self, function: Reference) -> bool {
        let position = match function {
            Reference::Object(position) => Some(position),
            Reference::Name(name, schema) => self.names.functions.members(name, schema).next(),
        };
        position.is_some_and(|at| {
            matches!(
                &self.catalog.functions[at].source,
                Source::Sql(_) | Source::PlPgSql(_) | Source::Parsed(_)
            )
        }) && !self.effects(function).has(Effects::READS_TENANT)
    }

    fn body_has_fallback(&self, position: usize) -> bool {
        let text = match &self.catalog.functions[position].source {
            Source::Parsed(expression) => return self.has_fallback(expression),
            Source::Sql(text) | Source::PlPgSql(text) => text,
            _ => return true,
        };
        let (setting, mut is_raising) = (self.names.tenant_setting.as_bytes(), false);
        let is_value = |token: Token<'_>| {
            is_raising = token.is("raise") || is_raising && token != Token::Symbol(b';');
            !is_raising
                && match token {
                    Token::Text(it, _) | Token::Verbatim(it) => {
                        !it.is_empty() && !it.eq_ignore_ascii_case(setting)
                    }
                    Token::Number(_) | Token::Unread => true,
                    _ => {
                        ["current_user", "session_user", "current_role", "user"].iter().any(|it| token.is(it))
                    }
                }
        };
        let mut targets = self.code.functions.get(&position).into_iter().flat_map(|body| &body.targets);
        Lexer::new(text.as_bytes(), Dialect::default()).any(is_value)
            || targets.any(|it| matches!(it, UseTarget::Function(it) if self.is_other_source(*it)))
    }

    /// Whether `value` follows the tenant's setting with no regard for the seal.
    pub(super) fn is_forgeable(&self, value: &Value) -> bool {
        match value {
            Value::Setting(_) => true,
            Value::Call(oid) => self.calls(&[*oid], Effects::READS_TENANT_UNSEALED),
            Value::Computed(expression) => self.setting_is_read_by(expression),
        }
    }

    /// Whether `expression` reads the tenant, itself or through a function.
    pub(super) fn is_read_by(&self, expression: &Expression) -> bool {
        self.setting_is_read_by(expression) || self.calls(&expression.functions, Effects::READS_TENANT)
    }

    /// The same, not counting the reads that verify the seal.
    pub(super) fn setting_is_read_by(&self, expression: &Expression) -> bool {
        expression.reads.contains(&self.names.tenant_setting)
            || self.calls(&expression.functions, Effects::READS_TENANT_UNSEALED)
    }

    /// Whether `expression` queries a table with row security, whose own policies may then confine it.
    pub(super) fn has_secured_table(&self, expression: &Expression) -> bool {
        let mut tables =
            expression.relations.iter().filter_map(|(oid, _)| self.names.relations.position(*oid));
        tables.any(|position| self.catalog.relations[position].has_row_security)
    }

    /// Whether `function` is `landlord.is_exempt`.
    pub(super) fn is_exemption(&self, function: Oid) -> bool {
        self.is_ours(function, "is_exempt")
    }

    /// Whether `function` is the one of this name in the `landlord` schema.
    pub(super) fn is_ours(&self, function: Oid, name: &str) -> bool {
        let schema = self.names.schemas.get(&b"landlord"[..]);
        let function = self.names.functions.position(function).map(|at| &self.catalog.functions[at]);
        function.is_some_and(|it| &*it.name == name && schema == Some(&it.schema))
    }

    fn calls(&self, functions: &[Oid], effects: Effects) -> bool {
        let mut positions = functions.iter().filter_map(|oid| self.names.functions.position(*oid));
        positions.any(|position| self.effects(Reference::Object(position)).has(effects))
    }

    fn effects(&self, function: Reference) -> Effects {
        self.closure.of(self.names, UseTarget::Function(function)).effects
    }

    fn of_function(&mut self, function: Reference, depth: usize) -> Option<TenantSource> {
        if !self.effects(function).has(Effects::READS_TENANT) {
            return None;
        }
        if self.known.contains_key(&function) || depth > MAX_DEPTH {
            return Some(self.known.get(&function).copied().unwrap_or(TenantSource::Derived));
        }
        self.known.insert(function, TenantSource::Derived);
        let source = match function {
            Reference::Object(position) => self.of_body(position, depth),
            Reference::Name(name, schema) => {
                let members = self.names.functions.members(name, schema);
                members.filter_map(|at| self.of_function(Reference::Object(at), depth + 1)).min()?
            }
        };
        self.known.insert(function, source);
        Some(source)
    }

    fn of_body(&mut self, position: usize, depth: usize) -> TenantSource {
        // Only `landlord.tenant_id()` reads the tenant and has no body here.
        let Some(body) = self.code.functions.get(&position) else { return TenantSource::Exact };
        let is_derived = !body.findings.mentions.is_empty()
            || body.findings.effects.has(Effects::OPAQUE)
            || self.catalog.functions[position].result == BOOLEAN;
        let own = match body.findings.has_branches {
            _ if is_derived => TenantSource::Derived,
            _ if has_arithmetic(&self.catalog.functions[position].source) => TenantSource::Transformed,
            true if self.body_has_fallback(position) => TenantSource::WithFallback,
            _ => TenantSource::Exact,
        };
        let of_target = |target: &UseTarget| match target {
            UseTarget::Function(function) => self.of_function(*function, depth + 1),
            _ => Some(TenantSource::Derived),
        };
        body.targets.iter().filter_map(of_target).fold(own, TenantSource::min)
    }
}

fn has_arithmetic(source: &Source) -> bool {
    match source {
        Source::Parsed(expression) => expression.has_arithmetic,
        Source::Sql(text) | Source::PlPgSql(text) => {
            let mut lexer = Lexer::new(text.as_bytes(), Dialect::default());
            let mut tokens = std::iter::from_fn(|| Some((lexer.next()?, lexer.peek())));
            tokens.any(|(token, next)| {
                // PL/pgSQL declares a variable as `column%TYPE`.
                matches!(token, Token::Symbol(b'|' | b'+' | b'*' | b'/' | b'%'))
                    && !next.is_some_and(|next| next.is("type"))
            })
        }
        _ => false,
    }
}
