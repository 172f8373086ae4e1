//! The keywords that begin and end the places where a query names relations.

use super::nesting::Level;
use super::{After, Command, Effects, Identifier, Language, Lexer, Qualified, Scanner, Token};

impl Scanner<'_> {
    /// Acts on `word` if it is a keyword here, and says what the next word comes after.
    pub(super) fn keyword(
        &mut self,
        word: &Identifier,
        after: After,
        expects_relation: bool,
    ) -> Option<After> {
        let level = self.query.level;
        let query = Level { is_query: true, ..Level::default() };
        match word.bytes() {
            b"select" => {
                self.begin(Level { takes_into: self.language != Language::PlPgSql, ..query });
                return Some(After::ListStart);
            }
            b"as" => return Some(After::AsOrCast),
            b"values" if self.lexer.peek() == Some(Token::Symbol(b'(')) => self.begin(Level::default()),
            b"table" => {
                self.begin(Level::default());
                self.query.expects_relation = true;
            }
            b"from" if level.is_query => self.begin_from(),
            b"using" if level.takes_using => self.begin_from(),
            b"join" if level.in_from => self.begin_from(),
            b"only" | b"lateral" => self.query.expects_relation = expects_relation,
            b"rows" if expects_relation && self.lexer.eat(&["from"]) => {}
            b"distinct" => _ = self.lexer.eat(&["from"]),
            b"with" if self.lexer.eat(&["ordinality"]) => return Some(After::FromItem),
            b"with" => self.with(),
            b"into" if level.takes_into => self.query.creates_table = Some(self.select_into()),
            b"for" if self.eat_any(&["update", "share", "no", "key"]) => {
                self.note(Effects::WRITES);
                self.query.level.in_from = false;
            }
            b"where" | b"group" | b"having" | b"window" | b"order" | b"limit" | b"offset" | b"fetch"
            | b"for" | b"union" | b"intersect" | b"except" | b"returning" | b"into" | b"do" => {
                (self.query.level.in_from, self.query.level.takes_using) = (false, false);
            }
            b"on" | b"and" | b"or" | b"not" | b"in" | b"when" | b"then" | b"else" => {}
            word @ (b"insert" | b"update" | b"delete" | b"merge")
                if after != After::ListStart && !self.is_definition =>
            {
                self.write(word)?
            }
            word => self.value_keyword(word)?,
        }
        Some(After::Other)
    }

    fn value_keyword(&mut self, word: &[u8]) -> Option<()> {
        match word {
            b"case" => (self.query.open_cases, self.found.has_branches) = (self.query.open_cases + 1, true),
            b"end" => self.query.open_cases = self.query.open_cases.saturating_sub(1),
            b"coalesce" => self.found.has_branches = true,
            // `SET column = DEFAULT` computes a default, as INSERT does.
            b"default" => self.write_target(Command::Insert),
            b"commit" if self.lexer.eat(&["drop"]) => self.query.drops_on_commit = true,
            b"execute" if self.language == Language::PlPgSql => self.dynamic_sql(),
            b"current_user" | b"current_role" | b"session_user" | b"system_user" | b"user"
            | b"current_schema" | b"current_date" | b"current_time" | b"current_timestamp" | b"localtime"
            | b"localtimestamp" => {
                self.note(Effects::VARIES);
                // `user` also serves as a table's alias, and `current_schema` as a function.
                self.lexer.peek().filter(|next| *next != Token::Symbol(b'.'))?;
            }
            _ => return None,
        }
        Some(())
    }

    pub(super) fn begin(&mut self, level: Level) {
        self.query.begin(level);
        if self.query.recursive_at.is_none() {
            std::mem::take(&mut self.query.undecided).into_iter().for_each(|table| self.read_table(table));
        }
    }

    fn begin_from(&mut self) {
        (self.query.level.in_from, self.query.level.takes_using) = (true, false);
        self.query.expects_relation = true;
    }

    pub(super) fn read_table(&mut self, table: Qualified) {
        match table.schema {
            None if self.query.is_common_table(&table.name) => {}
            None if self.query.recursive_at.is_some() => self.query.undecided.push(table),
            _ => self.relation(&table, Command::Select, true),
        }
    }

    fn with(&mut self) {
        if self.lexer.eat(&["recursive"]) {
            self.query.recursive_at = self.query.recursive_at.or(Some(self.query.depth()));
        }
        self.common_table();
    }

    /// Reads the name of a CTE, if one comes next.
    pub(super) fn common_table(&mut self) {
        let mut ahead = self.lexer;
        let Some(name) = ahead.next().and_then(Identifier::of) else { return };
        let after_name = ahead;
        let has_query = ahead.eat_symbol(b'(')
            || ahead.eat(&["as"])
                && ahead
                    .next()
                    .is_some_and(|it| it == Token::Symbol(b'(') || it.is("not") || it.is("materialized"));
        if has_query {
            self.lexer = after_name;
            self.query.level = Level { in_with: true, ..Level::default() };
            self.query.define(name);
        }
    }

    /// Reads the target of a statement that writes. None if `verb`, which is not reserved, begins none.
    fn write(&mut self, verb: &[u8]) -> Option<()> {
        let mut ahead = self.lexer;
        let (command, has_target) = match verb {
            b"update" if ahead.eat(&["set"]) => {
                self.query.level.in_from = false;
                self.write_target(Command::Update);
                return Some(());
            }
            b"update" => (Command::Update, is_update(ahead)),
            b"delete" => (Command::Delete, ahead.eat(&["from"])),
            b"insert" if ahead.peek() == Some(Token::Symbol(b'(')) => return Some(()),
            b"insert" => (Command::Insert, ahead.eat(&["into"])),
            _ => (Command::Select, ahead.eat(&["into"])),
        };
        has_target.then_some(())?;
        ahead.eat(&["only"]);
        let is_enclosed = ahead.eat_symbol(b'(');
        let table = Qualified::read(&mut ahead)?;
        let _ = is_enclosed && ahead.eat_symbol(b')');
        self.lexer = ahead;
        let takes_using = matches!(command, Command::Delete | Command::Select);
        self.begin(Level { is_query: command == Command::Update, takes_using, ..Level::default() });
        self.query.target = Some(table);
        self.relation(&table, command, true);
        if verb == b"merge" {
            [Command::Insert, Command::Update, Command::Delete]
                .into_iter()
                .for_each(|it| self.write_target(it));
        }
        Some(())
    }

    fn write_target(&mut self, command: Command) {
        if let Some(table) = self.query.target {
            self.relation(&table, command, false);
        }
    }
}

/// Whether a table, perhaps an alias, and SET come next.
fn is_update(mut rest: Lexer<'_>) -> bool {
    rest.eat(&["only"]);
    rest.eat_symbol(b'(');
    let is_other = |token: &Token<'_>| !matches!(token, Token::Symbol(b';' | b','));
    Qualified::read(&mut rest).is_some() && rest.take_while(is_other).take(6).any(|token| token.is("set"))
}
