//! A client that writes at random, and knows what its rows must be.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use tokio_postgres::{Client, Error, NoTls};

use crate::lifecycle::secured;

/// Each has an `id` and a `value`. A folder's and a seat's value is unique, and a note's is its folder.
const TABLES: [&str; 4] = ["folders", "seats", "notes", "readings"];

/// Each writer has this many ids and values to itself.
const RANGE: i64 = 1_000_000;

pub fn schema() -> String {
    secured("folders", "id int8 primary key, value int8 not null unique")
        + &secured("seats", "id int8, value int8 not null unique, primary key (tenant_id, id)")
        + &secured("turns", "writer int8 primary key, turn int8 not null")
        + &secured("readings", "id int8 primary key, value int8").replacen(
            ");\n",
            ") partition by hash (id);",
            1,
        )
        + "create table readings_0 partition of readings for values with (modulus 2, remainder 0);
           create table readings_1 partition of readings for values with (modulus 2, remainder 1);
           create table notes (id int8 primary key, body text,
                               value int8 not null references folders on update cascade on delete cascade);
           create index on notes (value);
           comment on table notes is 'landlord:ignore'"
}

/// The value of each row, by table and id.
type Model = BTreeMap<(&'static str, i64), i64>;

pub struct Writer {
    url: String,
    number: i64,
    random: StdRng,
    last_used: i64,
    /// The rows after every transaction that has committed, and how many have.
    model: Model,
    turn: i64,
    /// The rows after a transaction whose outcome was not heard.
    in_doubt: Option<Model>,
}

impl Writer {
    pub fn new(url: String, number: i64, seed: u64) -> Self {
        let random = StdRng::seed_from_u64(seed << 8 | number as u64);
        Self { url, number, random, last_used: number * RANGE, model: Model::new(), turn: 0, in_doubt: None }
    }

    /// Connects again when its connection is lost, and ends with a comparison. Counts acknowledged transactions in `written`.
    pub async fn run(mut self, written: &Cell<u64>, done: &Cell<bool>) {
        while let Err(error) = self.session(written, done).await {
            let class = error.code().map_or("08", |code| &code.code()[..2]);
            assert!(["08", "57"].contains(&class), "writer {} is refused: {error:?}", self.number);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn session(&mut self, written: &Cell<u64>, done: &Cell<bool>) -> Result<(), Error> {
        let (client, connection) = tokio_postgres::connect(&self.url, NoTls).await?;
        tokio::spawn(connection);
        self.resolve_doubt(&client).await?;
        while !done.get() {
            self.transaction(&client).await?;
            written.set(written.get() + 1);
            if self.turn % 10 == 0 {
                self.compare(&client).await?;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        self.compare(&client).await
    }

    /// Each transaction counts itself, so the count says whether the last one committed. This waits for it.
    async fn resolve_doubt(&mut self, client: &Client) -> Result<(), Error> {
        let count = "insert into turns (writer, turn) values ($1, 0)
                     on conflict (writer) do update set turn = turns.turn returning turn";
        let turn: i64 = client.query_one(count, &[&self.number]).await?.get(0);
        if let Some(model) = self.in_doubt.take().filter(|_| turn == self.turn + 1) {
            (self.model, self.turn) = (model, turn);
        }
        assert_eq!(turn, self.turn, "writer {} has lost acknowledged transactions", self.number);
        Ok(())
    }

    async fn transaction(&mut self, client: &Client) -> Result<(), Error> {
        let mut model = self.model.clone();
        let statements: Vec<_> =
            (0..self.random.random_range(1..5)).map(|_| self.change(&mut model)).collect();
        let is_long = self.random.random_ratio(1, 40);
        client.batch_execute("begin").await?;
        let count = "update turns set turn = turn + 1 where writer = $1 returning turn";
        let turn = client.query_opt(count, &[&self.number]).await?.map(|row| row.get::<_, i64>(0));
        assert_eq!(turn, Some(self.turn + 1), "writer {} has lost acknowledged transactions", self.number);
        client.batch_execute(&statements.join(";")).await?;
        if is_long {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        self.in_doubt = Some(model.clone());
        client.batch_execute("commit").await?;
        (self.model, self.turn, self.in_doubt) = (model, self.turn + 1, None);
        Ok(())
    }

    fn unused(&mut self) -> i64 {
        self.last_used += 1;
        self.last_used
    }

    fn pick(&mut self, model: &Model, table: &'static str) -> Option<(i64, i64)> {
        model
            .range((table, 0)..(table, i64::MAX))
            .choose(&mut self.random)
            .map(|(&(_, id), &value)| (id, value))
    }

    /// Makes one change to the model, and returns the SQL that does the same.
    fn change(&mut self, model: &mut Model) -> String {
        let (table, new) = (TABLES[self.random.random_range(0..TABLES.len())], self.unused());
        let value = if table == "notes" { self.pick(model, "folders").map(|(id, _)| id) } else { Some(new) };
        let Some(value) = value else { return String::new() };
        let rows = self.pick(model, table).zip(self.pick(model, table));
        match (self.random.random_range(0..7), rows) {
            (0, Some(((id, _), _))) => {
                model.remove(&(table, id));
                model.retain(|&(child, _), folder| (table, child, *folder) != ("folders", "notes", id));
                format!("delete from {table} where id = {id}")
            }
            (1, Some(((id, kept), _))) => {
                model.remove(&(table, id));
                model.insert((table, new), kept);
                let notes = model
                    .iter_mut()
                    .filter(|((child, _), folder)| (table, *child, **folder) == ("folders", "notes", id));
                notes.for_each(|(_, folder)| *folder = new);
                format!("update {table} set id = {new} where id = {id}")
            }
            (2 | 3, Some(((one, first), (other, second)))) => {
                model.extend([((table, one), second), ((table, other), first)]);
                let set = |id, value| format!("update {table} set value = {value} where id = {id}");
                [set(one, value), set(other, first), set(one, second)].join(";")
            }
            (4, Some(((id, _), _))) => {
                model.insert((table, id), value);
                format!("update {table} set value = {value} where id = {id}")
            }
            _ => {
                model.insert((table, new), value);
                match table {
                    "notes" => {
                        format!("insert into notes values ({new}, repeat(md5('{new}'), 200), {value})")
                    }
                    _ => format!("insert into {table} (id, value) values ({new}, {value})"),
                }
            }
        }
    }

    async fn compare(&self, client: &Client) -> Result<(), Error> {
        let mut stored = Model::new();
        for table in TABLES {
            let own = format!("select id, value from {table} where id / {RANGE} = {}", self.number);
            stored.extend(client.query(&own, &[]).await?.iter().map(|row| ((table, row.get(0)), row.get(1))));
        }
        assert_eq!(stored, self.model, "writer {} does not find the rows that it wrote", self.number);
        Ok(())
    }
}
