//! Random conversations from a seed, and their reduction to the few messages that show a difference.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::difference::Difference;
use super::rig::Rig;
use super::script::Script;

const STATEMENTS: &str = include_str!("statements.txt");

/// Ends whatever is open, reads the session's state, and gives up all that could pin a server.
const EPILOGUE: [&str; 4] = ["S", "rollback", SESSION_STATE, "discard all"];

const SESSION_STATE: &str = "select (select count(*) from public.orders), current_user, \
    current_setting('work_mem'), current_setting('search_path'), current_setting('random_page_cost'), \
    current_setting('transaction_isolation'), coalesce(current_setting('my.flag', true), '')";

/// Writes, each made of moves. A move is a message, or a few that make sense only together.
#[derive(Clone)]
pub struct Conversation(Vec<Vec<String>>);

struct Dice {
    rng: StdRng,
    /// A few themes for each conversation, so that related statements meet often.
    statements: Vec<&'static str>,
}

impl Dice {
    fn new(seed: u64) -> Dice {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut statements = Vec::new();
        for (at, theme) in STATEMENTS.split("\n\n").enumerate() {
            if at < 2 || rng.random_ratio(1, 4) {
                statements.extend(theme.lines().filter(|line| !line.starts_with('#')));
            }
        }
        Dice { rng, statements }
    }

    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices.choose(&mut self.rng).unwrap()
    }

    fn sql(&mut self) -> &'static str {
        self.statements.choose(&mut self.rng).unwrap()
    }

    fn simple(&mut self) -> String {
        let count = *[1, 1, 1, 1, 2, 3].choose(&mut self.rng).unwrap();
        (0..count).map(|_| self.sql()).collect::<Vec<_>>().join("; ")
    }

    fn extended(&mut self) -> String {
        let (name, portal, sql) =
            (self.pick(&["-", "s1", "s1", "s2"]), self.pick(&["-", "-", "p1"]), self.sql());
        match self.rng.random_range(0..43) {
            0..12 => format!("X {sql}"),
            12..17 => format!("P {name} {sql}"),
            17..20 => format!("C {name} | P {name} {sql} | B - {name} | E -"),
            20..26 => format!("B {portal} {name} | E {portal}"),
            26 => format!("B {portal} {name}"),
            27 => "P - select id from orders where id > $1 order by 1 | B rows - 4 | E rows 1".into(),
            // Only a query's portal is resumed: PostgreSQL 15 can crash on a finished SAVEPOINT's.
            28..31 => "E rows 2".into(),
            31 => format!("D {name}"),
            32 => format!("Dp {portal}"),
            33 => format!("C {name}"),
            34 => format!("Cp {portal}"),
            35 => format!("C in | P in copy notes (n) from stdin | B - in | E - | {}", self.copy_rows()),
            36 => "S".into(),
            37 => "H".into(),
            // What SQL has prepared or declared, and a unit inside a batch.
            38..41 => self.pick(&["B - q | E -", "D q", "C q", "E k 1", "Dp k", "Cp k", "F 177 1 2"]).into(),
            _ => self.simple(),
        }
    }

    fn copy_rows(&mut self) -> &'static str {
        self.pick(&["d 5 | d 6 | c", "S | d 5 | c", "d 5 | f", "d five | d 6 | c", "c"])
    }

    fn write(&mut self) -> Vec<String> {
        match self.rng.random_range(0..20) {
            0..6 => vec![self.simple()],
            6 => vec![self.simple(), self.simple()],
            7 => vec![format!("copy notes (n) from stdin | {}", self.copy_rows())],
            8 => vec![self.pick(&["F 2077 app.tenant_id", "F 177 1 2", "F 154 1 0", "Q", "f"]).into()],
            _ => {
                let mut moves: Vec<_> = (0..self.rng.random_range(1..5)).map(|_| self.extended()).collect();
                moves.extend(
                    ["S", "S", "S", "S", "S", "H"]
                        .get(self.rng.random_range(0..7))
                        .map(|end| end.to_string()),
                );
                moves
            }
        }
    }
}

impl Conversation {
    pub fn from_seed(seed: u64) -> Conversation {
        let mut dice = Dice::new(seed);
        Conversation((0..dice.rng.random_range(3..14)).map(|_| dice.write()).collect())
    }

    pub fn script(&self) -> Script {
        let writes = self.0.iter().filter(|moves| !moves.is_empty()).map(|moves| moves.join(" | "));
        Script { lines: writes.chain(EPILOGUE.map(String::from)).collect(), ..Script::default() }
    }

    /// Every conversation that is one write, one move or one statement shorter.
    fn simpler(&self) -> Vec<Conversation> {
        let mut candidates = Vec::new();
        let mut change = |write: usize, edit: &dyn Fn(&mut Vec<String>)| {
            let mut candidate = self.clone();
            edit(&mut candidate.0[write]);
            candidate.0.retain(|moves| !moves.is_empty());
            candidates.push(candidate);
        };
        (0..self.0.len()).rev().for_each(|write| change(write, &Vec::clear));
        for (write, moves) in self.0.iter().enumerate() {
            for (at, text) in moves.iter().enumerate() {
                if moves.len() > 1 {
                    change(write, &|moves| drop(moves.remove(at)));
                }
                if !text.contains("$$") {
                    let shorter =
                        [text.split_once("; ").map(|cut| cut.1), text.rsplit_once("; ").map(|cut| cut.0)];
                    for text in shorter.into_iter().flatten() {
                        change(write, &|moves| moves[at] = text.into());
                    }
                }
            }
        }
        candidates
    }

    /// Drops parts for as long as a difference remains, and returns the one that is left.
    pub async fn shrink(&mut self, rig: &mut Rig, mut difference: Difference) -> Difference {
        let patience = rig.patience;
        // Each try at a hang lasts as long as our patience.
        if difference.is_hang() {
            rig.patience = Duration::from_secs(3);
        }
        let (mut at, mut failures) = (0, 0);
        while let candidates = self.simpler()
            && failures < candidates.len()
        {
            let candidate = &candidates[at % candidates.len()];
            match rig.compare(&candidate.script()).await {
                Ok(()) => (at, failures) = (at + 1, failures + 1),
                Err(found) => (*self, difference, failures) = (candidate.clone(), found, 0),
            }
        }
        rig.patience = patience;
        difference
    }

    /// The conversation in the notation of the cases, and then `difference`.
    pub fn report(&self, difference: &Difference) -> String {
        let lines = self.script().lines;
        format!("{}\n--\n{difference}", lines[..lines.len() - EPILOGUE.len()].join("\n"))
    }
}
