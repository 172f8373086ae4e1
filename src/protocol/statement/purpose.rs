//! What one statement is for, as far as choosing a tenant is concerned.

use super::Ending;
use super::lexer::{Lexer, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Opens a transaction, sets up the session or clears it. No tenant's data can matter to it.
    Setup,
    Savepoint,
    /// COMMIT or ROLLBACK, chained or not.
    End(Ending),
    Work,
}

/// `word` is the statement's first, in lower case, and `rest` stands after it.
pub(super) fn of(word: &[u8], mut rest: Lexer<'_>) -> Purpose {
    match word {
        b"savepoint" => Purpose::Savepoint,
        b"rollback" if rest.eat(&["prepared"]) => Purpose::Work,
        b"begin" | b"start" | b"release" | b"rollback" | b"set" | b"reset" | b"discard" | b"close"
        | b"unlisten" | b"deallocate" => Purpose::Setup,
        b"select" if only_sets(rest) => Purpose::Setup,
        _ => Purpose::Work,
    }
}

/// Whether a SELECT is certain to call `set_config` or `pg_advisory_unlock_all`, and reaches no table.
fn only_sets(rest: Lexer<'_>) -> bool {
    const CLAUSES: [&str; 9] = ["into", "where", "having", "limit", "offset", "fetch", "case", "and", "or"];
    const PURE: [&str; 10] = [
        "cast",
        "coalesce",
        "concat",
        "current_setting",
        "format",
        "lower",
        "now",
        "nullif",
        "upper",
        "varchar",
    ];
    let is_setter = |token: Token<'_>| token.is("set_config") || token.is("pg_advisory_unlock_all");
    // Most statements are told apart by their first word.
    if !rest.peek().is_some_and(|first| is_setter(first) || first.is("pg_catalog")) {
        return false;
    }
    let (mut previous, mut sets, mut depth) = (Token::Symbol(b';'), false, 0_usize);
    for token in rest.take_while(|token| *token != Token::Symbol(b';')) {
        let is_among = |words: &[&str], token: Token<'_>| words.iter().any(|word| token.is(word));
        match token {
            Token::Symbol(b'(') => {
                let is_call = matches!(previous, Token::Word(_) | Token::Name(_));
                if if is_setter(previous) { depth > 0 } else { is_call && !is_among(&PURE, previous) } {
                    return false;
                }
                (sets, depth) = (sets || is_setter(previous), depth + 1);
            }
            Token::Symbol(b')') => depth = depth.saturating_sub(1),
            _ if is_among(&["from", "table"], token) || depth == 0 && is_among(&CLAUSES, token) => {
                return false;
            }
            _ => {}
        }
        previous = token;
    }
    sets
}
