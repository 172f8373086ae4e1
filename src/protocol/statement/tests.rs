//! What the scanner makes of the statements that drivers and people send.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn class(text: &str) -> Class {
    scan(text.as_bytes(), Dialect::default()).class
}

fn effects(text: &str) -> Vec<Effect> {
    scan(text.as_bytes(), Dialect::default()).effects.into_iter().map(|located| located.effect).collect()
}

fn constant(text: &str) -> Operand {
    Operand::Constant(text.into())
}

#[test]
fn a_custom_setting_may_begin_with_a_keyword() {
    for name in ["transaction.id", "constraints.x", "characteristics.x", "role.x", "local.x", "session.x"] {
        let set = Effect::Set { name: constant(name), value: constant("1"), scope: Scope::Session };
        for opening in ["set", "set session"] {
            assert_eq!(effects(&format!("{opening} {name} = 1")), std::slice::from_ref(&set), "{opening}");
        }
    }
}

#[test]
fn statements_are_classed_by_their_opening_words() {
    for (text, expected) in [
        ("", Class::Control),
        (" /* a /* commit; */ */ SELECT 1; (values (2));", Class::Plain),
        ("select $x$;commit;$x$, E'\\';begin', \"a;\"\"b\" -- ; vacuum", Class::Plain),
        ("select E'a'\n'\\'; commit'", Class::Plain),
        ("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY;", Class::Begin("BEGIN")),
        ("begin nonsense", Class::Control),
        ("commit work", Class::End(Ending::Commit)),
        ("commit and chain", Class::Control),
        ("rollback to a", Class::Control),
        ("set local work_mem = 1", Class::SetLocal),
        ("set local.x = 1", Class::Control),
        ("vacuum", Class::Utility),
        (
            "create function f() returns int begin atomic select case when true then 1 end; end",
            Class::Utility,
        ),
        ("create rule r as on insert to t do (select 1; select 2)", Class::Utility),
        ("begin; select 1", Class::Mixed),
    ] {
        assert_eq!(class(text), expected, "{text}");
    }
}

#[test]
fn backslashes_follow_the_session_setting() {
    let text = br"select '\'; commit; --'";
    assert_eq!(scan(text, Dialect::default()).class, Class::Mixed);
    assert_eq!(scan(text, Dialect::new(b"off", b"UTF8")).class, Class::Plain);
}

#[test]
fn every_spelling_of_a_tenant_choice_is_read() {
    for (text, value, scope) in [
        ("SET LOCAL App.Tenant_ID TO 7", constant("7"), Scope::Transaction),
        ("set session \"app.tenant_id\" = 'a''b'", constant("a'b"), Scope::Session),
        ("set app.tenant_id = 1, 2", Operand::Computed, Scope::Session),
        (
            "select pg_catalog.set_config('app.tenant_id', $2::text, TRUE)",
            Operand::Parameter(2),
            Scope::Transaction,
        ),
        ("select set_config('app.tenant_id', cast((-4) as varchar), false)", constant("-4"), Scope::Session),
        ("select set_config('app.tenant_id', '12'::char, true)", Operand::Computed, Scope::Session),
        ("select set_config('app.tenant_id', '1' || '2', true)", Operand::Computed, Scope::Session),
    ] {
        assert_eq!(effects(text), [Effect::Set { name: constant("app.tenant_id"), value, scope }], "{text}");
    }
}

#[test]
fn a_value_is_what_postgresql_would_store_or_else_unknown() {
    let long = "a".repeat(62);
    for (spelling, value) in [
        (format!("{long}bc"), constant(&format!("{long}b"))),
        (format!("\"{long}é\""), constant(&long)),
        ("-0".into(), constant("0")),
        ("007".into(), Operand::Computed),
        ("0x1F".into(), Operand::Computed),
        ("'1'\n'2'".into(), Operand::Computed),
    ] {
        let expected = Effect::Set { name: constant("a"), value, scope: Scope::Session };
        assert_eq!(effects(&format!("set a = {spelling}")), [expected], "{spelling}");
    }
}

#[test]
fn a_comment_that_never_ends_is_left_for_the_server_to_refuse() {
    assert_eq!(class("begin /* a /* b */"), Class::Control);
    assert_eq!(class("commit; /*"), Class::Mixed);
    assert_eq!(redact(b"select /* pw", Dialect::default()), "select ?");
}

#[test]
fn a_transaction_is_prepared_however_its_name_is_spelled() {
    assert_eq!(effects(r"prepare transaction E'\n'"), []);
    assert_eq!(class("prepare transaction as select"), Class::Utility);
}

#[test]
fn state_that_cannot_move_is_noticed() {
    assert_eq!(effects("create temp table t (temp int)"), [Effect::Pins(PinReason::TempTable)]);
    assert_eq!(effects("create temp table t (a int) on commit drop"), []);
    assert_eq!(effects("declare c cursor with hold for select 1"), [Effect::Pins(PinReason::Cursor)]);
    assert_eq!(
        effects("select pg_try_advisory_lock(1), pg_advisory_xact_lock(2)"),
        [Effect::Pins(PinReason::AdvisoryLock)]
    );
    assert_eq!(effects("DEALLOCATE PREPARE \"S_1\""), [Effect::Names(Verb::Deallocate, "S_1".into())]);
    assert_eq!(effects("alter role app set app.tenant_id = 2"), []);
}

