//! Walks a text statement by statement, and classifies each by its opening words.

use super::dialect::Dialect;
use super::lexer::{Lexer, Token};
use super::{
    Access, Class, Effect, Ending, LIMITS_SETTING, Located, MAX_EFFECTS, MAX_STATEMENTS, Modes, Part,
    PinReason, Purpose, Scan, Setter, Verb, is_ping, purpose, settings,
};

/// Scans the text of a Query or Parse.
pub fn scan(text: &[u8], dialect: Dialect) -> Scan {
    let mut lexer = Lexer::new(text, dialect);
    let mut scan = Scan {
        class: Class::Control,
        leaves_block: None,
        modes: None,
        effects: Vec::new(),
        setter: None,
        is_ping: is_ping(lexer),
        first: None,
        others: Vec::new(),
    };
    let (mut index, mut marks) = (0, Vec::new());
    while let Some(first) = lexer.next() {
        if first == Token::Symbol(b';') {
            continue;
        }
        let start = lexer.span().start;
        let mut found = Found::default();
        let class = found.opening(first, lexer);
        let purpose =
            found.ends.map_or_else(|| purpose::of(folded(first, &mut [0; 32]), lexer), Purpose::End);
        if (index, class, purpose) == (0, Class::Plain, Purpose::Setup) {
            scan.setter = Setter::read(lexer).map(Box::new);
        }
        let end = found.body(first, class, &mut lexer);
        let part = Part { index, class, purpose, span: start..end };
        if index == 0 {
            scan.first = Some(part)
        } else {
            scan.others.push(part)
        }
        if index == 0 {
            (scan.class, scan.modes) = (class, found.modes);
        } else if (scan.class, class) != (Class::Plain, Class::Plain) {
            scan.class = Class::Mixed;
        }
        if matches!(class, Class::Begin(_) | Class::End(_)) {
            scan.leaves_block = Some(matches!(class, Class::Begin(_)));
        }
        found.marks.retain(|mark| !marks.contains(mark));
        marks.extend_from_slice(&found.marks);
        let locate = |effect| Located { effect, index, span: start..end };
        scan.effects.extend(found.marks.into_iter().chain(found.effects).map(locate));
        if scan.effects.len() > MAX_EFFECTS || index >= MAX_STATEMENTS {
            scan.effects.push(locate(Effect::TooMany));
            break;
        }
        index += 1;
    }
    scan
}

/// What one statement has shown so far.
#[derive(Default)]
struct Found {
    modes: Option<Modes>,
    ends: Option<Ending>,
    /// Effects that mean the same however often a text has them.
    marks: Vec<Effect>,
    effects: Vec<Effect>,
}

/// A short word in lower case, to match keywords against.
fn folded<'a>(token: Token<'_>, space: &'a mut [u8; 32]) -> &'a [u8] {
    let (Token::Word(word) | Token::Name(word)) = token else { return &[] };
    let Some(space) = space.get_mut(..word.len()) else { return &[] };
    space.copy_from_slice(word);
    space.make_ascii_lowercase();
    space
}

/// Rules out most words by their first letter and length, which is cheaper than [`Found::word`].
fn may_have_effect(word: &[u8]) -> bool {
    let first = word.first().map(u8::to_ascii_lowercase);
    matches!(
        (first, word.len()),
        (Some(b's'), 10) | (Some(b'p'), 16..) | (Some(b't' | b'd' | b'h'), 4 | 9) | (Some(b'e'), 7)
    )
}

impl Found {
    fn with(&mut self, effect: Effect, class: Class) -> Class {
        match effect {
            Effect::Set { .. } | Effect::Reset { .. } | Effect::Names(..)
                if self.effects.len() > MAX_EFFECTS => {}
            Effect::Set { .. } | Effect::Reset { .. } | Effect::Names(..) => self.effects.push(effect),
            Effect::Listen | Effect::Unlisten(_) => self.effects.push(effect),
            _ if self.marks.contains(&effect) => {}
            _ => self.marks.push(effect),
        }
        class
    }

    fn ending(&mut self, mut rest: Lexer<'_>, ending: Ending) -> Class {
        let _ = rest.eat(&["work"]) || rest.eat(&["transaction"]);
        let chains = !rest.eat(&["and", "no", "chain"]) && rest.eat(&["and", "chain"]);
        self.ends = rest.at_statement_end().then_some(ending);
        if self.ends.is_some() && !chains { Class::End(ending) } else { Class::Control }
    }

    fn opening(&mut self, first: Token<'_>, mut rest: Lexer<'_>) -> Class {
        match folded(first, &mut [0; 32]) {
            b"select" | b"insert" | b"update" | b"delete" | b"merge" | b"with" | b"values" | b"table" => {
                Class::Plain
            }
            b"" if first == Token::Symbol(b'(') => Class::Plain,
            b"begin" => {
                let _ = rest.eat(&["work"]) || rest.eat(&["transaction"]);
                self.modes(rest, Class::Begin("BEGIN"))
            }
            b"start" if rest.eat(&["transaction"]) => self.modes(rest, Class::Begin("START TRANSACTION")),
            b"commit" | b"end" => self.ending(rest, Ending::Commit),
            b"rollback" | b"abort" => self.ending(rest, Ending::Rollback),
            b"set" if rest.eat_undotted(&["transaction"]) => self.modes(rest, Class::SetLocal),
            b"set" => settings::set(rest, &mut self.effects),
            b"reset" => self.with(settings::reset(rest), Class::Control),
            b"show" if settings::name(&mut rest).is_some_and(|name| name == LIMITS_SETTING) => {
                self.with(Effect::ReadsLimits, Class::Utility)
            }
            b"show" | b"savepoint" | b"release" | b"lock" | b"notify" | b"checkpoint" | b"close" => {
                Class::Control
            }
            b"listen" => self.with(Effect::Listen, Class::Control),
            b"unlisten" => {
                let name = rest.next().and_then(Token::identifier);
                let name = name.filter(|name| name.is_ascii() && rest.at_statement_end());
                self.with(Effect::Unlisten(name), Class::Control)
            }
            b"discard" if rest.eat(&["all"]) => self.with(Effect::DiscardsAll, Class::Utility),
            b"copy" => Class::Copy,
            b"prepare" => self.prepare(rest),
            b"execute" => self.names(Verb::Execute, rest),
            b"deallocate" => self.deallocate(rest),
            _ => Class::Utility,
        }
    }

