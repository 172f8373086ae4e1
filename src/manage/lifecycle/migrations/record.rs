//! The catalog's record of migrations, and the locks that keep migrations, moves and new tenants apart.

use std::collections::HashMap;

use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use super::file::MigrationFile;
use super::place::Place;
use crate::config::Config;
use crate::config::tenancy::Placement;
use crate::manage::lifecycle::command::Location;
use crate::manage::lifecycle::error::{Context, Result, refuse};
use crate::manage::lifecycle::session::UNINTERRUPTED;
use crate::manage::lifecycle::tenant_lock::kept_elsewhere;
use crate::{catalog, postgres};

/// A run holds it for each place that it is changing, and a move shares it for both its ends.
const PLACE_KEY: &str = "hashtextextended('landlord place ' || $1, 0)";
/// `tenant add` shares it from reading the record until it commits.
const NEW_PLACE_KEY: &str = "hashtextextended('landlord new place', 0)";
const RUN_KEY: &str = "hashtextextended('landlord migrate', 0)";

/// The migrations that a place should have. One that has been tried and has succeeded nowhere is not among them.
const IN_FORCE: &str = "
    SELECT * FROM landlord_catalog.migrations
    WHERE EXISTS (SELECT FROM landlord_catalog.migration_places WHERE migration = name AND state = 'done' OFFSET 0)
        OR NOT EXISTS (SELECT FROM landlord_catalog.migration_places WHERE migration = name OFFSET 0)";

/// Characters of an error that are stored.
const MAX_ERROR: i32 = 8_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    /// Some or all of it may have been applied.
    Started,
    Failed,
    Done,
}

impl State {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Started => "started",
            Self::Failed => "failed",
            Self::Done => "done",
        }
    }

    fn parse(text: Option<&str>) -> Option<Self> {
        [Self::Started, Self::Failed, Self::Done].into_iter().find(|state| Some(state.as_str()) == text)
    }
}

/// A migration that a place lacks.
pub(crate) struct Missing {
    pub(crate) name: String,
    pub(crate) position: i64,
    /// The checksum of the command line, if it is a tool's.
    pub(crate) tool: Option<String>,
    pub(crate) state: Option<State>,
    pub(crate) error: Option<String>,
}

/// A migration as the catalog has it.
pub(crate) struct Migration {
    pub(crate) name: String,
    pub(crate) position: i64,
    pub(crate) checksum: String,
    pub(crate) is_tool: bool,
    pub(super) scope: Vec<String>,
    pub(super) tables_before: Vec<String>,
    pub(super) tables_after: Vec<String>,
}

/// Stands in a migration's scope once a tenant has moved between a place that it is for and one of this kind.
fn crossed(scope: &str) -> String {
    format!("crossed {scope}")
}

impl Migration {
    /// A kind of place among these that it can no longer be widened to: moved rows would get it twice, or never.
    pub(crate) fn closed_scope<'s>(&self, scopes: &'s [String]) -> Option<&'s String> {
        scopes.iter().find(|scope| !self.scope.contains(scope) && self.scope.contains(&crossed(scope)))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Record<'c> {
    client: &'c Client,
    /// False for a catalog of version 1, which reads as if no migration had been run.
    has_tables: bool,
}

