//! What a stored expression or query refers to, and what it says when it is a policy's condition.

use super::catalog::{Command, FIRST_USER_OID, Oid};
use super::effects::Effects;
use super::node_tree::Tree;
use super::settings::{Assignment, Duration, NewValue};

/// A longer tree is not read.
const MAX_LENGTH: usize = 8 << 20;

/// Enough to tell a getter that has a constant of its own from one that has only the setting's name.
const MAX_CONSTANTS: usize = 8;

const CURRENT_SETTING: [Oid; 2] = [2077, 3294];
/// `nextval`, and both forms of `setval`.
const ADVANCE_SEQUENCE: [Oid; 3] = [1574, 1576, 1765];
pub(super) const SET_CONFIG: Oid = 2078;

/// The `=` of `name`, the integers in every pairing, `text`, `char`, `numeric`, `uuid`, `oid`, `bytea` and enums.
const EQUALITIES: [Oid; 19] =
    [93, 94, 96, 410, 15, 416, 532, 533, 1862, 1868, 98, 254, 260, 1054, 1752, 2972, 607, 1955, 3516];

pub(super) const BOOLEAN: Oid = 16;

const EXISTS_SUBLINK: u32 = 0;
const ANY_SUBLINK: u32 = 2;

#[derive(Default)]
pub(crate) struct Expression {
    pub(super) effects: Effects,
    pub(super) functions: Vec<Oid>,
    pub(super) relations: Vec<(Oid, Command)>,
    pub(super) domains: Vec<Oid>,
    /// Those that it advances.
    pub(super) sequences: Vec<Oid>,
    pub(super) reads: Vec<String>,
    pub(super) assignments: Vec<Assignment>,
    /// Whether it has a CASE or a COALESCE.
    pub(super) has_branches: bool,
    /// Whether it has an operator that makes a new value, such as `||` or `%`.
    pub(super) has_arithmetic: bool,
    /// Whether it has an AND, an OR, a NOT or a test for NULL.
    pub(super) has_logic: bool,
    /// Its constants, other than NULL, the empty string and booleans. The names of settings count.
    pub(super) constants: Vec<Box<[u8]>>,
    /// The functions that its WHERE, JOIN and HAVING clauses call.
    pub(super) filters: Vec<Oid>,
    /// Whether such a clause has a constant.
    pub(super) filters_by_constant: bool,
    pub(super) predicate: Predicate,
}

#[derive(Default)]
pub(super) enum Predicate {
    Constant(bool),
    And(Vec<Predicate>),
    Or(Vec<Predicate>),
    /// The column of this number equals a value that does not depend on the row.
    Equals(i16, Value),
    /// The same, or both are NULL.
    Matches(i16, Value),
    /// A function decides, without being shown the row.
    Call(Oid),
    /// A function or a sub-query decides, and is shown the row.
    Lookup(Box<Expression>, Shape),
    #[default]
    Other,
}

/// What can be told of a [`Predicate::Lookup`].
pub(super) enum Shape {
    /// A column is given to this function, and nothing else is.
    Helper(Oid),
    /// A column and a value are given to the operator that has this function.
    Operator(Oid, Value),
    /// It is false unless a row of this table can be seen.
    Parent(Oid),
    Other,
}

pub(super) enum Value {
    Setting(String),
    Call(Oid),
    /// Something else, made from these settings and functions.
    Computed(Box<Expression>),
}

impl Expression {
    /// From the text of a `pg_node_tree`. One that cannot be read may do anything.
    pub(crate) fn parse(text: &str) -> Self {
        match Some(text).filter(|text| text.len() <= MAX_LENGTH).and_then(Tree::parse) {
            Some(tree) => Self { predicate: predicate(&tree), ..Self::of(&tree) },
            None => Self { effects: Effects::UNKNOWN, ..Self::default() },
        }
    }

