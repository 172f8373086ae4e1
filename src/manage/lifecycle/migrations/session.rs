//! The owner's connection to one database, on which its places are migrated one after another.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use tokio_postgres::types::{Oid, ToSql};
use tokio_postgres::{Client, Row, Statement};

use super::file::checksum;
use super::place::Place;
use super::retry::LockPolicy;
use crate::config::ServerUrl;
use crate::manage::lifecycle::error::{Context, Result, refuse};
use crate::manage::lifecycle::rows::ModelCache;
use crate::manage::lifecycle::session::UNINTERRUPTED;
use crate::postgres::{act_as, dial};

/// A query that follows `place.sql`.
macro_rules! on_place {
    ($file:literal) => {
        concat!(
            include_str!("../../../../sql/migrations/place.sql"),
            include_str!(concat!("../../../../sql/migrations/", $file))
        )
    };
}

/// Clears what the last place's file has left, but keeps our prepared statements. Those all run under one
/// `search_path`, as another would have them planned anew. If we are killed, the server stops our statement.
const RESET: &str = "
    CLOSE ALL; RESET ALL; DISCARD TEMP; DISCARD SEQUENCES; SET search_path = pg_catalog;
    DO $$ BEGIN
        EXECUTE (SELECT coalesce(string_agg(format('DEALLOCATE %I', name), ';'), '')
                 FROM pg_prepared_statements WHERE from_sql);
    END $$;
    SET client_connection_check_interval = '1s'; SET standard_conforming_strings = on;
    SET landlord.past_fence = on";

const HAS_RECORD: &str = "SELECT FROM pg_catalog.pg_namespace WHERE nspname = 'landlord_migrations'";

