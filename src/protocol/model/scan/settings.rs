//! Reads SET, RESET, SHOW, `set_config` and `current_setting`.

use super::{Effects, Language, Lexer, Scanner, Token};
use crate::protocol::model::settings::{Assignment, Duration, NewValue};
use crate::protocol::statement::setting_name;

/// A call of `set_config` whose last argument has not come yet.
pub(super) struct OpenCall {
    /// The depth of its arguments.
    depth: usize,
    name: Option<String>,
    name_is_parameter: bool,
    commas: usize,
    duration: Duration,
    value: NewValue,
}

impl Scanner<'_> {
    pub(super) fn set(&mut self) {
        self.is_visible = self.language == Language::Statement;
        if self.lexer.eat_undotted(&["session", "characteristics"]) {
            self.note(Effects::SETS_BUILT_IN);
        } else if !self.lexer.eat_undotted(&["constraints"]) && !self.lexer.eat_undotted(&["transaction"]) {
            let is_local = self.lexer.eat_undotted(&["local"]);
            if !{ self.lexer }.eat(&["session", "authorization"]) {
                self.lexer.eat_undotted(&["session"]);
            }
            // In `format('SET app.key_%s …')` the name goes on.
            let name = setting_name(&mut self.lexer).filter(|name| {
                !name.contains('.') || self.lexer.eat_symbol(b'=') || self.eat_any(&["to", "from"])
            });
            let duration = if is_local { Duration::Transaction } else { Duration::Session };
            let value = self.lexer.peek().and_then(Token::constant);
            let value = value.map_or(NewValue::Computed, |it| NewValue::Constant(it.into()));
            self.assign(Assignment { name, duration, value });
        }
        self.skip_statement();
    }

    pub(super) fn reset(&mut self) {
        self.is_visible = self.language == Language::Statement;
        if self.lexer.eat_undotted(&["all"]) {
            self.note(Effects::SETS_BUILT_IN | Effects::CHANGES_CONSTANTS);
            self.note((Effects::SETS_TENANT | Effects::CHANGES_PATH).when(!self.is_visible));
        } else {
            let name = setting_name(&mut self.lexer);
            self.assign(Assignment { name, duration: Duration::Session, value: NewValue::Computed });
        }
        self.skip_statement();
    }

    pub(super) fn show(&mut self) {
        if let Some(name) = setting_name(&mut self.lexer) {
            self.found.read(&name, &self.names.tenant_setting);
        }
        self.skip_statement();
    }

    fn assign(&mut self, assignment: Assignment) {
        if self.is_visible && assignment.name.as_ref() == Some(&self.names.tenant_setting) {
            self.note(Effects::VISIBLE_STATE.when(assignment.duration == Duration::Session));
            return self.note(Effects::CHOOSES_TENANT);
        }
        let before = self.found.effects & Effects::CHANGES_VIEWER;
        self.found.assign(&assignment, &self.names.tenant_setting);
        if self.is_visible {
            self.found.effects = self.found.effects.without(Effects::CHANGES_VIEWER) | before;
        }
    }

    /// The lexer stands before the parenthesis.
    pub(super) fn current_setting(&mut self) {
        if self.language != Language::Statement
            && let Some(name) = first_argument(self.lexer).and_then(constant_name)
        {
            self.found.read(&name, &self.names.tenant_setting);
        }
    }

    /// The lexer stands before the parenthesis.
    pub(super) fn open_set_config(&mut self) {
        let argument = first_argument(self.lexer);
        self.query.calls.push(OpenCall {
            depth: self.query.depth() + 1,
            name: argument.and_then(constant_name),
            name_is_parameter: self.is_visible && matches!(argument, Some(Token::Parameter(_))),
            commas: 0,
            duration: Duration::Session,
            value: NewValue::Computed,
        });
    }

    /// The lexer stands after a comma.
    pub(super) fn next_argument(&mut self) {
        let depth = self.query.depth();
        let Some(call) = self.query.calls.last_mut().filter(|call| call.depth == depth) else { return };
        call.commas += 1;
        if call.commas == 1 && !self.is_visible {
            call.value = new_value(self.lexer, &self.names.tenant_setting);
        }
        let is_true = |token: Token<'_>| {
            let text = token.constant().unwrap_or_default().to_ascii_lowercase();
            token.is("true") || matches!(&text[..], b"true" | b"t" | b"on" | b"yes" | b"y" | b"1")
        };
        if call.commas == 2 && simple_argument(self.lexer).is_some_and(is_true) {
            call.duration = Duration::Transaction;
        }
    }

    /// Ends the calls whose arguments lie at `depth` or deeper.
    pub(super) fn close_set_configs(&mut self, depth: usize) {
        while let Some(call) = self.query.calls.pop_if(|call| call.depth >= depth) {
            let OpenCall { name, duration, value, name_is_parameter, .. } = call;
            if name_is_parameter {
                self.note(Effects::CHOOSES_TENANT);
                self.note(Effects::SETS_PARAMETER_NAME.when(duration == Duration::Session));
            } else {
                self.assign(Assignment { name, duration, value });
            }
        }
    }
}

/// The argument that comes next.
fn new_value(mut rest: Lexer<'_>, tenant_setting: &str) -> NewValue {
    if let Some(constant) = simple_argument(rest).and_then(Token::constant) {
        return NewValue::Constant(constant.into());
    }
    let read = rest.eat(&["current_setting"]).then(|| first_argument(rest).and_then(constant_name));
    if read.flatten().as_deref() == Some(tenant_setting) {
        NewValue::CurrentTenant
    } else {
        NewValue::Computed
    }
}

fn constant_name(token: Token<'_>) -> Option<String> {
    Some(String::from_utf8_lossy(&token.constant()?).to_ascii_lowercase())
}

/// The first argument of the call whose parenthesis comes next, if it is a single token.
pub(super) fn first_argument(mut rest: Lexer<'_>) -> Option<Token<'_>> {
    rest.next();
    simple_argument(rest)
}

/// An argument that is one token, perhaps with casts that leave it whole.
fn simple_argument(mut rest: Lexer<'_>) -> Option<Token<'_>> {
    const TYPES: [&str; 5] = ["text", "varchar", "bool", "boolean", "regclass"];
    let mut is_open = rest.eat(&["cast"]) | rest.eat_symbol(b'(');
    let argument = rest.next()?;
    loop {
        match rest.next()? {
            Token::Symbol(b')') if is_open => is_open = false,
            Token::Symbol(b',' | b')') => return Some(argument),
            token if token.is("as") || token == Token::Symbol(b':') && rest.eat_symbol(b':') => {
                rest.next().filter(|name| TYPES.iter().any(|known| name.is(known)))?;
            }
            _ => return None,
        }
    }
}
