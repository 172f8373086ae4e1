//! Reads a SELECT that does nothing but call `set_config`, closely enough for the pooler to answer it.

use super::lexer::{Lexer, Token};
use super::{Operand, Scope};

pub const TEXT: u32 = 25;
pub const VARCHAR: u32 = 1043;
const MAX_CALLS: usize = 8;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Setter {
    pub calls: Vec<Call>,
    /// The type that PostgreSQL infers for each parameter.
    pub parameters: Vec<u32>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Call {
    pub name: Operand,
    pub value: Operand,
    pub scope: Scope,
    pub column: Vec<u8>,
}

impl Setter {
    /// `rest` stands after SELECT. `None` unless PostgreSQL is certain to accept the statement.
    pub(super) fn read(mut rest: Lexer<'_>) -> Option<Self> {
        let mut setter = Self::default();
        while setter.calls.len() < MAX_CALLS {
            let call = setter.call(&mut rest)?;
            setter.calls.push(call);
            if !rest.eat_symbol(b',') {
                return rest.at_statement_end().then_some(setter);
            }
        }
        None
    }

    fn call(&mut self, rest: &mut Lexer<'_>) -> Option<Call> {
        let is_named = (!rest.eat(&["pg_catalog"]) || rest.eat_symbol(b'.')) && rest.eat(&["set_config"]);
        (is_named && rest.eat_symbol(b'(')).then_some(())?;
        let (name, value) = (self.argument(rest)?, self.argument(rest)?);
        let scope = match rest.next()? {
            flag if flag.is("true") => Scope::Transaction,
            flag if flag.is("false") => Scope::Session,
            _ => return None,
        };
        rest.eat_symbol(b')').then_some(())?;
        let column = if rest.eat(&["as"]) { label(rest)? } else { b"set_config".to_vec() };
        Some(Call { name, value, scope, column })
    }

    /// A string or the next parameter, up to its comma.
    fn argument(&mut self, rest: &mut Lexer<'_>) -> Option<Operand> {
        let token = rest.next()?;
        let is_cast = rest.eat_symbol(b':');
        let colon = rest.span().end;
        let kind = match is_cast {
            false => TEXT,
            true if !rest.eat_symbol(b':') || rest.span().start != colon => return None,
            true if rest.eat(&["varchar"]) => VARCHAR,
            true => rest.eat(&["text"]).then_some(TEXT)?,
        };
        rest.eat_symbol(b',').then_some(())?;
        match token {
            Token::Parameter(number) if usize::from(number) == self.parameters.len() + 1 => {
                self.parameters.push(kind);
                Some(Operand::Parameter(number))
            }
            Token::Number(_) if !is_cast => None,
            _ => token.constant().map(Operand::Constant),
        }
    }
}

/// PostgreSQL warns of a label that it cuts short.
fn label(rest: &mut Lexer<'_>) -> Option<Vec<u8>> {
    rest.next()?.identifier().filter(|name| name.is_ascii() && (1..super::NAME_LENGTH).contains(&name.len()))
}
