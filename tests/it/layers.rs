//! Holds `src/` to the rules of docs/architecture.md: imports run one way, and the cores do no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Each may use only those before it.
const LAYERS: [&str; 12] = [
    "util",
    "protocol",
    "scheduler",
    "config",
    "postgres",
    "pool",
    "catalog",
    "proxy",
    "manage",
    "admin",
    "service",
    "cli",
];
const WITHOUT_IO: [&str; 2] = ["protocol", "scheduler"];
/// Folders whose files and sub-folders must not import each other in a circle.
const WITHOUT_CIRCLES: &[&str] = &["protocol", "protocol/session", "pool"];

/// A module or an item by its full path, such as `["crate", "pool", "Lease"]`.
type ItemPath = Vec<String>;
type Graph = BTreeMap<String, BTreeSet<String>>;

struct Source {
    module: ItemPath,
    /// Every path that the code names.
    uses: Vec<ItemPath>,
    /// The paths of `pub use` items, which only pass a name on.
    exports: Vec<ItemPath>,
}

/// Words, `::` and single marks, without comments and string literals.
fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    while let Some(first) = text.chars().next() {
        let through =
            |end: &str, from: usize| text[from..].find(end).map_or(text.len(), |at| from + at + end.len());
        let opening =
            |starts: &[&str]| starts.iter().find(|start| text.starts_with(**start)).map(|start| start.len());
        let (length, is_code) = if text.starts_with("//") {
            (through("\n", 0), false)
        } else if let Some(length) = opening(&["r#\"", "br#\""]) {
            (through("\"#", length), false)
        } else if let Some(length) = opening(&["r\"", "br\""]) {
            (through("\"", length), false)
        } else if let Some(length) = opening(&["'\"'", "'\\\"'"]) {
            (length, false)
        } else if first == '"' {
            let mut escaped = false;
            let is_end = |c| {
                let is_end = c == '"' && !escaped;
                escaped = c == '\\' && !escaped;
                is_end
            };
            (text[1..].find(is_end).expect("a string ends") + 2, false)
        } else if is_word(first) {
            (text.find(|c| !is_word(c)).unwrap_or(text.len()), true)
        } else {
            (opening(&["::"]).unwrap_or(first.len_utf8()), !first.is_whitespace())
        };
        tokens.extend(is_code.then_some(&text[..length]));
        text = &text[length..];
    }
    tokens
}

/// Reads `a::b::{c, d::e}` off the front of `tokens`, as one path for each leaf.
fn read_tree(tokens: &mut &[&str], mut path: ItemPath, leaves: &mut Vec<ItemPath>) {
    while let Some(&token) = tokens.split_off_first() {
        if token == "{" {
            while tokens[0] != "}" {
                read_tree(tokens, path.clone(), leaves);
                *tokens = tokens.strip_prefix(&[","]).unwrap_or(tokens);
            }
            tokens.split_off_first();
            return;
        }
        path.push(token.to_owned());
        match *tokens {
            ["::", rest @ ..] => *tokens = rest,
            ["as", _, rest @ ..] => {
                *tokens = rest;
                break;
            }
            _ => break,
        }
    }
    leaves.push(path);
}

impl Source {
    /// Unit tests, which end a file, are left out.
    fn parse(module: ItemPath, text: &str) -> Self {
        let all = tokens(text.split("#[cfg(test)]\nmod tests {").next().unwrap());
        let mut source = Self { module, uses: Vec::new(), exports: Vec::new() };
        let mut rest = &all[..];
        while !rest.is_empty() {
            if !matches!(rest, [word, "::", ..] if word.starts_with(char::is_alphabetic)) {
                rest = &rest[1..];
                continue;
            }
            let is_export = matches!(all[..all.len() - rest.len()], [.., "pub" | ")", "use"]);
            let mut leaves = Vec::new();
            read_tree(&mut rest, Vec::new(), &mut leaves);
            let leaves: Vec<_> = leaves.into_iter().map(|path| source.absolute(path, &all)).collect();
            if is_export { &mut source.exports } else { &mut source.uses }.extend(leaves);
        }
        source
    }

    fn absolute(&self, path: ItemPath, tokens: &[&str]) -> ItemPath {
        let is_child = tokens.windows(2).any(|pair| pair == ["mod", &path[0]]);
        let is_relative = is_child || ["self", "super"].contains(&&*path[0]);
        let mut absolute = if is_relative { self.module.clone() } else { Vec::new() };
        for segment in path {
            match &*segment {
                "self" => {}
                "super" => drop(absolute.pop()),
                _ => absolute.push(segment),
            }
        }
        absolute
    }

    fn paths(&self) -> impl Iterator<Item = &ItemPath> {
        self.uses.iter().chain(&self.exports)
    }

    fn complaint(&self, path: &ItemPath) -> String {
        format!("{} uses {}", self.module.join("::"), path.join("::"))
    }
}

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The files under a folder of `src/`, less those of unit tests.
fn sources(folder: &str) -> Vec<Source> {
    let mut found = Vec::new();
    for entry in fs::read_dir(src().join(folder)).unwrap() {
        let path = entry.unwrap().path();
        let name = format!("{folder}/{}", path.file_stem().unwrap().to_str().unwrap());
        if name.ends_with("/tests") {
            continue;
        } else if path.is_dir() {
            found.extend(sources(&name));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            found.push(Source::parse(module_of(&name), &fs::read_to_string(path).unwrap()));
        }
    }
    found
}

