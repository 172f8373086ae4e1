//! The statement scanner against PostgreSQL's own parser: where statements end, their classes and their effects.
#![no_main]

use landlord::fuzzing::statement::{self, *};
use pg_query::NodeEnum as Node;
use pg_query::protobuf::a_const::Val;
use pg_query::protobuf::{TransactionStmtKind as Transaction, VariableSetKind, VariableSetStmt};

const WORDS: &str = "select |insert into t |values (1)|with a as (select) |table t |update t set a=|into |from |as |\
    begin |start |transaction |work |commit |end |rollback |abort |and |no |chain |savepoint |release |prepared |\
    isolation level |serializable |read |only |write |committed |not |deferrable |snapshot |\
    set |reset |show |local |session |to |default |current |all |app.tenant_id |time |zone |role |names |schema |\
    authorization |characteristics as |constraints |deferred |xml option |set a=|set local a to |\
    select set_config('a',|,true)|,false)|::text|cast(|text|null |true |\
    prepare |execute |deallocate |explain |analyze |discard |temp |temporary |global |listen |unlisten |notify |\
    create |or replace |table |view |t |(a int) |on commit drop |function f() |procedure p() |returns int |\
    begin atomic |atomic |case when true then 1 |return |create rule r as on insert to t do |\
    declare c cursor |with hold |for |close |fetch |lock |copy t to stdout |do |call p() |vacuum |drop |\
    'a'|\"a\"|E'|U&|uescape |N'|B'|X'|$$|$a$|$1|\\'|''|/*|*/|--|\n|; |é|0x1F|1_0|007|1e3|1.5";

const NO_SETTINGS: [&str; 6] = ["names", "schema", "transaction", "constraints", "local", "session"];
const CURSOR_WITH_HOLD: i32 = 0x20;

fn classes(node: &Node) -> &'static [Class] {
    match node {
        Node::SelectStmt(_) | Node::InsertStmt(_) | Node::UpdateStmt(_) => &[Class::Plain],
        Node::DeleteStmt(_) | Node::MergeStmt(_) => &[Class::Plain],
        Node::TransactionStmt(statement) => match statement.kind() {
            Transaction::TransStmtBegin => &[Class::Begin("BEGIN")],
            Transaction::TransStmtStart => &[Class::Begin("START TRANSACTION")],
            Transaction::TransStmtCommit if !statement.chain => &[Class::End(Ending::Commit)],
            Transaction::TransStmtRollback if !statement.chain => &[Class::End(Ending::Rollback)],
            _ => &[Class::Control],
        },
        // The pooler may hold back a SET LOCAL, but need not.
        Node::VariableSetStmt(set) if set.is_local || set.name == "TRANSACTION" => {
            &[Class::SetLocal, Class::Control]
        }
        Node::VariableSetStmt(_) | Node::ConstraintsSetStmt(_) | Node::VariableShowStmt(_) => {
            &[Class::Control]
        }
        Node::LockStmt(_) | Node::NotifyStmt(_) | Node::CheckPointStmt(_) => &[Class::Control],
        Node::ListenStmt(_) | Node::UnlistenStmt(_) | Node::ClosePortalStmt(_) => &[Class::Control],
        Node::CopyStmt(_) => &[Class::Copy],
        _ => &[Class::Utility],
    }
}

/// The text that PostgreSQL hands to a setting for this value.
fn text_of(value: &pg_query::Node) -> Option<String> {
    let Some(Node::AConst(constant)) = &value.node else { return None };
    match constant.val.as_ref()? {
        Val::Ival(integer) => Some(integer.ival.to_string()),
        Val::Fval(float) => Some(float.fval.clone()),
        Val::Sval(string) => Some(string.sval.clone()),
        _ => None,
    }
}

/// The scanner may give up on a SET, but what it does say must be true.
fn agrees_on_set(set: &VariableSetStmt, effects: &[&Effect]) -> bool {
    let is_named = |name: &[u8]| name.eq_ignore_ascii_case(set.name.as_bytes());
    let its_scope = if set.is_local { Scope::Transaction } else { Scope::Session };
    match (set.kind(), effects.first()) {
        (_, Some(Effect::Opaque)) => true,
        (VariableSetKind::VarSetMulti, _) => set.is_local || set.name != "SESSION CHARACTERISTICS",
        (VariableSetKind::VarResetAll, Some(Effect::Reset { name: None, .. })) => true,
        (
            VariableSetKind::VarReset | VariableSetKind::VarSetDefault,
            Some(Effect::Reset { name: Some(name), scope, .. }),
        ) => is_named(name.as_bytes()) && *scope == its_scope,
        (_, Some(Effect::Set { name: Operand::Constant(name), value, scope })) => {
            let is_true = match (value, &set.args[..]) {
                (Operand::Computed, _) => true,
                // A keyword's meaning is the setting's own affair.
                _ if ["xmloption", "timezone"].contains(&&*set.name) => true,
                (Operand::Constant(value), [only]) => {
                    text_of(only).is_some_and(|text| text.as_bytes() == value)
                }
                _ => false,
            };
            is_named(name) && *scope == its_scope && is_true
        }
        _ => false,
    }
}

