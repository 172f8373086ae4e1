//! Edits a Query whose statements cannot all run as written, and hides the edit in the replies.
//!
//! Nothing can be sent between the statements of one Query, so a RESET that would lose the context is replaced
//! by a block that keeps it, and a refused statement by one that fails in its place. Where statements are timed,
//! a notice follows each, since that makes the server send at once what it would keep until the Query's end.

use bytes::{BufMut, BytesMut};

use crate::protocol::statement::{Class, Effect, Part, Purpose, Scan, Scope};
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
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spliced {
    /// A statement with this command tag.
    InPlaceOf(&'static str),
    Added,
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

/// The notice's block takes a snapshot, so it may follow only a statement that has taken one.
fn is_worth_timing(part: &Part) -> bool {
    matches!(part.class, Class::Plain | Class::Copy | Class::Utility)
        && matches!(part.purpose, Purpose::Read | Purpose::Write)
}

impl Rewrite {
    /// The text to send instead, if any. `refused` says at which byte the text is cut off. `for_reset` gives the
    /// block that stands in for a RESET, if one must.
    pub(super) fn new(
        text: &[u8],
        scan: &Scan,
        refused: Option<(usize, PgError)>,
        is_timed: bool,
        for_reset: impl Fn(Option<&str>, Scope) -> Option<String>,
    ) -> Option<(Vec<u8>, Rewrite)> {
        let cut = refused.as_ref().map_or(text.len(), |(at, _)| *at);
        let mut resets =
            scan.effects.iter().filter(|found| matches!(found.effect, Effect::Reset { .. })).peekable();
        let mut parts = scan.parts().take_while(|part| part.span.start < cut).enumerate().peekable();
        let (mut edited, mut rewrite, mut copied, mut added) = (Vec::new(), Rewrite::default(), 0, 0);
        while let Some((index, part)) = parts.next() {
            let (span, sql, kind) =
                match resets.next_if(|reset| reset.index == index).map(|reset| &reset.effect) {
                    Some(Effect::Reset { name, scope, tag }) => match for_reset(name.as_deref(), *scope) {
                        Some(block) => (part.span.clone(), block, Spliced::InPlaceOf(tag)),
                        None => continue,
                    },
                    _ if is_timed && is_worth_timing(part) && parts.peek().is_some() => {
                        added += 1;
                        let notice = format!(";DO $$BEGIN RAISE INFO '{PROGRESS}'; END$$");
                        (part.span.end..part.span.end, notice, Spliced::Added)
                    }
                    _ => continue,
                };
            let before = &text[copied..span.start];
            edited.extend([before, sql.as_bytes()].concat());
            let (end, growth) = rewrite.splices.last().map_or((0, 0), |last| (last.end, last.growth));
            rewrite.splices.push(Splice {
                index: index + added,
                kind,
                end: end + characters(before) + sql.len(),
                growth: growth + sql.len() as isize - characters(&text[span.clone()]) as isize,
            });
            copied = span.end;
        }
        if rewrite.splices.is_empty() && refused.is_none() {
            return None;
        }
        edited.extend(&text[copied..cut]);
        if let Some((_, refusal)) = refused {
            edited.extend(format!("SHOW {REFUSED}").bytes());
            rewrite.refusal = Some(refusal);
        }
        Some((edited, rewrite))
    }

    /// What the statement at `index` of the new text is, if it is the pooler's.
    pub(super) fn spliced(&self, index: usize) -> Option<Spliced> {
        let at = self.splices.binary_search_by_key(&index, |splice| splice.index).ok()?;
        Some(self.splices[at].kind)
    }

    /// The refusal that this error stands for.
    pub(super) fn refusal(&self, error: &[u8]) -> Option<&PgError> {
        self.refusal
            .as_ref()
            .filter(|_| memchr::memmem::find(read::field(error, b'M'), REFUSED.as_bytes()).is_some())
    }

    /// An error or notice, with its position counted in the client's own text.
    pub(super) fn relocate(&self, report: Message<'_>) -> BytesMut {
        let mut relocated = BytesMut::new();
        wire::message(&mut relocated, report.tag, |out| {
            for (kind, value) in read::fields(report.body()) {
                out.put_u8(kind);
                match str::from_utf8(value)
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