impl<'c> Record<'c> {
    /// A connection to the catalog. For a run, it excludes other runs, and the catalog is upgraded.
    pub(crate) async fn connect(config: &Config, is_run: bool) -> Result<Client> {
        let mut client = catalog::connect(config).await?;
        if let Some(settings) = config.catalog.as_ref().filter(|_| is_run) {
            let checked = postgres::dial::ensure_private_sessions(&settings.url).await;
            checked.context(|| format!("cannot take locks in the catalog at {}", settings.url))?;
            client.batch_execute(&format!("{UNINTERRUPTED}; SET lock_timeout = '10s'")).await?;
            match client.batch_execute(&format!("SELECT pg_advisory_lock({RUN_KEY})")).await {
                Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                    refuse!("another `landlord migrate` is running; try again when it has ended")
                }
                other => other?,
            }
            catalog::upgrade(&mut client).await.context(|| "cannot upgrade the catalog".to_owned())?;
            client.batch_execute("SET lock_timeout = 0").await?;
        }
        Ok(client)
    }

    pub(crate) async fn on(client: &'c Client) -> Result<Self> {
        const EXISTS: &str =
            "SELECT FROM pg_tables WHERE schemaname = 'landlord_catalog' AND tablename = 'migrations'";
        Ok(Self { client, has_tables: client.query_opt(EXISTS, &[]).await?.is_some() })
    }

    async fn migrations(self, from: &str, name: Option<&str>) -> Result<Vec<Migration>> {
        if !self.has_tables {
            return Ok(Vec::new());
        }
        let sql = format!(
            "SELECT name, position, checksum, sql IS NULL, scope, tables_before, tables_after
             FROM ({from}) AS m WHERE name = coalesce($1, name) ORDER BY position"
        );
        let rows = self.client.query(&sql, &[&name]).await?;
        let migrations = rows.iter().map(|row| Migration {
            name: row.get(0),
            position: row.get(1),
            checksum: row.get(2),
            is_tool: row.get(3),
            scope: row.get(4),
            tables_before: row.get(5),
            tables_after: row.get(6),
        });
        Ok(migrations.collect())
    }

    pub(crate) async fn find(self, name: &str) -> Result<Option<Migration>> {
        Ok(self.migrations("TABLE landlord_catalog.migrations", Some(name)).await?.pop())
    }

    /// Oldest first, with those that have succeeded nowhere.
    pub(super) async fn all(self) -> Result<Vec<Migration>> {
        self.migrations("TABLE landlord_catalog.migrations", None).await
    }

    /// Oldest first.
    pub(super) async fn in_force(self) -> Result<Vec<Migration>> {
        self.migrations(IN_FORCE, None).await
    }

    pub(crate) async fn file(self, name: &str) -> Result<MigrationFile> {
        const SQL: &str = "SELECT sql FROM landlord_catalog.migrations WHERE name = $1";
        MigrationFile::parse(name.to_owned(), self.client.query_one(SQL, &[&name]).await?.try_get(0)?)
    }

    /// A migration's state by place.
    pub(crate) async fn states_of(self, name: &str) -> Result<HashMap<String, State>> {
        self.states("SELECT place, state FROM landlord_catalog.migration_places WHERE migration = $1", name)
            .await
    }

    /// A place's state by migration.
    pub(super) async fn states_at(self, place: &Place<'_>) -> Result<HashMap<String, State>> {
        const STATES: &str =
            "SELECT migration, state FROM landlord_catalog.migration_places WHERE place = $1";
        self.states(STATES, &place.name).await
    }

    async fn states(self, sql: &str, key: &str) -> Result<HashMap<String, State>> {
        let rows = if self.has_tables { self.client.query(sql, &[&key]).await? } else { Vec::new() };
        Ok(rows.iter().filter_map(|row| Some((row.get(0), State::parse(row.get(1))?))).collect())
    }

    /// For each place, what it lacks, oldest first: the migrations in force, and with `or_tried` all that were tried there.
    pub(crate) async fn missing(self, places: &[&Place<'_>], or_tried: bool) -> Result<Vec<Vec<Missing>>> {
        let mut missing: Vec<Vec<Missing>> = places.iter().map(|_| Vec::new()).collect();
        if !self.has_tables || places.is_empty() {
            return Ok(missing);
        }
        let sql = format!(
            "SELECT p.index - 1, m.name, m.position, CASE WHEN m.sql IS NULL THEN m.checksum END, s.state, s.error
             FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS p (name, scope, index)
             JOIN landlord_catalog.migrations m ON p.scope = ANY (m.scope)
             LEFT JOIN landlord_catalog.migration_places s ON (s.migration, s.place) = (m.name, p.name)
             WHERE s.state IS DISTINCT FROM 'done'
                 AND ($3 AND s.state IS NOT NULL OR m.name = ANY (ARRAY(SELECT name FROM ({IN_FORCE}) AS f)))
             ORDER BY m.position"
        );
        let (names, scopes): (Vec<_>, Vec<_>) =
            places.iter().map(|place| (&place.name, place.scope())).unzip();
        for row in self.client.query(&sql, &[&names, &scopes, &or_tried]).await? {
            let (name, position, tool, error) = (row.get(1), row.get(2), row.get(3), row.get(5));
            let state = State::parse(row.get(4));
            missing[row.get::<_, i64>(0).unsigned_abs() as usize].push(Missing {
                name,
                position,
                tool,
                state,
                error,
            });
        }
        Ok(missing)
    }

    /// Adds the migration, or widens its scope. With `is_replacement`, the one of that name is forgotten first.
    pub(crate) async fn register(
        self,
        (name, checksum, sql): (&str, &str, Option<&str>),
        scope: &[String],
        is_replacement: bool,
    ) -> Result<()> {
        const REGISTER: &str = "
            INSERT INTO landlord_catalog.migrations AS m (name, checksum, sql, scope) VALUES ($1, $2, $3, $4)
            ON CONFLICT (name) DO UPDATE
            SET checksum = $2, sql = $3, scope = ARRAY(SELECT DISTINCT unnest(m.scope || $4))";
        if is_replacement {
            self.client.execute("DELETE FROM landlord_catalog.migrations WHERE name = $1", &[&name]).await?;
        }
        self.client.execute(REGISTER, &[&name, &checksum, &sql, &scope]).await?;
        Ok(())
    }

    /// Makes the migration one for all places of this kind.
    pub(super) async fn widen(self, name: &str, place: &Place<'_>) -> Result<()> {
        const WIDEN: &str =
            "UPDATE landlord_catalog.migrations SET scope = scope || $2::text WHERE name = $1";
        self.client.execute(WIDEN, &[&name, &place.scope()]).await?;
        Ok(())
    }

    /// Notes that rows move between this place, which the migration is not for, and one that it is for.
    pub(super) async fn note_crossing(self, name: &str, place: &Place<'_>) -> Result<()> {
        const NOTE: &str = "UPDATE landlord_catalog.migrations SET scope = array_remove(scope, $2) || $2::text WHERE name = $1";
        self.client.execute(NOTE, &[&name, &crossed(&place.scope())]).await?;
        Ok(())
    }

    /// Notes the checksums of one place's tables around a migration.
    pub(crate) async fn note_tables(self, name: &str, before: &str, after: &str) -> Result<()> {
        const NOTE: &str = "
            UPDATE landlord_catalog.migrations
            SET tables_before = array_remove(tables_before, $2) || $2, tables_after = array_remove(tables_after, $3) || $3
            WHERE name = $1";
        self.client.execute(NOTE, &[&name, &before, &after]).await?;
        Ok(())
    }

    /// A tool that succeeds has also done its earlier migrations, which are those with the same command line.
    pub(crate) async fn set_state(
        self,
        place: &Place<'_>,
        name: &str,
        state: State,
        error: Option<&str>,
    ) -> Result<()> {
        const SET: &str = "
            INSERT INTO landlord_catalog.migration_places (migration, place, state, error)
            SELECT m.name, $2, $3, left($4, $5) FROM landlord_catalog.migrations this, landlord_catalog.migrations m
            WHERE this.name = $1 AND (m.name = $1
                OR $3 = 'done' AND m.sql IS NULL AND m.checksum = this.checksum AND m.position < this.position)
            ON CONFLICT (migration, place) DO UPDATE SET state = $3, error = excluded.error, updated_at = now()
            WHERE migration_places.state <> 'done'";
        self.client.execute(SET, &[&name, &place.name, &state.as_str(), &error, &MAX_ERROR]).await?;
        Ok(())
    }

    /// Makes the record say that the place has these migrations, and nothing of any other.
    pub(super) async fn replace(self, place: &Place<'_>, done: &[String]) -> Result<()> {
        const FORGET: &str =
            "DELETE FROM landlord_catalog.migration_places WHERE place = $1 AND migration <> ALL ($2)";
        const ADD: &str = "
            INSERT INTO landlord_catalog.migration_places (migration, place, state)
            SELECT name, $1, 'done' FROM landlord_catalog.migrations WHERE name = ANY ($2)
            ON CONFLICT (migration, place) DO UPDATE SET state = 'done', error = NULL, updated_at = now()";
        for sql in [ADD, FORGET] {
            self.client.execute(sql, &[&place.name, &done]).await?;
        }
        Ok(())
    }

    /// False while a move has the place.
    pub(crate) async fn try_lock(self, place: &Place<'_>) -> Result<bool> {
        let sql = format!("SELECT pg_try_advisory_lock({PLACE_KEY})");
        Ok(self.client.query_one(&sql, &[&place.name]).await?.get(0))
    }

    pub(crate) async fn unlock(self, place: &Place<'_>) -> Result<()> {
        self.client.execute(&format!("SELECT pg_advisory_unlock({PLACE_KEY})"), &[&place.name]).await?;
        Ok(())
    }

    /// Keeps migrations away from the place for as long as the connection lasts.
    pub(super) async fn exclude_migrations(client: &Client, place: &Place<'_>) -> Result<()> {
        match client.execute(&format!("SELECT pg_advisory_lock_shared({PLACE_KEY})"), &[&place.name]).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                refuse!("a migration is at work on {place}; try again when it has ended")
            }
            other => Ok(other.map(drop)?),
        }
    }

    /// Makes [`Self::await_new_places`] wait for the open transaction.
    pub(super) async fn announce_new_place(client: &Client) -> Result<()> {
        Ok(client.batch_execute(&format!("SELECT pg_advisory_xact_lock_shared({NEW_PLACE_KEY})")).await?)
    }

    /// Afterwards, a new tenant is either in the catalog or will see what is recorded now.
    pub(crate) async fn await_new_places(self) -> Result<()> {
        Ok(self.client.batch_execute(&format!("SELECT pg_advisory_xact_lock({NEW_PLACE_KEY})")).await?)
    }

    /// Whether its only tenant has been moved or deleted since the place was listed.
    pub(crate) async fn is_vacated(self, place: &Place<'_>) -> Result<bool> {
        let Some(name) = place.only_tenant().filter(|name| kept_elsewhere(place.config, name).is_none())
        else {
            return Ok(false);
        };
        let Some(row) = self.client.query_opt(Location::QUERY, &[&name]).await? else { return Ok(true) };
        let placement = Location::from_row(&row).of(&Placement::default())?;
        Ok(Place::new(place.config, place.database, &placement).is_some_and(|now| now.name != place.name))
    }
}
