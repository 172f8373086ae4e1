//! Edits a Query whose statements cannot all run as written, and hides the edit in the replies.
//!
//! Nothing can be sent between the statements of one Query, so a RESET that would lose the context is replaced
//! by a block that keeps it, and a refused statement by one that fails in its place.

use bytes::{BufMut, BytesMut};

use super::link::Link;
use crate::statement::{Effect, Located, Scan};
use crate::wire::{self, Refusal, read};

/// An unknown setting: showing it fails, and takes no snapshot.
const REFUSED: &str = "refused_by_landlord";

#[derive(Default)]
pub(super) struct Rewrite {
    splices: Vec<Splice>,
    refusal: Option<Refusal>,
}

struct Splice {
    /// How many statements come before it.
    index: usize,
    tag: &'static str,
    /// Where it ends in the new text, and how much longer it is than the original, in characters.
    end: usize,
    growth: isize,
}

fn characters(text: &[u8]) -> usize {
    text.iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}

impl Link<'_> {
    /// The text to send instead, if any. `refused` is where the text is cut off; `None` there means its start.
    pub(super) fn rewrite(
        &self,
        text: &[u8],
        scan: &Scan,
        refused: Option<(Option<&Located>, Refusal)>,
    ) -> Option<(Vec<u8>, Rewrite)> {
        let cut = refused.as_ref().map_or(text.len(), |(at, _)| at.map_or(0, |located| located.span.start));
        let (mut edited, mut rewrite, mut copied, mut length) = (Vec::new(), Rewrite::default(), 0, 0);
        for located in scan.effects.iter().take_while(|located| located.span.start < cut) {
            let Effect::Reset { name, scope, tag } = &located.effect else { continue };
            let Some(block) = self.keeping_block(name.as_deref(), *scope) else { continue };
            let before = &text[copied..located.span.start];
            edited.extend([before, block.as_bytes()].concat());
            length += characters(before) + block.len();
            let growth = block.len() as isize - characters(&text[located.span.clone()]) as isize;
            rewrite.splices.push(Splice { index: located.index, tag, end: length, growth });
            copied = located.span.end;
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
}

impl Rewrite {
    /// The command tag that the statement at `index` would have had, if it was replaced.
    pub(super) fn tag(&self, index: usize) -> Option<&'static str> {
        self.splices.iter().find(|splice| splice.index == index).map(|splice| splice.tag)
    }

    /// The refusal that this error stands for.
    pub(super) fn refusal(&self, error: &[u8]) -> Option<&Refusal> {
        self.refusal
            .as_ref()
            .filter(|_| memchr::memmem::find(read::field(error, b'M'), REFUSED.as_bytes()).is_some())
    }

    /// Appends an error or notice, with its position counted in the client's own text.
    pub(super) fn relocate(&self, tag: u8, body: &[u8], out: &mut BytesMut) {
        wire::message(out, tag, |out| {
            for (kind, value) in read::fields(body) {
                out.put_u8(kind);
                match str::from_utf8(value)
                    .ok()
                    .filter(|_| kind == b'P')
                    .and_then(|text| text.parse::<usize>().ok())
                {
                    Some(position) => {
                        let before = self.splices.iter().filter(|splice| splice.end < position);
                        let shift: isize = before.map(|splice| splice.growth).sum();
                        wire::put_cstr(out, position.saturating_add_signed(-shift).to_string());
                    }
                    None => wire::put_cstr(out, value),
                }
            }
            out.put_u8(0);
        });
    }
}
