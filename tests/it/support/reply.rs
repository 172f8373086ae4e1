//! Backend messages, and what tests read from them.

use std::fmt;

use bytes::Buf;

/// Text cells; NULL reads as `NULL`.
pub type Rows = Vec<Vec<String>>;

#[derive(Clone, PartialEq, Eq)]
pub struct Reply {
    pub tag: char,
    pub body: Vec<u8>,
}

/// An ErrorResponse or a NoticeResponse. An absent field is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerError {
    pub severity: String,
    pub code: String,
    pub message: String,
    pub detail: String,
    pub hint: String,
    pub position: String,
    pub routine: String,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl Reply {
    /// The body as NUL-terminated strings.
    pub fn strings(&self) -> Vec<String> {
        self.body.split(|byte| *byte == 0).map(text).collect()
    }

    pub fn error(&self) -> ServerError {
        let fields = self.strings();
        let field = |key| fields.iter().find_map(|field| field.strip_prefix(key)).unwrap_or("").to_owned();
        ServerError {
            severity: field('S'),
            code: field('C'),
            message: field('M'),
            detail: field('D'),
            hint: field('H'),
            position: field('P'),
            routine: field('R'),
        }
    }

    /// The cells of a DataRow.
    pub fn cells(&self) -> Vec<String> {
        let mut body = &self.body[..];
        let count = body.get_u16();
        let cell = |_| match usize::try_from(body.get_i32()) {
            Ok(length) => text(&body.copy_to_bytes(length)),
            Err(_) => "NULL".to_owned(),
        };
        (0..count).map(cell).collect()
    }

    /// The names and type OIDs in a RowDescription.
    pub fn columns(&self) -> Vec<(String, u32)> {
        let mut body = &self.body[..];
        let count = body.get_u16();
        let column = |_| {
            let end = body.iter().position(|byte| *byte == 0).unwrap();
            let column = (text(&body[..end]), (&body[end + 7..]).get_u32());
            body.advance(end + 19);
            column
        };
        (0..count).map(column).collect()
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tag {
            'E' | 'N' => write!(out, "{}({} {})", self.tag, self.error().code, self.error().message),
            'D' => write!(out, "D{:.300}", format!("{:?}", self.cells())),
            'T' => write!(out, "T{:?}", self.columns()),
            tag => write!(out, "{tag}({:.300})", self.body.escape_ascii().to_string()),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Replies(pub Vec<Reply>);

impl Replies {
    /// Every tag in order, such as `12DCZ`.
    pub fn tags(&self) -> String {
        self.0.iter().map(|reply| reply.tag).collect()
    }

    pub fn error(&self) -> Option<ServerError> {
        self.0.iter().find(|reply| reply.tag == 'E').map(Reply::error)
    }

    /// The rows, or the first error.
    pub fn result(&self) -> Result<Rows, ServerError> {
        let rows = || self.0.iter().filter(|reply| reply.tag == 'D').map(Reply::cells).collect();
        self.error().map_or_else(|| Ok(rows()), Err)
    }

    #[track_caller]
    pub fn rows(&self) -> Rows {
        self.result().unwrap()
    }

    /// The cells of one column, by name.
    #[track_caller]
    pub fn column(&self, name: &str) -> Vec<String> {
        let rows = self.rows();
        let columns = self.0.iter().find(|reply| reply.tag == 'T').expect("no RowDescription").columns();
        let at = columns.iter().position(|(column, _)| column == name);
        let at = at.unwrap_or_else(|| panic!("no column {name} among {columns:?}"));
        rows.into_iter().map(|mut row| row.swap_remove(at)).collect()
    }
}