#[test]
fn a_long_text_yields_a_bounded_number_of_effects() {
    assert_eq!(
        effects(&"deallocate all;discard all;".repeat(30_000)),
        [Effect::DeallocatesAll, Effect::DiscardsAll]
    );
    let found = effects(&"set a = 1;".repeat(30_000));
    assert_eq!((found.len(), found.last()), (MAX_EFFECTS + 2, Some(&Effect::TooMany)));
}

#[test]
fn only_a_text_that_reads_nothing_is_a_ping() {
    let is_ping = |text| scan(text, Dialect::default()).is_ping;
    let pings = ["", ";", "-- ping", "SELECT 1;", "select 1+1 as result", "select 'ping', 2"];
    assert!(pings.iter().all(|text| is_ping(text.as_bytes())));
    assert!(
        !["select 1 from t", "select f()", "select 1; table t", "table t"]
            .iter()
            .any(|text| is_ping(text.as_bytes()))
    );
}

#[test]
fn redaction_keeps_no_constant_and_no_comment() {
    let text = b"select /* pw */ 'a''b', $$c$$, 1_2.5 from t1 where x=$1 and y = E'unfinished";
    assert_eq!(redact(text, Dialect::default()), "select ?, ?, ? from t1 where x=$1 and y = ?");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 2000, ..Default::default() })]

    #[test]
    fn spans_of_any_text_lie_inside_it_and_in_order(
        text in r#"(set |reset |all|set_config|select |local |[a-e]|[;()'"$\\,.=: \n]|/\*|\*/|--|\$1){0,30}"#
    ) {
        let scan = scan(text.as_bytes(), Dialect::new(b"off", b"UTF8"));
        prop_assert!(scan.effects.iter().all(|found| found.span.start < found.span.end && found.span.end <= text.len()));
        prop_assert!(scan.effects.is_sorted_by_key(|found| found.span.start));
    }
}

#[test]
fn constants_that_a_setting_could_change_are_fragile() {
    let is_fragile = |text: &&str| {
        Literals::of(format!("select {text}").as_bytes(), Dialect::default()) >= Literals::Fragile
    };
    let fragile = [
        "'1/2/3'",
        "$$Jan 2 3$$",
        "'990108'",
        "'-1 2:03'",
        "'[today,)'",
        "'é'",
        r"'a\b'",
        "'{NULL}'",
        "'1'\n'2'",
        "a = null",
        "null = a",
    ];
    assert_eq!(fragile.into_iter().find(|text| !is_fragile(text)), None);
    let firm = ["a = 'open'", "interval '30 days'", "20200102, $1", "a is null", "1 -- '1/2/3'"];
    assert_eq!(firm.into_iter().find(is_fragile), None);
}

#[test]
fn a_moment_is_found_anywhere_in_a_string_and_nowhere_else() {
    let names = |text: &&str| {
        Literals::of(format!("select {text}").as_bytes(), Dialect::default()) == Literals::Moment
    };
    let moments = ["'now'", "' NOW'", "'[today,)'", "$$tomorrow$$", "$a$ yesterday 10:00$a$, $1"];
    assert_eq!(moments.into_iter().find(|text| !names(text)), None);
    assert_eq!(["now(), $1", "'nowhere'", "'a', today", "1 -- 'now'"].into_iter().find(names), None);
}

#[test]
fn the_second_byte_of_a_character_escapes_nothing() {
    for (encoding, string, class) in [
        ("SJIS", &b"\x95\\''"[..], Class::Plain),
        ("Shift_JIS", b"\\\x95\\''", Class::Plain),
        ("SJIS", b"\xb1\\''", Class::Mixed),
        ("GBK", b"\xb1\\''", Class::Plain),
        ("LATIN1", b"\xb1\\''", Class::Mixed),
    ] {
        let text = [b"select E'", string, b"; reset all; --'"].concat();
        assert_eq!(scan(&text, Dialect::new(b"on", encoding.as_bytes())).class, class, "{encoding}");
    }
}

#[test]
fn only_a_statement_that_is_certain_to_read_nothing_counts_as_set_up() {
    let purpose = |text: &str| scan(text.as_bytes(), Dialect::default()).parts().next().unwrap().purpose;
    for (texts, expected) in [
        (
            &["begin", "rollback to a", "set a = 1", "select set_config('a.b', lower($1), true), now()"][..],
            Purpose::Setup,
        ),
        (&["commit and chain", "END"], Purpose::End(Ending::Commit)),
        (
            &["select 1", "show all", "select set_config('a.b', f(), true)", "commit prepared 'a'"],
            Purpose::Work,
        ),
        (
            &[
                "select set_config('a.b', '1', true) where false",
                "select coalesce('', set_config('a.b', '1', true))",
            ],
            Purpose::Work,
        ),
    ] {
        assert_eq!(texts.iter().find(|text| purpose(text) != expected), None);
    }
}
