//! Tells which overload of a function a call means, as far as the number of its arguments and its constants show.

use super::{Effects, Lexer, Scanner, Token, UseTarget};
use crate::protocol::model::catalog::{Inputs, Oid};
use crate::protocol::model::names::Reference;

/// A call with more tokens than this is not looked into.
const MAX_TOKENS: usize = 200;

const TEXT: Oid = 25;
/// `bool`, `text`, `json`, `varchar`, `date`, the timestamps, `uuid` and `jsonb`, to which no number is cast unasked.
const NOT_NUMBERS: [Oid; 9] = [16, TEXT, 114, 1043, 1082, 1114, 1184, 2950, 3802];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Argument {
    Number,
    String,
    Other,
}

impl Scanner<'_> {
    /// The lexer stands before the parenthesis.
    pub(super) fn choose_overload(&mut self, function: Reference) {
        let (names, Reference::Name(name, schema)) = (self.names, function) else { return };
        let candidates =
            || names.functions.members(name, schema).map_while(|at| Some((at, names.overloads.get(&at)?)));
        if candidates().next().is_none() || schema.is_none() && names.functions.is_in_several_schemas(name) {
            return;
        }
        let Some(arguments) = arguments(self.lexer) else { return };
        let mut fitting: Vec<_> = candidates().filter(|(_, inputs)| fits(inputs, &arguments)).collect();
        // PostgreSQL takes a string for text wherever it can.
        for (at, _) in arguments.iter().enumerate().filter(|(_, it)| **it == Argument::String) {
            let takes_text = |(_, inputs): &(usize, &Inputs)| inputs.types.get(at) == Some(&TEXT);
            if !arguments.contains(&Argument::Other) && fitting.iter().any(takes_text) {
                fitting.retain(takes_text);
            }
        }
        self.note(Effects::READS_CONSTANT.when(self.language == super::Language::Statement));
        if let [(only, _)] = fitting[..] {
            self.uses(UseTarget::Function(Reference::Object(only)), true);
        }
    }
}

fn fits(inputs: &Inputs, arguments: &[Argument]) -> bool {
    let is_wrong =
        |(argument, oid): (&Argument, &Oid)| *argument == Argument::Number && NOT_NUMBERS.contains(oid);
    arguments.len() + inputs.defaults >= inputs.types.len()
        && (inputs.is_variadic || arguments.len() <= inputs.types.len())
        && !arguments.iter().zip(&inputs.types).any(is_wrong)
}

fn arguments(rest: Lexer<'_>) -> Option<Vec<Argument>> {
    let (mut found, mut current, mut depth) = (Vec::new(), None, 0_usize);
    for token in rest.skip(1).take(MAX_TOKENS) {
        match token {
            Token::Symbol(symbol @ (b',' | b')')) if depth == 0 => {
                found.extend(current.take());
                if symbol == b')' {
                    return Some(found);
                }
            }
            Token::Number(_) if current.is_none() => current = Some(Argument::Number),
            Token::Text(..) if current.is_none() => current = Some(Argument::String),
            _ => {
                current = Some(Argument::Other);
                depth += usize::from(matches!(token, Token::Symbol(b'(' | b'[')));
                depth = depth.checked_sub(usize::from(matches!(token, Token::Symbol(b')' | b']'))))?;
            }
        }
    }
    None
}
