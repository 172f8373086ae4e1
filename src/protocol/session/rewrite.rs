//! Edits a Query whose statements cannot all run as written, and hides the edit in the replies.
//!
//! Nothing can be sent between the statements of one Query, so a RESET that would lose the context is replaced
//! by a block that keeps it, and a refused statement by one that fails in its place. Checks of the tenant and
//! notices for timing are added between them.

use std::ops::Range;

use bytes::{BufMut, BytesMut};

use super::staging::CopyStep;
use crate::protocol::wire::{self, Message, PgError, read};

/// An unknown setting: showing it fails, and takes no snapshot.
const REFUSED: &str = "refused_by_landlord";
/// The text of the notice that follows a timed statement.
pub(super) const PROGRESS: &str = "landlord: next";

#[derive(Default)]
pub(super) struct Rewrite {
    splices: Vec<Splice>,
    refusal: Option<PgError>,
}

/// What a statement of the pooler's stands for in the client's text.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Spliced {
    /// A statement with this command tag.
    InPlaceOf(&'static str),
    Added,
    Copy(CopyStep),
    /// A part of one of the client's statements.
    Within,
    /// Added too, to check the statement before it.
    Check,
}

struct Splice {
    /// How many statements come before it in the new text.
    index: usize,
    kind: Spliced,
    /// Where it ends in the new text, and how much longer that is by then than the original, in characters.
    end: usize,
    growth: isize,
}

fn characters(text: &[u8]) -> usize {
    text.iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}

/// A statement of the pooler's for a client's Query.
pub(super) struct Edit {
    /// How many of the client's statements come before it.
    pub index: usize,
    /// The bytes that it replaces.
    pub span: Range<usize>,
    pub sql: String,
    pub kind: Spliced,
}

impl Rewrite {
    /// The text to send instead. `edits` are in order, and `refused` says at which byte the text is cut off.
    pub(super) fn new(text: &[u8], edits: Vec<Edit>, refused: Option<(usize, PgError)>) -> (Vec<u8>, Self) {
        let (mut edited, mut rewrite, mut copied, mut added) = (Vec::new(), Self::default(), 0, 0);
        for Edit { index, span, sql, kind } in edits {
            let before = &text[copied..span.start];
            edited.extend([before, sql.as_bytes()].concat());
            let (end, growth) = rewrite.splices.last().map_or((0, 0), |last| (last.end, last.growth));
            let is_added = matches!(
                kind,
                Spliced::Added | Spliced::Check | Spliced::Copy(CopyStep::Stage | CopyStep::Insert)
            );
            rewrite.splices.push(Splice {
                index: index + added,
                kind,
                end: end + characters(before) + characters(sql.as_bytes()),
                growth: growth + characters(sql.as_bytes()) as isize
                    - characters(&text[span.clone()]) as isize,
            });
            (copied, added) = (span.end, added + usize::from(is_added));
        }
        edited.extend(&text[copied..refused.as_ref().map_or(text.len(), |refused| refused.0)]);
        if let Some((_, refusal)) = refused {
            edited.extend(format!("SHOW {REFUSED}").bytes());
            rewrite.refusal = Some(refusal);
        }
        (edited, rewrite)
    }

    /// What the statement at `index` of the new text is, if it is the pooler's.
    pub(super) fn spliced(&self, index: usize) -> Option<&Spliced> {
        let at = self.splices.binary_search_by_key(&index, |splice| splice.index).ok()?;
        Some(&self.splices[at].kind)
    }

    /// The refusal that this error stands for.
    pub(super) fn refusal(&self, error: &[u8]) -> Option<&PgError> {
        self.refusal
            .as_ref()
            .filter(|_| memchr::memmem::find(read::field(error, b'M'), REFUSED.as_bytes()).is_some())
    }

    /// An error or notice, with its position counted in the client's own text. It is for the statement at `index`.
    pub(super) fn relocate(&self, report: Message<'_>, index: usize) -> BytesMut {
        let mut relocated = BytesMut::new();
        wire::message(&mut relocated, report.tag, |out| {
            for (kind, value) in read::fields(report.body()) {
                let value = match self.spliced(index) {
                    Some(Spliced::Copy(step)) => step.disguise(kind, value),
                    _ => Some(value.to_vec()),
                };
                let Some(value) = value else { continue };
                out.put_u8(kind);
                match str::from_utf8(&value)
                    .ok()
                    .filter(|_| kind == b'P')
                    .and_then(|text| text.parse::<usize>().ok())
                {
                    Some(position) => {
                        let before = self.splices.partition_point(|splice| splice.end < position);
                        let shift = self.splices[..before].last().map_or(0, |splice| splice.growth);
                        wire::put_cstr(out, position.saturating_add_signed(-shift).to_string());
                    }
                    None => wire::put_cstr(out, value),
                }
            }
            out.put_u8(0);
        });
        relocated
    }
}