    fn of(tree: &Tree<'_>) -> Self {
        let (mut found, mut pending) = (Self::default(), vec![(tree, false)]);
        while let Some((tree, is_filter)) = pending.pop() {
            found.note(tree);
            found.filters.extend(tree.number("funcid").filter(|_| is_filter));
            found.filters_by_constant |= is_filter && tree.tag() == "CONST";
            let fields = tree.fields().iter();
            let fields =
                fields.map(|(name, it)| (it, is_filter || matches!(*name, "jointree" | "havingQual")));
            let children = tree.items().iter().map(|item| (item, is_filter)).chain(fields);
            pending.extend(children.filter(|(child, _)| !matches!(child, Tree::Atom(_))));
        }
        found.functions.sort_unstable();
        found.functions.dedup();
        found.relations.sort_unstable();
        found.relations.dedup();
        found
    }

    fn note(&mut self, node: &Tree<'_>) {
        match node.tag() {
            "FUNCEXPR" => self.call(node),
            "OPEXPR" | "DISTINCTEXPR" | "NULLIFEXPR" | "SCALARARRAYOPEXPR" => {
                self.functions.extend(node.number("opfuncid").filter(|oid| *oid != 0));
                self.has_arithmetic |= node.tag() == "OPEXPR" && node.number("opresulttype") != Some(BOOLEAN);
            }
            "AGGREF" => self.functions.extend(node.number("aggfnoid")),
            "WINDOWFUNC" => self.functions.extend(node.number("winfnoid")),
            "COERCETODOMAIN" => self.domains.extend(node.number("resulttype")),
            "NEXTVALUEEXPR" => self.effects |= Effects::USES_SEQUENCES | Effects::WRITES,
            "SQLVALUEFUNCTION" => self.effects |= Effects::VARIES,
            "NOTIFY" | "NOTIFYSTMT" => self.effects |= Effects::NOTIFIES | Effects::WRITES,
            "ROWMARKCLAUSE" => self.effects |= Effects::WRITES,
            "CASE" | "CASEEXPR" | "COALESCE" | "COALESCEEXPR" => self.has_branches = true,
            "BOOLEXPR" | "NULLTEST" | "BOOLEANTEST" => self.has_logic = true,
            "CONST" if node.number("consttype") != Some(BOOLEAN) => {
                let constant =
                    constant(node).filter(|it| !it.is_empty() && self.constants.len() < MAX_CONSTANTS);
                self.constants.extend(constant);
            }
            "QUERY" => self.query(node),
            _ => {}
        }
    }

    fn call(&mut self, node: &Tree<'_>) {
        let (oid, arguments) = (node.number("funcid").unwrap_or(0), node.field("args").items());
        if oid == SET_CONFIG {
            let is_local = arguments.get(2).and_then(boolean) == Some(true);
            let duration = if is_local { Duration::Transaction } else { Duration::Session };
            let (name, given) = (setting_name(node), arguments.get(1).map(uncast));
            let value = match given.map(|it| (constant(it), value(it))) {
                Some((Some(constant), _)) => NewValue::Constant(constant),
                Some((_, Value::Setting(read))) if name.as_ref() == Some(&read) => NewValue::CurrentTenant,
                _ => NewValue::Computed,
            };
            return self.assignments.push(Assignment { name, duration, value });
        }
        if CURRENT_SETTING.contains(&oid) {
            self.effects |= Effects::READS_SETTING;
            self.reads.extend(setting_name(node));
        }
        if ADVANCE_SEQUENCE.contains(&oid) {
            let datum = arguments.first().and_then(Tree::datum);
            self.sequences
                .extend(datum.and_then(|bytes| bytes.first_chunk().copied()).map(Oid::from_le_bytes));
        }
        self.functions.push(oid);
    }

