//! Parses `pg_node_tree`, the form in which PostgreSQL stores expressions and queries.
//!
//! Having PostgreSQL print them as SQL would lock their tables, and so wait for any migration.

/// Deeper trees are not read.
const MAX_DEPTH: usize = 300;

pub(super) enum Tree<'a> {
    Atom(&'a str),
    List(Vec<Tree<'a>>),
    /// `{TAG :field value …}`. A field with several values has an entry for each.
    Node(&'a str, Vec<(&'a str, Tree<'a>)>),
}

static ABSENT: Tree<'static> = Tree::Atom("<>");

impl<'a> Tree<'a> {
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        let mut tokens = Tokens(text);
        let tree = Self::value(tokens.next()?, &mut tokens, 0)?;
        tokens.next().is_none().then_some(tree)
    }

    fn value(first: &'a str, tokens: &mut Tokens<'a>, depth: usize) -> Option<Self> {
        match first {
            _ if depth > MAX_DEPTH => None,
            "(" => {
                let mut items = Vec::new();
                loop {
                    match tokens.next()? {
                        ")" => return Some(Self::List(items)),
                        token => items.push(Self::value(token, tokens, depth + 1)?),
                    }
                }
            }
            "{" => {
                let (tag, mut fields, mut field) = (tokens.next()?, Vec::new(), "");
                loop {
                    let mut token = tokens.next()?;
                    if token == "}" {
                        return Some(Self::Node(tag, fields));
                    }
                    if let Some(name) = token.strip_prefix(':') {
                        (field, token) = (name, tokens.next()?);
                        // An empty array has no value at all.
                        while let Some(name) = token.strip_prefix(':').filter(|_| !field.ends_with("name")) {
                            (field, token) = (name, tokens.next()?);
                        }
                    }
                    fields.push((field, Self::value(token, tokens, depth + 1)?));
                }
            }
            ")" | "}" => None,
            atom => Some(Self::Atom(atom)),
        }
    }

    pub(super) fn tag(&self) -> &'a str {
        if let Self::Node(tag, _) = self { tag } else { "" }
    }

    pub(super) fn fields(&self) -> &[(&'a str, Self)] {
        if let Self::Node(_, fields) = self { fields } else { &[] }
    }

    pub(super) fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { &[] }
    }

    pub(super) fn field(&self, name: &str) -> &Self {
        self.fields().iter().find(|(known, _)| *known == name).map_or(&ABSENT, |(_, value)| value)
    }

    pub(super) fn atom(&self) -> &'a str {
        if let Self::Atom(atom) = self { atom } else { "" }
    }

    pub(super) fn is_absent(&self) -> bool {
        self.atom() == "<>"
    }

    pub(super) fn number(&self, field: &str) -> Option<u32> {
        self.field(field).atom().parse().ok()
    }

    /// The bytes of a constant that is not null, which are printed as `length [ byte … ]`.
    pub(super) fn datum(&self) -> Option<Vec<u8>> {
        let values = self.fields().iter().filter(|(field, _)| *field == "constvalue").skip(1);
        let bytes = values.filter_map(|(_, byte)| byte.atom().parse::<i16>().ok()).map(|byte| byte as u8);
        (self.tag() == "CONST" && self.field("constisnull").atom() == "false").then(|| bytes.collect())
    }
}

struct Tokens<'a>(&'a str);

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let text = self.0.trim_start_matches([' ', '\n', '\t']);
        let (bytes, mut end) = (text.as_bytes(), 0);
        while let Some(byte) = bytes.get(end) {
            match byte {
                b'(' | b')' | b'{' | b'}' if end == 0 => {
                    end = 1;
                    break;
                }
                b'(' | b')' | b'{' | b'}' | b' ' | b'\n' | b'\t' => break,
                b'\\' => end += 2,
                _ => end += 1,
            }
        }
        let (token, rest) = text.split_at_checked(end)?;
        self.0 = rest;
        (end > 0).then_some(token)
    }
}
