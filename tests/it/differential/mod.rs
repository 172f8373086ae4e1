//! Plays the same messages to a private connection and through the pooler, and demands the same replies.

mod difference;
mod generate;
mod neighbours;
mod owed;
mod rig;
mod script;
mod transcript;

use std::env;
use std::ops::Range;

use generate::Conversation;
use neighbours::Company;
use rig::Rig;

const CASES: [&str; 7] = [
    include_str!("cases/choices.txt"),
    include_str!("cases/context.txt"),
    include_str!("cases/copy.txt"),
    include_str!("cases/protocol.txt"),
    include_str!("cases/manual.txt"),
    include_str!("cases/session.txt"),
    include_str!("cases/drivers.txt"),
];

/// Enough to see the kinds of difference, without waiting for a hundred of one kind.
const MOST_REPORTS: usize = 8;

/// `SEEDS=0..5000` asks for a longer run.
fn seeds() -> Range<u64> {
    let Ok(seeds) = env::var("SEEDS") else { return 0..60 };
    let (from, to) = seeds.split_once("..").expect("SEEDS looks like 0..5000");
    from.parse().unwrap()..to.parse().unwrap()
}

/// `CASE=text` keeps the cases that have it in their name, and `CASES=file` plays another file.
async fn written_cases(mut rig: Rig) {
    let text =
        env::var("CASES").map_or_else(|_| CASES.concat(), |file| std::fs::read_to_string(file).unwrap());
    let mut scripts = script::scripts(&text);
    scripts.retain(|script| script.name.contains(&env::var("CASE").unwrap_or_default()));
    assert!(!scripts.is_empty(), "no case has that name");
    let mut reports = 0;
    for script in scripts {
        if let Err(difference) = rig.compare(&script).await
            && !difference.is_refusal_without_tenant(&script, rig.user)
        {
            eprintln!("== {}\n{difference}\n", script.name);
            reports += 1;
        }
    }
    assert_eq!(reports, 0, "cases differ from a private connection");
}

async fn random_conversations(mut rig: Rig) {
    let mut reports = 0;
    for seed in seeds() {
        let mut conversation = Conversation::from_seed(seed);
        if let Err(difference) = rig.compare(&conversation.script()).await {
            let difference = conversation.shrink(&mut rig, difference).await;
            eprintln!("== seed {seed}\n{}\n", conversation.report(&difference));
            reports += usize::from(!difference.is_documented(&conversation.script(), rig.user));
        }
        if reports == MOST_REPORTS {
            break;
        }
    }
    assert_eq!(reports, 0, "conversations differ from a private connection");
}

macro_rules! in_each_situation {
    ($($situation:ident: $user:expr, $company:ident, $adjust:expr;)*) => {$(
        mod $situation {
            use super::*;

            #[tokio::test]
            async fn written_cases_match_a_private_connection() {
                written_cases(Rig::new($user, Company::$company, $adjust).await).await;
            }

            #[tokio::test]
            async fn random_conversations_match_a_private_connection() {
                random_conversations(Rig::new($user, Company::$company, $adjust).await).await;
            }
        }
    )*};
}

in_each_situation! {
    alone: "alice", Nobody, async |setup| setup;
    beside_another_tenant: "alice", OtherTenant, async |setup| setup;
    beside_its_own_tenant: "alice", SameTenant, async |setup| setup;
    sealed: "web.acme", OtherTenant, async |setup| setup.sealed().await;
    choosing_its_tenant: rig::SERVICE, OtherTenant, async |setup| setup;
    in_session_mode: rig::IN_SESSION_MODE, OtherTenant, async |setup| setup;
    caching_unnamed_statements: "alice", OtherTenant, async |setup| setup.top("prepare_unnamed = true");
}

#[tokio::test]
async fn the_harness_notices_the_wrong_tenant_and_shrinks_to_the_cause() {
    let mut rig = Rig::new("carol", Company::Nobody, async |setup| setup).await;
    let mut conversation = Conversation::from_seed(1);
    let difference = rig.compare(&conversation.script()).await.unwrap_err();
    // The epilogue alone counts the orders, so nothing of the conversation is left.
    let difference = conversation.shrink(&mut rig, difference).await;
    let report = conversation.report(&difference);
    assert!(
        report.starts_with("\n--\n")
            && report.contains("private D[\"10\"")
            && report.contains("pooled  D[\"30\""),
        "{report}"
    );
}
