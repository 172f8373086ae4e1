//! What stops the script, and what it leaves as it is.

use super::*;

const CROSSING: &str = "update docs set author = 2 where id = 1";
const PROTECTED: &str =
    "select landlord.protect('users', 'account_id'), landlord.protect('docs', 'account_id')";
const OWN_POLICIES: &str = "
    alter table users enable row level security, force row level security;
    alter table docs enable row level security, force row level security;
    create policy own on users using (account_id = current_setting('app.tenant_id')::bigint);
    create policy own on docs using (account_id = current_setting('app.tenant_id')::bigint)";

/// Runs the script, which must stop, and then the query that it gives, as the owner.
async fn listed(legacy: &Legacy, script: &str, problem: &str) -> Rows {
    let outcome = legacy.apply(script).await;
    assert!(outcome.code == Some(3) && outcome.stderr.contains(problem), "{outcome:?}");
    let query = outcome.stderr.split("This lists them:\n").nth(1).unwrap().lines().next().unwrap();
    legacy.db.client("migrator").await.rows(query).await
}

#[tokio::test]
async fn rows_that_cross_tenants_stop_it_even_where_row_security_hides_them() {
    for security in ["", PROTECTED, OWN_POLICIES] {
        let view = "create view emails as select email from users; grant select on emails to app";
        let legacy = Legacy::new(&format!("{SHOP}; {view}; {CROSSING}; {security}")).await;
        let script = legacy.script().await;
        assert_eq!(listed(&legacy, &script, "cross tenants").await, [["1", "1", "2"]], "{security}");
        if !security.is_empty() {
            let pooler = legacy.setup.start().await;
            let peek = "set landlord.adopting = on; select email from users union all table emails";
            assert_eq!(pooler.wire("alice").await.rows(peek).await, [["a"], ["a"]], "{security}");
        }
        let added = "select count(*) from pg_attribute where attrelid = 'sessions'::regclass and attname = 'account_id'";
        assert_eq!(legacy.db.value(added).await, "0");
        legacy.db.run("update docs set author = 1 where id = 1").await;
        legacy.apply(&script).await.success();
        legacy.is_clean().await;
        legacy.has_no_leftovers().await;
        assert_eq!(legacy.db.rows("select account_id from sessions order by id").await, [["1"], ["2"]]);
    }
}

#[tokio::test]
async fn a_child_of_two_tenants_rows_stops_it() {
    let likes =
        "create table likes (doc bigint not null references docs, fan bigint not null references users);
        insert into likes values (1, 1), (1, 2)";
    let legacy = Legacy::new(&format!("{SHOP}; {likes}")).await;
    assert_eq!(listed(&legacy, &legacy.script().await, "cross tenants").await, [["1", "2", "1"]]);
    let protected = "select count(*) from pg_tables where rowsecurity and schemaname = 'public'";
    assert_eq!(legacy.db.value(protected).await, "0");
}

#[tokio::test]
async fn a_fix_of_check_does_not_validate_a_key_over_hidden_rows() {
    let legacy = Legacy::new(&format!("{SHOP}; {CROSSING}; {PROTECTED}")).await;
    let findings = legacy.findings().await;
    let key = findings.iter().find(|it| it["object"] == "docs_author_fkey ON public.docs").unwrap();
    let owner = legacy.db.client("migrator").await;
    assert_eq!(sqlstate(owner.simple_query(key["fix"].as_str().unwrap()).await), "23503");
}

#[tokio::test]
async fn a_restrictive_policy_that_hides_rows_stops_it_for_the_owner_alone() {
    let narrow = "create policy narrow on docs as restrictive using (id > 1)";
    let legacy = Legacy::new(&format!("{SHOP}; {PROTECTED}; {narrow}")).await;
    let script = legacy.script().await;
    let outcome = legacy.apply(&script).await;
    assert!(outcome.code == Some(3) && outcome.stderr.contains("hides rows of public.docs"), "{outcome:?}");
    run(&mut legacy.psql("postgres", &script)).await.success();
    legacy.is_clean().await;
}

