//! The model without a server. Those with one are in `postgres::system_catalog`.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::catalog::{Function, Schema, Source, Volatility};
use super::*;
use crate::protocol::statement::Dialect;

const VIEWER: Viewer<'static> = Viewer { role: "app", search_path: None };

/// A database whose functions `f0`, `f1` and so on have these bodies.
fn with_functions(bodies: impl IntoIterator<Item = String>) -> Model {
    let function = |(body, number): (String, Oid)| Function {
        oid: 20_000 + number,
        schema: 2200,
        name: format!("f{number}").into(),
        owner: 10,
        volatility: Volatility::Volatile,
        is_security_definer: false,
        source: Source::PlPgSql(body),
        defaults: None,
        settings: Vec::new(),
        result: 23,
        arguments: Vec::new(),
        inputs: Default::default(),
    };
    let catalog = Catalog {
        is_complete: true,
        schemas: [Schema { oid: 2200, name: "public".into(), users: Vec::new() }].into(),
        functions: bodies.into_iter().zip(0..).map(function).collect(),
        ..Catalog::default()
    };
    Model::new(&catalog, &Policy { tenant_setting: "App.Tenant_Id".into(), ..Policy::default() })
}

fn classify(model: &Model, statement: &str) -> Reach {
    model.classify(statement.as_bytes(), Dialect::default(), &VIEWER, Doubts::default())
}

#[test]
fn an_unread_database_makes_everything_suspect_and_refuses_nothing() {
    let model = Model::unread(&Policy::default());
    let reach = classify(&model, "select * from orders");
    assert!(reach.is_opaque() && reach.has_private_plan() && !classify(&model, "select 1").is_inert());
    assert_eq!((reach.exposure(), reach.needs_tenant()), (None, None));
    assert!(classify(&model, "drop table orders").may_change_schema());
}

#[test]
fn an_effect_goes_round_a_long_cycle() {
    let callers = (1..5_000).map(|next| format!("begin return f{next}(); end"));
    let model = with_functions(callers.chain(["begin set app.tenant_id = 1; return f0(); end".to_owned()]));
    assert!(classify(&model, "select f1()").may_set_tenant_for_session());
    assert!(classify(&model, "select 1").is_inert());
}

#[test]
fn no_custom_setting_is_lost_among_many() {
    let model = with_functions((0..100).map(|number| format!("begin set app.s{number} = 1; end")));
    assert_eq!(Vec::from_iter(classify(&model, "select f3()").custom_settings()), ["app.s3"]);
    assert!(classify(&model, "select f99()").custom_settings().any(|name| name == "app.s99"));
    assert_eq!(model.custom_settings().count(), 100);
}

#[test]
fn merging_keeps_what_either_statement_does() {
    let model = with_functions([]);
    let mut reach = classify(&model, "set a.b = 1");
    reach.merge(&classify(&model, "listen news"));
    assert!(reach.may_listen() && reach.custom_settings().eq(["a.b"]));
}

#[test]
fn deep_nesting_hides_nothing() {
    let model = with_functions(["begin listen news; end".to_owned()]);
    let parentheses = format!("select {}f0(){}", "(".repeat(50_000), ")".repeat(50_000));
    assert!(classify(&model, &parentheses).may_listen());
    let block = |inner, depth| format!("do $q{depth}$ begin {inner}; end $q{depth}$");
    assert!(classify(&model, &(0..50).fold("perform f0()".to_owned(), block)).is_opaque());
    assert!(Expression::parse(&"(".repeat(50_000)).effects.has(Effects::OPAQUE));
}

const PIECES: &str = "select from ( ) [ ] , ; . :: with recursive as t f0 \"t\" u& set_config 'a.b' true $1 $$ do \
    begin end if then case execute create temp table into update set delete using insert merge copy explain \
    prepare declare drop alter index truncate < # é \\ { } :args";

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(14), cases: 2_000, ..ProptestConfig::default() })]

    #[test]
    fn any_text_is_read_to_its_end(
        pieces in prop::collection::vec(prop::sample::select(Vec::from_iter(PIECES.split(' '))), 0..30),
    ) {
        let text = pieces.join(" ");
        Expression::parse(&text);
        let model = with_functions([text.clone()]);
        prop_assert_eq!(classify(&model, &text).exposure().cloned(), None);
    }
}
