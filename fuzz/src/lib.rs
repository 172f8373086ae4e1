//! What the fuzz targets share.

pub mod client;
pub mod server;

/// Spells out an input: a byte from 128 up stands for one of `words`, which are separated by `|`, and any other
/// for itself. One changed byte is then one changed word, which takes a search much deeper into a grammar.
pub fn spell(input: &[u8], words: &str) -> String {
    let words: Vec<&str> = words.split('|').collect();
    assert!(words.len() <= 128, "{} words cannot all be reached", words.len());
    let mut text = String::new();
    for &byte in input {
        match byte.checked_sub(128) {
            Some(number) => text.push_str(words[usize::from(number) % words.len()]),
            None => text.push(byte.into()),
        }
    }
    text
}