type Parameters<'p> = &'p [&'p (dyn ToSql + Sync)];

pub(crate) struct Session {
    pub(super) client: Client,
    url: ServerUrl,
    /// The role that the connection began with.
    pub(super) owner: String,
    has_record: bool,
    prepared: HashMap<&'static str, Statement>,
}

/// A row of `inventory.sql`.
struct Inventory {
    relations: Vec<Oid>,
    referenced: Vec<Oid>,
    public: Vec<Oid>,
    extensions: Vec<String>,
}

impl Inventory {
    /// A database has an extension once, so IF NOT EXISTS would pass over every other schema.
    fn ensure_no_new_extension(&self, before: &Self, schema: &str) -> Result<()> {
        if let Some(name) = self.extensions.iter().find(|name| !before.extensions.contains(name)) {
            refuse!(
                "this puts the extension {name} in the tenant's schema {schema}, where no other tenant finds it; \
                 create it with SCHEMA public, and drop it first if it has stayed there"
            );
        }
        Ok(())
    }
}

/// How far a migration has come at a place.
pub(crate) struct Progress {
    pub(crate) is_done: bool,
    pub(super) checksum: String,
    pub(super) statements: usize,
    /// Those from before a statement that began outside a transaction, and is not known to have ended.
    pub(super) indexes: Option<Vec<Oid>>,
    before: Inventory,
}

/// The checksums of a place's tables and other objects, by name.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Tables(pub(crate) BTreeMap<String, String>);

impl Tables {
    pub(crate) fn checksum(&self) -> String {
        checksum(self.0.iter().flat_map(|(name, sum)| [name, " ", sum, "\n"]).collect::<String>().as_bytes())
    }
}

/// What decides the settings that a tool gets.
pub(crate) struct ToolNeeds {
    /// Whether row security is in use there, and certain to show the tool every row.
    pub(crate) sees_all_rows: bool,
    /// Whether `public` may have a tool's table of versions, and the place's schema has none.
    pub(crate) would_mistake_public: bool,
}

impl Session {
    /// Keeps `last` if it leads to the place's database.
    pub(crate) async fn reuse(last: Option<Self>, place: &Place<'_>) -> Result<Self> {
        let url = place.owner_url()?;
        if let Some(last) = last.filter(|last| last.url == url && !last.client.is_closed()) {
            return Ok(last);
        }
        let client = dial::connect_private(&url).await.context(|| format!("cannot connect to {url}"))?;
        client.batch_execute(&format!("{RESET}; {UNINTERRUPTED}")).await?;
        let row = client.query_one(&format!("SELECT current_user::text, EXISTS ({HAS_RECORD})"), &[]).await?;
        Ok(Self { client, url, owner: row.get(0), has_record: row.get(1), prepared: HashMap::new() })
    }

    pub(super) async fn query(&mut self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        if !self.prepared.contains_key(sql) {
            self.prepared.insert(sql, self.client.prepare(sql).await?);
        }
        Ok(self.client.query(&self.prepared[sql], parameters).await?)
    }

    async fn query_one(&mut self, sql: &'static str, parameters: Parameters<'_>) -> Result<Row> {
        let Some(row) = self.query(sql, parameters).await?.pop() else { refuse!("a query gave no row") };
        Ok(row)
    }

    /// Locks the place until [`Self::leave`]. The backend of a run that was killed may hold it a little longer.
    pub(crate) async fn enter(&mut self, place: &Place<'_>, lock_timeout: Duration) -> Result<()> {
        const LOCK: &str = "SELECT pg_advisory_lock(hashtextextended('landlord migration ' || $1, 0))";
        self.client.batch_execute(&format!("SET lock_timeout = {}", lock_timeout.as_millis())).await?;
        self.query(LOCK, &[&place.schema()]).await?;
        if !self.has_record {
            self.client.batch_execute(include_str!("../../../../sql/migrations/applied.sql")).await?;
            self.has_record = true;
        }
        if let Some(id) = &place.tenant_id {
            act_as(&self.client, place.database.seal.as_ref(), &place.config.tenant_setting, id).await?;
        }
        Ok(())
    }

    /// A new session that has entered the place, having waited for its lock as long as all retries would.
    pub(crate) async fn enter_patiently(place: &Place<'_>) -> Result<Self> {
        let mut session = Self::reuse(None, place).await?;
        session.enter(place, LockPolicy::DEFAULT.timeout * LockPolicy::DEFAULT.retries).await?;
        Ok(session)
    }

    /// Only after success. After a failure, drop the session.
    pub(crate) async fn leave(&self) -> Result<()> {
        Ok(self
            .client
            .batch_execute(&format!("{RESET}; {UNINTERRUPTED}; SELECT pg_advisory_unlock_all()"))
            .await?)
    }

    pub(super) async fn set_search_path(&self, place: &Place<'_>) -> Result<()> {
        let path = place.search_path().unwrap_or_else(|| "DEFAULT".into());
        Ok(self.client.batch_execute(&format!("SET search_path = {path}")).await?)
    }

    async fn inventory(&mut self, place: &Place<'_>) -> Result<Inventory> {
        let row =
            self.query_one(on_place!("inventory.sql"), &[&place.schema(), &place.foreign_schemas]).await?;
        if !row.get::<_, bool>(3) {
            refuse!("there is no schema {} at {}", place.schema(), self.url);
        }
        Ok(Inventory {
            relations: row.get(0),
            referenced: row.get(1),
            public: row.get(2),
            extensions: row.get(4),
        })
    }

    /// Records that the migration has begun here, unless that is on record.
    pub(crate) async fn begin(&mut self, place: &Place<'_>, name: &str, checksum: &str) -> Result<Progress> {
        const BEGIN: &str = "
            INSERT INTO landlord_migrations.applied AS a (schema, name, checksum, is_done, relations)
            VALUES ($1, $2, $3, false, $4)
            ON CONFLICT (schema, name) DO UPDATE
            SET checksum = CASE WHEN a.is_done OR a.statements > 0 OR a.indexes IS NOT NULL THEN a.checksum ELSE $3 END
            RETURNING is_done, checksum, statements, indexes, coalesce(relations, '{}')";
        let now = self.inventory(place).await?;
        let row = self.query_one(BEGIN, &[&place.schema(), &name, &checksum, &now.relations]).await?;
        Ok(Progress {
            is_done: row.get(0),
            checksum: row.get(1),
            statements: row.get::<_, i32>(2).unsigned_abs() as usize,
            indexes: row.get(3),
            before: Inventory { relations: row.get(4), ..now },
        })
    }

    pub(super) async fn advance(
        &mut self,
        (place, name): (&Place<'_>, &str),
        statements: usize,
        indexes: Option<&[Oid]>,
    ) -> Result<()> {
        const ADVANCE: &str = "
            UPDATE landlord_migrations.applied SET statements = $3::bigint, indexes = $4, updated_at = now()
            WHERE (schema, name) = ($1, $2)";
        self.query(ADVANCE, &[&place.schema(), &name, &(statements as i64), &indexes]).await.map(drop)
    }

    /// Refuses if the open transaction has changed a relation outside the place's schema. A name that the schema
    /// lacks is found in `public`, whose table would be changed once for each tenant.
    pub(super) async fn ensure_confined(&mut self, place: &Place<'_>, progress: &Progress) -> Result<()> {
        const CHANGED: &str = include_str!("../../../../sql/migrations/changed_outside.sql");
        let (schema, before) = (place.schema(), &progress.before);
        if schema.is_empty() {
            return Ok(());
        }
        let now = self.inventory(place).await?;
        now.ensure_no_new_extension(before, schema)?;
        let referenced = [&now.referenced[..], &before.referenced].concat();
        if let Some(row) = self.query(CHANGED, &[&schema, &referenced, &before.public]).await?.first() {
            refuse!(
                "this changes {}, and the tenant's schema is {schema}; check that the schema has that table, write \
                 names without a schema, and change shared tables with --only shared",
                row.get::<_, &str>(0)
            );
        }
        Ok(())
    }

    /// Grants the use of the new relations, which it returns, and records that the migration is done.
    pub(crate) async fn finish(
        &mut self,
        (place, name): (&Place<'_>, &str),
        progress: &Progress,
        may_have_revoked: bool,
    ) -> Result<Vec<Oid>> {
        const GRANTS: &str = include_str!("../../../../sql/migrations/grants.sql");
        let old: HashSet<&Oid> = progress.before.relations.iter().collect();
        let now = self.inventory(place).await?;
        now.ensure_no_new_extension(&progress.before, place.schema())?;
        let mut new = now.relations;
        new.retain(|oid| !old.contains(oid));
        if !new.is_empty() {
            let (old, is_private) = (&progress.before.relations, place.only_tenant().is_some());
            let rows = self.query(GRANTS, &[&new, &place.roles, old, &is_private, &may_have_revoked]).await?;
            self.run_each(&rows).await?;
        }
        self.mark_done(place, name, &progress.checksum).await?;
        Ok(new)
    }

    /// Runs the statements that a query has written.
    pub(super) async fn run_each(&self, rows: &[Row]) -> Result<()> {
        let statements: Vec<&str> = rows.iter().map(|row| row.get(0)).collect();
        Ok(self.client.batch_execute(&statements.join(";")).await?)
    }

    pub(crate) async fn mark_done(&mut self, place: &Place<'_>, name: &str, checksum: &str) -> Result<()> {
        const DONE: &str = "
            INSERT INTO landlord_migrations.applied (schema, name, checksum) VALUES ($1, $2, $3)
            ON CONFLICT (schema, name) DO UPDATE
            SET checksum = $3, is_done = true, relations = NULL, indexes = NULL, updated_at = now()";
        self.query(DONE, &[&place.schema(), &name, &checksum]).await.map(drop)
    }

    pub(super) async fn forget(&mut self, place: &Place<'_>, names: &[&str]) -> Result<()> {
        const FORGET: &str = "DELETE FROM landlord_migrations.applied WHERE schema = $1 AND name = ANY ($2)";
        self.query(FORGET, &[&place.schema(), &names]).await.map(drop)
    }

    /// The migrations that are done here.
    pub(crate) async fn applied(&mut self, place: &Place<'_>) -> Result<Vec<String>> {
        const APPLIED: &str = "SELECT name FROM landlord_migrations.applied WHERE schema = $1 AND is_done";
        if !self.has_record {
            return Ok(Vec::new());
        }
        Ok(self.query(APPLIED, &[&place.schema()]).await?.iter().map(|row| row.get(0)).collect())
    }

    pub(crate) async fn has_any_of(&mut self, place: &Place<'_>, name: &str) -> Result<bool> {
        const HAS: &str = "
            SELECT FROM landlord_migrations.applied
            WHERE (schema, name) = ($1, $2) AND (is_done OR statements > 0 OR indexes IS NOT NULL)";
        Ok(!self.query(HAS, &[&place.schema(), &name]).await?.is_empty())
    }

    /// Whether the file is not done here, and nothing of it has begun beyond its first `count` statements.
    pub(crate) async fn is_within(&mut self, place: &Place<'_>, name: &str, count: usize) -> Result<bool> {
        const BEYOND: &str = "
            SELECT FROM landlord_migrations.applied
            WHERE (schema, name) = ($1, $2) AND (is_done OR statements + (indexes IS NOT NULL)::int > $3::bigint)";
        Ok(!self.has_record
            || self.query(BEYOND, &[&place.schema(), &name, &(count as i64)]).await?.is_empty())
    }

    /// Lets another file go on from where an unfinished one has stopped.
    pub(crate) async fn amend(&mut self, place: &Place<'_>, name: &str, checksum: &str) -> Result<()> {
        const AMEND: &str = "UPDATE landlord_migrations.applied SET checksum = $3 WHERE (schema, name) = ($1, $2) AND NOT is_done";
        self.query(AMEND, &[&place.schema(), &name, &checksum]).await.map(drop)
    }

    /// The rows of `common.sql`, with names as in [`Tables`].
    pub(super) async fn common_relations(
        &mut self,
        place: &Place<'_>,
        labels: &[String],
    ) -> Result<Vec<(String, Option<String>)>> {
        self.set_search_path(place).await?;
        let rows =
            self.query(on_place!("common.sql"), &[&place.schema(), &place.foreign_schemas, &labels]).await?;
        self.client.batch_execute("SET search_path = pg_catalog").await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    pub(crate) async fn tables(&mut self, place: &Place<'_>) -> Result<Tables> {
        self.set_search_path(place).await?;
        let rows = self.query(on_place!("tables.sql"), &[&place.schema(), &place.foreign_schemas]).await?;
        self.client.batch_execute("SET search_path = pg_catalog").await?;
        // An object that is dropped meanwhile has no checksum.
        Ok(Tables(rows.iter().filter_map(|row| Some((row.get(0), row.get::<_, Option<_>>(1)?))).collect()))
    }

    /// The place's tables with forced row security that an error's `message` names.
    pub(super) async fn forced_tables(&mut self, place: &Place<'_>, message: &str) -> Result<Vec<Oid>> {
        let rows =
            self.query(on_place!("forced.sql"), &[&place.schema(), &place.foreign_schemas, &message]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// The place's indexes: the valid ones, and those that a concurrent command has left unfinished.
    pub(super) async fn indexes(&mut self, place: &Place<'_>) -> Result<(Vec<Oid>, Vec<Oid>)> {
        let row =
            self.query_one(on_place!("indexes.sql"), &[&place.schema(), &place.foreign_schemas]).await?;
        Ok((row.get(0), row.get(1)))
    }

    pub(crate) async fn tool_needs(
        &mut self,
        place: &Place<'_>,
        can_act_as_tenant: bool,
    ) -> Result<ToolNeeds> {
        let sql = on_place!("tool_needs.sql");
        let row = self.query_one(sql, &[&place.schema(), &place.foreign_schemas, &can_act_as_tenant]).await?;
        Ok(ToolNeeds { sees_all_rows: row.get(0), would_mistake_public: row.get(1) })
    }

    pub(crate) async fn has_client(&mut self, application_name: &str) -> Result<bool> {
        const FIND: &str =
            "SELECT FROM pg_stat_activity WHERE application_name = $1 AND datname = current_database()";
        Ok(!self.query(FIND, &[&application_name]).await?.is_empty())
    }

    /// How the `new` relations show one tenant another's rows.
    pub(crate) async fn exposures(&self, place: &Place<'_>, new: &[Oid]) -> Result<Vec<String>> {
        if new.is_empty() || place.only_tenant().is_some() {
            return Ok(Vec::new());
        }
        let cache = ModelCache::new(&place.config.tenant_setting, &place.database.tenant_column);
        let model = cache.current(&self.client).await?;
        let all = place.roles.iter().flat_map(|role| [model.exposures(role), model.warnings(role)].concat());
        Ok(all.filter(|it| new.contains(&it.oid)).map(|it| format!("{it}. {}", it.fix)).collect())
    }
}

/// For a schema that is being filled: what an earlier one of its name had is not applied to it.
pub(in crate::manage::lifecycle) async fn forget_schema(client: &Client, schema: &str) -> Result<()> {
    if client.query_opt(HAS_RECORD, &[]).await?.is_some() {
        client.execute("DELETE FROM landlord_migrations.applied WHERE schema = $1", &[&schema]).await?;
    }
    Ok(())
}