    fn query(&mut self, query: &Tree<'_>) {
        use Command::{Delete, Insert, Select, Update};
        let assigns_default = || query.field("targetList").items().iter().any(is_default);
        let written: &[Command] = match query.number("commandType") {
            Some(2) if !assigns_default() => &[Update],
            Some(3) if query.field("onConflict").is_absent() => &[Insert],
            Some(2 | 3) => &[Insert, Update],
            Some(4) => &[Delete],
            _ => &[Insert, Update, Delete],
        };
        for (entry, position) in query.field("rtable").items().iter().zip(1..) {
            let Some(oid) = entry.number("relid").filter(|_| entry.number("rtekind") == Some(0)) else {
                continue;
            };
            if query.number("resultRelation") == Some(position) {
                self.relations.extend(written.iter().map(|command| (oid, *command)));
            } else if entry.field("inFromCl").atom() == "true" {
                // The other entries stand for a rule's OLD and NEW, and for EXCLUDED.
                self.relations.push((oid, Select));
            }
        }
    }
}

fn is_default(target: &Tree<'_>) -> bool {
    target.field("expr").tag() == "SETTODEFAULT"
}

fn boolean(node: &Tree<'_>) -> Option<bool> {
    Some(node.datum()?.iter().any(|byte| *byte != 0))
}

/// The bytes of a constant. Those of one of variable length begin with that length, which is left out.
fn constant(node: &Tree<'_>) -> Option<Box<[u8]>> {
    let header = if node.field("constlen").atom() == "-1" { 4 } else { 0 };
    Some(node.datum()?.get(header..)?.into())
}

/// The first argument of a call, if it is a constant text. Its first four bytes hold its length.
fn setting_name(call: &Tree<'_>) -> Option<String> {
    let datum = uncast(call.field("args").items().first()?).datum()?;
    Some(String::from_utf8_lossy(datum.get(4..)?).to_ascii_lowercase())
}

fn predicate(node: &Tree<'_>) -> Predicate {
    let operands = node.field("args").items();
    let is_equality = node.number("opno").is_some_and(|oid| EQUALITIES.contains(&oid));
    let known = match (node.tag(), node.field("boolop").atom(), operands) {
        ("CONST", ..) => Some(Predicate::Constant(boolean(node) == Some(true))),
        ("BOOLEXPR", "and", _) => Some(Predicate::And(operands.iter().map(predicate).collect())),
        ("BOOLEXPR", "or", _) => Some(Predicate::Or(operands.iter().map(predicate).collect())),
        ("OPEXPR", _, [left, right]) if is_equality => equality(uncast(left), uncast(right)),
        ("BOOLEXPR", "not", [only]) if only.tag() == "DISTINCTEXPR" => match only.field("args").items() {
            [left, right] => match equality(uncast(left), uncast(right)) {
                // The pooler leaves the setting empty, and never NULL.
                equals if [left, right].iter().any(|it| is_setting(uncast(it))) => equals,
                Some(Predicate::Equals(column, value)) => Some(Predicate::Matches(column, value)),
                other => other,
            },
            _ => None,
        },
        // column IN (SELECT value)
        ("SUBLINK", ..) if is_in_one_value(node) => {
            let tested = node.field("testexpr").field("args").items().first();
            tested.and_then(|it| column(uncast(it))).map(|it| Predicate::Equals(it, value(node)))
        }
        // column = ANY (array)
        ("SCALARARRAYOPEXPR", _, [left, array]) if is_equality && !uses_a_column(array) => {
            column(uncast(left))
                .map(|it| Predicate::Equals(it, Value::Computed(Box::new(Expression::of(array)))))
        }
        _ => None,
    };
    known.unwrap_or_else(|| delegated(node))
}

fn is_setting(node: &Tree<'_>) -> bool {
    node.number("funcid").is_some_and(|oid| CURRENT_SETTING.contains(&oid))
}

fn is_in_one_value(link: &Tree<'_>) -> bool {
    let query = link.field("subselect");
    link.number("subLinkType") == Some(ANY_SUBLINK)
        && link.field("testexpr").number("opno").is_some_and(|oid| EQUALITIES.contains(&oid))
        && query.field("rtable").is_absent()
        && !uses_a_column(query)
}

