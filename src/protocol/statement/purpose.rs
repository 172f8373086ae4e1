//! What one statement is for, and whether it may write, as far as its text tells.

use super::lexer::{Lexer, Token};
use super::scanner::folded;
use super::{Class, Ending};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Opens a transaction, sets up the session or clears it. No tenant's data can matter to it.
    Setup,
    Savepoint,
    /// COMMIT or ROLLBACK, chained or not.
    End(Ending),
    Read,
    /// It writes, or calls a function that might.
    Write,
}

/// Words that stand before a parenthesis without being a function that writes.
const HARMLESS: &str = " abs age all and any array array_agg array_length as avg between bool_and bool_or by case cast \
    ceil char coalesce concat count current_setting date date_part date_trunc decimal dense_rank distinct else except \
    exists explain extract filter floor format from generate_series greatest group having ilike in intersect interval \
    is join json_agg json_build_object jsonb_agg jsonb_build_object lag lateral lead least left length like limit lower \
    materialized max md5 min not now nullif numeric offset on or over pg_advisory_lock pg_advisory_xact_lock \
    pg_backend_pid pg_sleep pg_sleep_for position random rank repeat replace right round row row_number row_to_json \
    select set_config some string_agg substr substring sum then timestamp to_char to_json to_jsonb trim union unnest \
    upper using values varchar when where copy ";

fn is_harmless(word: Token<'_>) -> bool {
    let mut space = [0; 32];
    let word = folded(word, &mut space);
    HARMLESS.as_bytes().split(|&byte| byte == b' ').any(|known| !known.is_empty() && known == word)
}

/// `rest` stands after the statement's `first` token.
pub(super) fn of(first: Token<'_>, class: Class, rest: Lexer<'_>) -> Purpose {
    match folded(first, &mut [0; 32]) {
        b"commit" if { rest }.eat(&["prepared"]) => Purpose::Write,
        b"begin" | b"start" | b"release" | b"rollback" | b"set" | b"reset" | b"discard" | b"close"
        | b"unlisten" | b"deallocate" => Purpose::Setup,
        b"savepoint" => Purpose::Savepoint,
        b"select" if only_sets(rest) => Purpose::Setup,
        b"show" | b"lock" | b"listen" | b"fetch" | b"move" => Purpose::Read,
        b"insert" | b"update" | b"delete" | b"merge" => Purpose::Write,
        b"explain" | b"copy" => of_query(first, rest),
        _ if class == Class::Plain => of_query(first, rest),
        _ => Purpose::Write,
    }
}

/// Whether a SELECT is certain to call `set_config` or `pg_advisory_unlock_all`, and reaches no table.
fn only_sets(rest: Lexer<'_>) -> bool {
    const CLAUSES: [&str; 9] = ["into", "where", "having", "limit", "offset", "fetch", "case", "and", "or"];
    let (mut previous, mut sets, mut depth) = (Token::Symbol(b';'), false, 0_usize);
    for token in rest.take_while(|token| *token != Token::Symbol(b';')) {
        match token {
            Token::Symbol(b'(') => {
                let is_setter = previous.is("set_config") || previous.is("pg_advisory_unlock_all");
                let is_call = matches!(previous, Token::Word(_) | Token::Name(_));
                if if is_setter { depth > 0 } else { is_call && !is_harmless(previous) } {
                    return false;
                }
                (sets, depth) = (sets || is_setter, depth + 1);
            }
            Token::Symbol(b')') => depth = depth.saturating_sub(1),
            _ if token.is("from")
                || token.is("table")
                || depth == 0 && CLAUSES.iter().any(|word| token.is(word)) =>
            {
                return false;
            }
            _ => {}
        }
        previous = token;
    }
    sets
}

fn of_query(first: Token<'_>, rest: Lexer<'_>) -> Purpose {
    let (mut before, mut previous, mut depth) = (Token::Symbol(b';'), first, 0_usize);
    for token in rest.take_while(|token| *token != Token::Symbol(b';')) {
        let writes = match token {
            Token::Symbol(b'(') => {
                depth += 1;
                // In `(…) t (a, b)`, `AS t (a, b)`, `WITH t (a, b)` and `COPY t (a, b)` the name is no function's.
                let is_table = before == Token::Symbol(b')')
                    || ["as", "with", "recursive", "copy"].iter().any(|word| before.is(word));
                matches!(previous, Token::Word(_) | Token::Name(_)) && !is_table && !is_harmless(previous)
            }
            Token::Symbol(b')') => {
                depth = depth.saturating_sub(1);
                false
            }
            _ if token.is("update") => !previous.is("for") && !previous.is("key"),
            _ if token.is("from") => first.is("copy") && depth == 0,
            _ => ["into", "delete", "execute"].iter().any(|word| token.is(word)),
        };
        if writes {
            return Purpose::Write;
        }
        (before, previous) = (previous, token);
    }
    Purpose::Read
}
