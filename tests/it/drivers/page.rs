//! The code blocks of docs/frameworks.md. Shell and SQL are run from the page; the rest is quoted from programs.

use std::fs;
use std::path::Path;

use super::PROGRAMS;

const PAGE: &str = include_str!("../../../docs/frameworks.md");

pub struct Block {
    pub heading: &'static str,
    pub language: &'static str,
    pub code: &'static str,
}

pub fn blocks() -> Vec<Block> {
    let pieces: Vec<&str> = PAGE.split("```").collect();
    let mut heading = "";
    let blocks = pieces.chunks_exact(2).map(|pair| {
        let last = pair[0].lines().rfind(|line| line.starts_with('#'));
        heading = last.map_or(heading, |line| line.trim_start_matches(['#', ' ']));
        let (language, code) = pair[1].split_once('\n').unwrap();
        Block { heading, language, code }
    });
    blocks.collect()
}

fn sources_under(path: &Path) -> Vec<String> {
    if path.is_file() {
        return vec![fs::read_to_string(path).unwrap()];
    }
    fs::read_dir(path).unwrap().flat_map(|entry| sources_under(&entry.unwrap().path())).collect()
}

#[test]
fn the_page_quotes_the_programs_that_run() {
    let folders = ["prisma", "drizzle", "rails", "pgx", "queues"];
    let sources: Vec<String> =
        folders.iter().flat_map(|folder| sources_under(&Path::new(PROGRAMS).join(folder))).collect();
    let mut quoted = blocks();
    quoted.retain(|block| !["sh", "sql"].contains(&block.language));
    assert!(!quoted.is_empty());
    for Block { heading, code, .. } in quoted {
        assert!(sources.iter().any(|source| source.contains(code)), "no program has, of {heading}:\n{code}");
    }
}