/// Effects that can only happen once are noted once in a text, so those are looked for among `all`.
fn agrees_on_effects(node: &Node, effects: &[&Effect], all: &[Located]) -> bool {
    let has = |effect| all.iter().any(|located| located.effect == effect);
    let names = |verb, name: &str| effects.contains(&&Effect::Names(verb, name.into()));
    let pins = |reason| has(Effect::Pins(reason));
    match node {
        // These are keywords, and no setting has such a name, so the statement fails.
        Node::VariableSetStmt(set) if NO_SETTINGS.contains(&&*set.name) => true,
        Node::VariableSetStmt(set) => {
            agrees_on_set(set, effects) || effects.is_empty() && has(Effect::Opaque)
        }
        Node::PrepareStmt(prepare) => pins(PinReason::Prepared) && names(Verb::Prepare, &prepare.name),
        Node::ExecuteStmt(execute) => names(Verb::Execute, &execute.name),
        Node::DeallocateStmt(all) if all.isall => has(Effect::DeallocatesAll),
        Node::DeallocateStmt(one) => names(Verb::Deallocate, &one.name),
        Node::ListenStmt(_) => has(Effect::Listen),
        Node::DeclareCursorStmt(cursor) => cursor.options & CURSOR_WITH_HOLD == 0 || pins(PinReason::Cursor),
        Node::CreateStmt(table) if table.oncommit() != pg_query::protobuf::OnCommitAction::OncommitDrop => {
            table.relation.as_ref().is_none_or(|name| name.relpersistence != "t")
                || pins(PinReason::TempTable)
        }
        Node::SelectStmt(select) => {
            let into = select.into_clause.as_ref().and_then(|into| into.rel.as_ref());
            into.is_none_or(|name| name.relpersistence != "t") || pins(PinReason::TempTable)
        }
        _ => true,
    }
}

fn compare(text: &str, nodes: &[Node]) {
    let found = scan(text.as_bytes(), Dialect::default());
    let allowed = match nodes {
        [] => &[Class::Control],
        [node] => classes(node),
        _ if nodes.iter().all(|node| classes(node) == [Class::Plain]) => &[Class::Plain],
        _ => &[Class::Mixed],
    };
    assert!(allowed.contains(&found.class), "class: {text:?} is {:?}, not {allowed:?}", found.class);

    // A statement with an effect, put at the end, tells how many the scanner saw before it.
    let extended = scan(format!("{text}\n;reset last").as_bytes(), Dialect::default());
    let last = extended.effects.last().map(|last| (last.index, last.span.start));
    assert_eq!(last, Some((nodes.len(), text.len() + 2)), "splitting: {text:?}");

    for (index, node) in nodes.iter().enumerate() {
        let own = found.effects.iter().filter(|located| located.index == index);
        let effects: Vec<_> = own.map(|located| &located.effect).collect();
        assert!(
            agrees_on_effects(node, &effects, &found.effects),
            "effects: {text:?} has {effects:?} at {index}"
        );
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for dialect in [Dialect::default(), Dialect::new(b"off", b"UTF8"), Dialect::new(b"off", b"SJIS")] {
        scan(input, dialect);
        statement::redact(input, dialect);
        Literals::of(input, dialect);
    }
    let text = landlord_fuzz::spell(input, WORDS);
    let class = scan(text.as_bytes(), Dialect::default()).class;
    match pg_query::parse(&text, pg_query::ParserOptions::default()) {
        Ok(parsed) => {
            let nodes: Vec<_> = parsed.protobuf.stmts.into_iter().filter_map(|raw| raw.stmt?.node).collect();
            compare(&text, &nodes);
        }
        // The pooler answers these itself, so it must not pass one that PostgreSQL would refuse.
        Err(pg_query::Error::Parse(error)) => {
            assert!(
                !matches!(class, Class::Begin(_) | Class::End(_)),
                "accepted: {text:?} as {class:?}: {error}"
            );
        }
        Err(_) => {}
    }
});
