//! The order in which foreign keys allow tables to be filled.

use std::collections::BTreeSet;

/// Sorts tables `0..count` into groups, parents before children, given `(child, parent)` pairs.
/// Tables that refer to each other in a cycle share a group, and must change in one statement.
pub(super) fn parents_first(count: usize, foreign_keys: &[(usize, usize)]) -> Vec<Vec<usize>> {
    let mut parents = vec![Vec::new(); count];
    for &(child, parent) in foreign_keys {
        parents[child].push(parent);
    }
    // The tables of a cycle reach the same set of tables. A child outside the cycle reaches strictly more.
    let ancestry: Vec<_> = (0..count).map(|table| ancestry(table, &parents)).collect();
    let mut tables: Vec<_> = (0..count).collect();
    tables.sort_by_key(|&table| (ancestry[table].len(), &ancestry[table]));
    tables.chunk_by(|&a, &b| ancestry[a] == ancestry[b]).map(<[usize]>::to_vec).collect()
}

/// A table and all that it refers to, directly or not.
fn ancestry(table: usize, parents: &[Vec<usize>]) -> BTreeSet<usize> {
    let mut found = BTreeSet::new();
    let mut open = vec![table];
    while let Some(next) = open.pop() {
        if found.insert(next) {
            open.extend(&parents[next]);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parents_come_before_children() {
        assert_eq!(parents_first(3, &[(0, 1), (1, 2), (2, 2)]), [[2], [1], [0]]);
    }

    #[test]
    fn a_circle_is_one_group_between_its_parents_and_children() {
        let foreign_keys = [(0, 1), (1, 2), (2, 1), (2, 3)];
        assert_eq!(parents_first(4, &foreign_keys), [vec![3], vec![1, 2], vec![0]]);
    }
}
