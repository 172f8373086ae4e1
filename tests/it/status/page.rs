//! The status page in Chromium.

use super::browser::Browser;
use super::*;
use crate::http::awkward_database;

const LONG_NAME: &str = "a_tenant_whose_name_is_far_too_long_for_one_line_of_a_phone";

#[tokio::test]
async fn the_page_tells_who_suffers_who_causes_it_and_with_what() {
    let db = Database::new().await;
    let more = format!("{}\n[tenants.{LONG_NAME}]\nid = '9'\ntier = 'standard'", awkward_database(&db));
    let setup = Setup::new(&db).size(2).tier(&format!("{PATIENT}\nrate = '100/s'")).more(&more);
    let (mut pooler, port) =
        with_http(setup.more("[users.watch]\npassword = 'first'\nmonitor = true"), "").await;
    let (mut pinned, mut running) = (pooler.wire("bob").await, pooler.wire("bob").await);
    pinned.rows("create temp table \"<img src=x>\" ()").await;
    running.rows("begin; select pg_sleep(0.01), 'secret'").await;
    let _waiter = queued(&pooler, "alice", COUNT).await;
    let mut page = Browser::open(&format!("http://watch:first@127.0.0.1:{port}/")).await;

    page.until_it_says("#databases", "globex is the noisy neighbour in app").await;
    page.until_it_says("#databases", "acme has 1 client waiting for the database's cap").await;
    page.evaluate("document.querySelector('#tenants a').click()").await;
    for text in
        ["max_connections 50, 2 held", "tokens left", "select pg_sleep(?)", "temporary", "<img src=x>"]
    {
        page.until_it_says("#detail", text).await;
    }
    let html = page.evaluate("document.body.innerHTML").await.to_string();
    assert_eq!(html.matches("<title>globex</title></path>").count(), 3, "one trace in each plot: {html}");
    assert!(["NaN", "undefined", "<img", "secret"].iter().all(|text| !html.contains(text)), "{html}");

    keeps_a_selection(&mut page).await;
    page.resize(360).await;
    page.type_into("#search", "A").await;
    page.until_it_says("#tenants", "2 of 4 tenants found").await;
    page.until_it_says("#tenants", "Longest wait").await;
    let overflowing = "[document.documentElement, ...document.querySelectorAll('.scroll')]
        .filter((it) => it.scrollWidth > it.clientWidth).length";
    assert_eq!(page.evaluate(overflowing).await, 0);

    pooler.kill();
    page.until_it_says("#trouble", "does not answer").await;
    page.until_it_says("#trouble", "The figures below are from").await;
    pooler.write_config(&setup_without_watch(&db, port));
    pooler.serve().await;
    page.until_it_says("#trouble", "refused this login").await;
}

fn setup_without_watch(db: &Database, port: u16) -> String {
    Setup::new(db).more(&format!("[http]\nlisten = '127.0.0.1:{port}'")).text()
}

/// The table has a wait in it, which changes at every refresh.
async fn keeps_a_selection(page: &mut Browser) {
    let select =
        "getSelection().selectAllChildren(document.querySelector('#tenants tbody')); `${getSelection()}`";
    let selected = page.evaluate(select).await;
    for _ in 0..2 {
        let before = page.text("#about").await;
        eventually("the page refreshes", async || page.text("#about").await != before).await;
    }
    assert!(selected.as_str().unwrap().contains("acme"));
    assert_eq!(page.evaluate("`${getSelection()}`").await, selected);
    assert!(
        page.evaluate("document.querySelector('#tenants').dataset.held").await.to_string().contains("As of")
    );
    page.evaluate("getSelection().removeAllRanges()").await;
}