#[tokio::test]
async fn rows_of_no_tenant_stop_it() {
    let more = "create table templates (name text, account_id bigint, author bigint references users);
        create table drafts (name text, author bigint references users);
        insert into templates values ('for all', null, 1); insert into drafts values ('lost', null), ('kept', 2)";
    let legacy = Legacy::new(&format!("{SHOP}; {more}")).await;
    let script = legacy.script().await;
    assert_eq!(listed(&legacy, &script, "belong to no tenant").await, [["for all", "NULL", "1"]]);
    legacy.db.run("comment on table templates is 'landlord:ignore'").await;
    let script = legacy.script().await;
    assert_eq!(listed(&legacy, &script, "belong to no tenant").await, [["lost", "NULL", "NULL"]]);
    legacy.db.run("update drafts set account_id = 1 where name = 'lost'").await;
    legacy.adopt().await;
}

#[tokio::test]
async fn a_key_that_on_conflict_needs_stays_until_the_application_has_changed() {
    let upsert = |columns: &str| {
        format!("insert into users (account_id, email) values (1, 'a') on conflict ({columns}) do nothing")
    };
    let legacy = Legacy::new(SHOP).await;
    let script = legacy.script().await;
    run(legacy.psql("migrator", &script).arg("-vkeep_old_keys=on")).await.success();
    legacy.db.run(&format!("{}; {}", upsert("email"), upsert("account_id, email"))).await;
    assert_eq!(legacy.shell.command(&["check"]).await.code, Some(1));
    legacy.shell.command(&["check", "--fail-on", "grave"]).await.success();

    legacy.db.run(&format!("create procedure sign_up() language sql as $${}$$", upsert("email"))).await;
    assert!(legacy.apply(&script).await.stderr.contains("ON CONFLICT in public.sign_up()"));
    legacy.db.run("call sign_up(); drop procedure sign_up").await;
    legacy.apply(&script).await.success();
    legacy.is_clean().await;
}

#[tokio::test]
async fn a_large_table_is_locked_for_a_build_only_on_request() {
    let more =
        "create table ranks (account_id bigint not null, place int unique deferrable, filler char(1000));
        insert into ranks select 1, n, '' from generate_series(1, 5000) n";
    let legacy = Legacy::new(more).await;
    let script = legacy.script().await;
    assert!(legacy.apply(&script).await.stderr.contains("-v long_locks=on"));
    assert_eq!(legacy.findings().await.len(), 1);
    run(legacy.psql("migrator", &script).arg("-vlong_locks=on")).await.success();
    legacy.is_clean().await;
}

#[tokio::test]
async fn a_function_that_the_new_column_would_break_stops_it() {
    let trigger = |insert: &str, when: &str| {
        format!(
            "create function f() returns trigger language plpgsql as $$ begin {insert}; return null; end $$;
             create trigger f after insert on sessions {when} execute function f()"
        )
    };
    let rows = |body: &str| format!("create function f() returns setof sessions {body}");
    let harmless =
        "create table history (op text, id bigint, user_id bigint); create table log (entry jsonb);
        create function whole() returns setof sessions language sql as 'select * from sessions';
        create function log() returns trigger language plpgsql as $$ begin
            -- insert into history select tg_op, new.*;
            insert into log values (to_jsonb(new.*)); return null; end $$;
        create trigger log after insert on sessions for each row execute function log()";
    let legacy = Legacy::new(&format!("{SHOP}; {harmless}")).await;
    let (script, owner) = (legacy.script().await, legacy.db.client("migrator").await);
    let audit = trigger("insert into history select tg_op, new.*", "for each row");
    for function in [
        audit.clone(),
        trigger("insert into history (op, id, user_id) values (tg_op, NEW.*)", "for each row"),
        trigger("insert into history select 'I', n.* from added n", "referencing new table as added"),
        rows("language sql as 'select id, user_id from sessions'"),
        rows("language plpgsql as 'begin return query select id, user_id from sessions; end'"),
        "create function f() returns bigint language sql set search_path = public
            as 'select account_id from sessions join users u on u.id = user_id'"
            .to_owned(),
    ] {
        owner.run(&function).await;
        let outcome = legacy.apply(&script).await;
        assert!(
            outcome.code == Some(3) && outcome.stderr.contains("fail: public.f()"),
            "{function}: {outcome:?}"
        );
        assert_eq!(owner.rows("table sessions").await[0].len(), 2);
        owner.run("drop function f cascade").await;
    }
    owner.run(&format!("{audit}; alter table history add account_id bigint")).await;
    legacy.apply(&script).await.success();
    legacy.db.run("insert into sessions (user_id) values (2)").await;
    assert_eq!(legacy.db.rows("table history").await, [["INSERT", "3", "2", "2"]]);
}
