//! Console commands: any text is split or refused, and quoting its words changes nothing.
#![no_main]

use landlord::fuzzing::{Command, split};

const WORDS: &str = "show |select 1|set |reset |begin |commit |discard |deallocate |close |unlisten |all |pause |resume |kill |\
    kill_client |disable |enable |reconnect |wait_close |reload |shutdown |wait_for_servers |wait_for_clients |\
    tenant |session |local |to |time zone |application_name |/*|*/|--|\u{feff}|\u{a0}|é|İ|18446744073709551616";

/// The opening words of all that a read-only user may send.
const HARMLESS: &str =
    "show select set reset begin start commit end rollback abort discard deallocate close unlisten";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(statements) = split(&landlord_fuzz::spell(input, WORDS)) else { return };
    for statement in statements {
        let quoted: Vec<_> = statement.iter().map(|word| format!("'{}'", word.replace('\'', "''"))).collect();
        assert_eq!(split(&quoted.join(" ")), Ok(vec![statement.clone()]));

        let (command, verb) = (Command::parse(&statement), statement[0].to_ascii_lowercase());
        if !matches!(command, Ok(Command::Change(_)) | Err(_)) {
            assert!(
                HARMLESS.split(' ').any(|word| word == verb),
                "{statement:?} is {command:?}, and needs no admin"
            );
        }
        let lower = [&[verb], &statement[1..]].concat();
        assert_eq!(Command::parse(&lower).ok(), command.ok(), "the verb's case made a difference");
    }
});