fn shape(node: &Tree<'_>, expression: &Expression) -> Option<Shape> {
    let query = node.field("subselect");
    match (node.tag(), node.field("args").items()) {
        ("FUNCEXPR", [only]) => column(uncast(only)).and(node.number("funcid")).map(Shape::Helper),
        ("OPEXPR", [left, right]) => match equality(uncast(left), uncast(right))? {
            Predicate::Equals(_, value) => Some(Shape::Operator(node.number("opfuncid")?, value)),
            _ => None,
        },
        ("SUBLINK", _) => match (&expression.relations[..], query.field("rtable").items()) {
            ([(parent, _)], [_]) if query.field("hasAggs").atom() == "false" => {
                let kind = node.number("subLinkType")?;
                [EXISTS_SUBLINK, ANY_SUBLINK].contains(&kind).then_some(Shape::Parent(*parent))
            }
            _ => None,
        },
        _ => None,
    }
}

fn equality(left: &Tree<'_>, right: &Tree<'_>) -> Option<Predicate> {
    Some(match (column(left), column(right)) {
        (Some(one), Some(other)) if one == other => Predicate::Constant(true),
        (Some(column), None) if !uses_a_column(right) => Predicate::Equals(column, value(right)),
        (None, Some(column)) if !uses_a_column(left) => Predicate::Equals(column, value(left)),
        _ if left.datum().is_some() && left.datum() == right.datum() => Predicate::Constant(true),
        _ => return None,
    })
}

/// A condition that leaves the decision to a function, a user's operator or a sub-query.
fn delegated(node: &Tree<'_>) -> Predicate {
    if !uses_the_row(node, 0) {
        return node.number("funcid").map_or(Predicate::Other, Predicate::Call);
    }
    let expression = Expression::of(node);
    let is_lookup = matches!(node.tag(), "FUNCEXPR" | "SUBLINK")
        || node.number("opno").is_some_and(|oid| oid >= FIRST_USER_OID)
        || !expression.relations.is_empty();
    let shape = shape(node, &expression).unwrap_or(Shape::Other);
    if is_lookup { Predicate::Lookup(Box::new(expression), shape) } else { Predicate::Other }
}

/// Whether `node`, which is inside `depth` sub-queries, uses the row that is being judged.
fn uses_the_row(node: &Tree<'_>, depth: u32) -> bool {
    let inner = depth + u32::from(node.tag() == "QUERY");
    node.tag() == "VAR" && node.number("varlevelsup") == Some(depth)
        || node.items().iter().any(|item| uses_the_row(item, inner))
        || node.fields().iter().any(|(_, value)| uses_the_row(value, inner))
}

fn column(node: &Tree<'_>) -> Option<i16> {
    node.field("varattno").atom().parse().ok().filter(|_| node.tag() == "VAR")
}

fn uses_a_column(node: &Tree<'_>) -> bool {
    node.tag() == "VAR"
        || node.items().iter().any(uses_a_column)
        || node.fields().iter().any(|(_, value)| uses_a_column(value))
}

fn value(node: &Tree<'_>) -> Value {
    let inner = match node.tag() {
        "NULLIFEXPR" => node.field("args").items().first(),
        "SUBLINK" => {
            node.field("subselect").field("targetList").items().first().map(|only| only.field("expr"))
        }
        _ => None,
    };
    let function = node.number("funcid").unwrap_or(0);
    match (inner, setting_name(node)) {
        (Some(inner), _) => value(uncast(inner)),
        (_, Some(name)) if CURRENT_SETTING.contains(&function) => Value::Setting(name),
        _ if function >= FIRST_USER_OID && node.field("args").is_absent() => Value::Call(function),
        _ => Value::Computed(Box::new(Expression::of(node))),
    }
}

fn uncast<'t, 'a>(node: &'t Tree<'a>) -> &'t Tree<'a> {
    match (node.tag(), node.field("args").items()) {
        ("RELABELTYPE" | "COERCEVIAIO" | "COERCETODOMAIN", _) => uncast(node.field("arg")),
        // The formats of an explicit and an implicit cast.
        ("FUNCEXPR", [inner, ..]) if matches!(node.number("funcformat"), Some(1 | 2)) => uncast(inner),
        _ => node,
    }
}