    /// Reads transaction modes. The pooler may answer a statement of `class` itself, so only known ones pass.
    fn modes(&mut self, mut rest: Lexer<'_>, class: Class) -> Class {
        const OTHERS: [&[&str]; 5] = [
            &["isolation", "level", "repeatable", "read"],
            &["isolation", "level", "read", "committed"],
            &["isolation", "level", "read", "uncommitted"],
            &["deferrable"],
            &["not", "deferrable"],
        ];
        while !rest.at_statement_end() {
            let modes = self.modes.get_or_insert_default();
            if rest.eat(&["read", "only"]) {
                modes.access = Some(Access::ReadOnly);
            } else if rest.eat(&["read", "write"]) {
                modes.access = Some(Access::ReadWrite);
            } else if rest.eat(&["isolation", "level", "serializable"]) {
                modes.is_serializable = true;
            } else if !OTHERS.iter().any(|mode| rest.eat(mode)) {
                return Class::Control;
            }
            if rest.eat_symbol(b',') && rest.at_statement_end() {
                return Class::Control;
            }
        }
        class
    }

    fn prepare(&mut self, rest: Lexer<'_>) -> Class {
        let mut ahead = rest;
        if ahead.eat(&["transaction"]) && !ahead.eat(&["as"]) && !ahead.eat_symbol(b'(') {
            return Class::Control;
        }
        self.marks.push(Effect::Pins(PinReason::Prepared));
        self.names(Verb::Prepare, rest)
    }

    fn deallocate(&mut self, mut rest: Lexer<'_>) -> Class {
        let mut ahead = rest;
        if ahead.eat(&["prepare"]) && !ahead.at_statement_end() {
            rest = ahead;
        }
        if rest.eat(&["all"]) {
            self.with(Effect::DeallocatesAll, Class::Utility)
        } else {
            self.names(Verb::Deallocate, rest)
        }
    }

    fn names(&mut self, verb: Verb, mut rest: Lexer<'_>) -> Class {
        if let Some(name) = rest.next().and_then(Token::identifier) {
            self.with(Effect::Names(verb, name), Class::Utility);
        }
        Class::Utility
    }

    /// Reads to the end of the statement, and returns where its last token ends.
    fn body(&mut self, first: Token<'_>, class: Class, lexer: &mut Lexer<'_>) -> usize {
        let (mut previous, mut end) = (first, lexer.span().end);
        // Rules keep semicolons inside parentheses, and functions inside BEGIN ATOMIC … END.
        let mut depth = usize::from(first == Token::Symbol(b'('));
        let mut atomic = false;
        while let Some(token) = lexer.next() {
            match token {
                Token::Symbol(b';') if depth == 0 && !atomic => break,
                Token::Symbol(b'(') => depth += 1,
                Token::Symbol(b')') => depth = depth.saturating_sub(1),
                Token::Text(text, _) if text.eq_ignore_ascii_case(LIMITS_SETTING.as_bytes()) => {
                    self.with(Effect::ReadsLimits, class);
                }
                Token::Word(_) if atomic => {
                    atomic = !(token.is("end") && (previous == Token::Symbol(b';') || previous.is("atomic")));
                }
                Token::Word(_) if depth == 0 && token.is("atomic") => {
                    atomic = first.is("create") && previous.is("begin")
                }
                Token::Word(word) | Token::Name(word) if may_have_effect(word) => {
                    self.word(token, previous, first, class, lexer)
                }
                _ => {}
            }
            (previous, end) = (token, lexer.span().end);
        }
        end
    }

    fn word(
        &mut self,
        token: Token<'_>,
        previous: Token<'_>,
        first: Token<'_>,
        class: Class,
        rest: &Lexer<'_>,
    ) {
        let runs = class == Class::Plain;
        let effect = match folded(token, &mut [0; 32]) {
            b"set_config" if runs => settings::set_config(*rest),
            b"pg_advisory_lock"
            | b"pg_advisory_lock_shared"
            | b"pg_try_advisory_lock"
            | b"pg_try_advisory_lock_shared"
                if runs =>
            {
                Some(Effect::Pins(PinReason::AdvisoryLock))
            }
            b"temp" | b"temporary"
                if ["create", "local", "global", "replace"].iter().any(|word| previous.is(word)) =>
            {
                Some(Effect::Pins(PinReason::TempTable))
            }
            b"drop" if previous.is("commit") => {
                self.marks.retain(|effect| *effect != Effect::Pins(PinReason::TempTable));
                None
            }
            b"hold" if first.is("declare") && previous.is("with") => Some(Effect::Pins(PinReason::Cursor)),
            b"execute" if first.is("explain") || previous.is("as") && first.is("create") => {
                self.names(Verb::Execute, *rest);
                None
            }
            _ => None,
        };
        if let Some(effect) = effect {
            self.with(effect, class);
        }
    }
}