fn module_of(file: &str) -> ItemPath {
    format!("crate/{}", file.trim_end_matches("/mod")).split('/').map(str::to_owned).collect()
}

fn upward_imports(source: &Source) -> Vec<String> {
    let rank =
        |path: &ItemPath| LAYERS.iter().position(|layer| path.get(1).is_some_and(|name| name == layer));
    let is_upward =
        |path: &&ItemPath| path[0] == "crate" && rank(path).is_none_or(|to| Some(to) > rank(&source.module));
    source.paths().filter(is_upward).map(|path| source.complaint(path)).collect()
}

fn io_uses(source: &Source) -> Vec<String> {
    let is_io = |path: &&ItemPath| match &path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["std", "time", "Duration", ..] | ["crate", "util", "memory", ..] => false,
        ["std", "time" | "net" | "fs" | "io" | "os" | "env" | "process" | "thread", ..] => true,
        ["crate", "util", ..] | ["socket2" | "rustix" | "redis" | "hyper" | "ureq" | "tempfile", ..] => true,
        other => other[0].starts_with("tokio"),
    };
    source.paths().filter(is_io).map(|path| source.complaint(path)).collect()
}

/// Which children of `folder` use which. A name that its `mod.rs` only passes on counts as the child's that
/// defines it; whatever else is in that file is the node `mod`.
fn imports_within(folder: &str, sources: &[Source]) -> Graph {
    let root = module_of(folder);
    let depth = root.len();
    let children: BTreeSet<_> = sources.iter().filter_map(|source| source.module.get(depth)).collect();
    let parent = sources.iter().find(|source| source.module == root).expect("a folder has a mod.rs");
    let child_of = |path: &ItemPath| {
        let name = path.strip_prefix(&root[..])?.first();
        let passed_on = parent.paths().filter(|path| path.starts_with(&root) && path.last() == name);
        let mut candidates = name.into_iter().chain(passed_on.filter_map(|path| path.get(depth)));
        Some(candidates.find(|name| children.contains(name)).map_or("mod", |name| name).to_owned())
    };
    let mut graph = Graph::new();
    for source in sources {
        let from = child_of(&source.module).unwrap();
        let uses =
            if source.module == root { source.uses.iter().collect() } else { Vec::from_iter(source.paths()) };
        graph
            .entry(from.clone())
            .or_default()
            .extend(uses.into_iter().filter_map(child_of).filter(|to| *to != from));
    }
    graph
}

/// What remains after taking away every node that uses nothing or is used by nothing: the circles.
fn circles(mut graph: Graph) -> Graph {
    loop {
        let before = graph.clone();
        graph.retain(|node, uses| {
            uses.retain(|used| before.contains_key(used));
            !uses.is_empty() && before.values().any(|uses| uses.contains(node))
        });
        if graph == before {
            return graph;
        }
    }
}

#[test]
fn the_folders_are_the_layers() {
    let names = fs::read_dir(src()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let expected = LAYERS.into_iter().chain(["lib.rs", "main.rs"]).map(str::to_owned);
    assert_eq!(BTreeSet::from_iter(names), BTreeSet::from_iter(expected));
}

#[test]
fn a_layer_uses_only_those_before_it() {
    let found: Vec<_> =
        LAYERS.into_iter().flat_map(sources).flat_map(|source| upward_imports(&source)).collect();
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn the_cores_do_no_io() {
    let found: Vec<_> =
        WITHOUT_IO.into_iter().flat_map(sources).flat_map(|source| io_uses(&source)).collect();
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn files_do_not_import_each_other_in_a_circle() {
    for folder in WITHOUT_CIRCLES {
        let found = circles(imports_within(folder, &sources(folder)));
        assert!(found.is_empty(), "in src/{folder}: {found:#?}");
    }
}

#[test]
fn the_checks_notice_what_they_forbid() {
    let parse = |file, text| Source::parse(module_of(file), text);
    let source = parse(
        "scheduler/flow",
        r#"use crate::{protocol::wire, pool::{self as p, Lease}}; // crate::cli
           use std::time::{Duration, Instant};
           fn f() { g('"', "crate::admin \" tokio::net"); super::super::proxy::f(); tokio::spawn(x); }"#,
    );
    let named = |found: Vec<String>| found.join(" ").replace("crate::scheduler::flow uses ", "");
    assert_eq!(named(upward_imports(&source)), "crate::pool crate::pool::Lease crate::proxy::f");
    assert_eq!(named(io_uses(&source)), "std::time::Instant tokio::spawn");

    let folder = [
        parse("pool/mod", "mod a; mod b; mod c; pub(crate) use a::A; pub(crate) use c::C; fn now() {}"),
        parse("pool/a", "use super::{b::B, now};"),
        parse("pool/b/deep", "use crate::pool::A;"),
        parse("pool/c", "use super::A;"),
    ];
    assert_eq!(Vec::from_iter(circles(imports_within("pool", &folder)).into_keys()), ["a", "b"]);
}
