//! Readers of message bodies. Each returns `None` where the body is shorter than it claims.

/// A cursor over a message body.
#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        let (taken, rest) = self.0.split_at_checked(count)?;
        self.0 = rest;
        Some(taken)
    }

    pub fn u8(&mut self) -> Option<u8> {
        Some(self.take(1)?[0])
    }

    pub fn u16(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes(self.take(2)?.try_into().ok()?))
    }

    pub fn i32(&mut self) -> Option<i32> {
        Some(i32::from_be_bytes(self.take(4)?.try_into().ok()?))
    }

    pub fn cstr(&mut self) -> Option<&'a [u8]> {
        let text = self.take(memchr::memchr(0, self.0)?)?;
        self.0 = &self.0[1..];
        Some(text)
    }

    /// A length-prefixed parameter or column; the inner `None` is SQL's NULL.
    pub fn value(&mut self) -> Option<Option<&'a [u8]>> {
        match usize::try_from(self.i32()?) {
            Ok(length) => self.take(length).map(Some),
            Err(_) => Some(None),
        }
    }
}

/// The fields of an ErrorResponse or NoticeResponse, by their one-byte kind.
pub fn fields(body: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let mut reader = Reader(body);
    std::iter::from_fn(move || Some((reader.u8().filter(|&kind| kind != 0)?, reader.cstr()?)))
}

/// One field of an ErrorResponse, or nothing if it is absent.
pub fn field(body: &[u8], kind: u8) -> &[u8] {
    fields(body).find(|field| field.0 == kind).map_or(&[], |field| field.1)
}

/// The columns of a DataRow.
pub fn columns(body: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    let mut reader = Reader(body.get(2..).unwrap_or_default());
    std::iter::from_fn(move || reader.value())
}

/// Parameter `number`, counted from 1, of a Bind whose two names have been read already.
pub fn parameter(after_names: &[u8], number: u16) -> Option<Option<&[u8]>> {
    let mut reader = Reader(after_names);
    let formats = reader.u16()?;
    reader.take(usize::from(formats) * 2)?;
    if number == 0 || number > reader.u16()? {
        return None;
    }
    for _ in 1..number {
        reader.value()?;
    }
    reader.value()
}

/// Whether parameter `number` of such a Bind is in binary format.
pub fn is_binary(after_names: &[u8], number: u16) -> bool {
    let mut reader = Reader(after_names);
    let index = match reader.u16() {
        Some(1) => 0,
        Some(count) if (1..=count).contains(&number) => usize::from(number - 1),
        _ => return false,
    };
    reader.take(index * 2).and_then(|_| reader.u16()) == Some(1)
}
