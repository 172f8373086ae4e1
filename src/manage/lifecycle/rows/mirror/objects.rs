//! The tenant's large objects during a move. No trigger hears of a write to one, so they are compared by a hash.
//!
//! An object is written only after the rows that name it, since those are how an abandoned copy is found.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tokio_postgres::types::Oid;
use tokio_postgres::{Client, GenericClient, IsolationLevel, Transaction};

use crate::manage::lifecycle::error::{Context, Result, refuse};
use crate::manage::lifecycle::rows::large_objects::{create_or_empty, read, taken, unlink};
use crate::manage::lifecycle::rows::reader::CHUNK;
use crate::manage::lifecycle::rows::scope::Scope;
use crate::manage::lifecycle::rows::throttle;
use crate::manage::lifecycle::session;

/// Each object that is read or written takes a lock until its transaction ends.
const BATCH: usize = 200;

/// The hash of each object that exists.
type Hashes = BTreeMap<Oid, Vec<u8>>;

/// An object at the destination.
enum Twin {
    /// Ours to write, and missing or half written.
    Claimed,
    Written(Vec<u8>),
    /// It was there with this hash, and is not ours to change: another tenant's rows may name it.
    Found(Vec<u8>),
}

pub(super) struct Objects {
    from: Scope,
    to: Scope,
    /// The connections as the server role, to the source and the destination, once there is an object.
    servers: Option<(Client, Client)>,
    twins: BTreeMap<Oid, Twin>,
}

impl Objects {
    pub(super) fn new(from: &Scope, to: &Scope) -> Self {
        Self { from: from.clone(), to: to.clone(), servers: None, twins: BTreeMap::new() }
    }

    pub(super) fn count(&self) -> usize {
        self.twins.values().filter(|twin| !matches!(twin, Twin::Claimed)).count()
    }

    /// Notes that the tenant has these objects, and refuses if one's oid is taken at the destination. Within one
    /// database there is nothing to copy.
    pub(super) async fn claim(&mut self, mut named: Vec<Oid>) -> Result<()> {
        if self.from.is_within_database() {
            return Ok(());
        }
        named.retain(|oid| !self.twins.contains_key(oid));
        if !named.is_empty() && self.servers.is_none() {
            let source = session::connect(&self.from.server_url).await?;
            self.servers = Some((source, session::connect(&self.to.server_url).await?));
        }
        let Some((source, target)) = &self.servers else { return Ok(()) };
        let mut found = hashes(target, &named).await?;
        let at_source = hashes(source, &Vec::from_iter(found.keys().copied())).await?;
        for oid in named {
            let twin = match found.remove(&oid) {
                Some(hash) if at_source.get(&oid) != Some(&hash) => return taken(oid),
                Some(hash) => Twin::Found(hash),
                None => Twin::Claimed,
            };
            self.twins.insert(oid, twin);
        }
        Ok(())
    }

    /// The same for all that the tenant has, so that those which it no longer names are given up.
    pub(super) async fn keep_only(&mut self, named: Vec<Oid>) -> Result<()> {
        let kept = BTreeSet::from_iter(named.iter().copied());
        let ours =
            self.twins.iter().filter(|(oid, twin)| !kept.contains(oid) && !matches!(twin, Twin::Found(_)));
        let given_up = ours.map(|(oid, _)| *oid).collect();
        unlink(&self.to, given_up).await?;
        self.twins.retain(|oid, _| kept.contains(oid));
        self.claim(named).await
    }

    pub(super) async fn copy_new(&mut self) -> Result<()> {
        let claimed = self.twins.iter().filter(|(_, twin)| matches!(twin, Twin::Claimed));
        let claimed: Vec<_> = claimed.map(|(oid, _)| *oid).collect();
        self.copy(&claimed).await
    }

    pub(super) async fn copy_changed(&mut self) -> Result<()> {
        self.copy(&Vec::from_iter(self.twins.keys().copied())).await
    }

    /// How long [`Self::copy_changed`] takes if nothing has changed.
    pub(super) async fn time_to_compare(&self) -> Result<Duration> {
        let Some((source, _)) = &self.servers else { return Ok(Duration::ZERO) };
        let began = Instant::now();
        hashes(source, &Vec::from_iter(self.twins.keys().copied())).await?;
        Ok(began.elapsed())
    }

    /// Makes these objects at the destination what they are at the source.
    async fn copy(&mut self, objects: &[Oid]) -> Result<()> {
        let Some((source, target)) = &mut self.servers else { return Ok(()) };
        for batch in objects.chunks(BATCH) {
            let snapshot =
                source.build_transaction().isolation_level(IsolationLevel::RepeatableRead).start().await?;
            let mut wanted = hashes(&snapshot, batch).await?;
            for &oid in batch {
                let hash = wanted.remove(&oid);
                match self.twins.get(&oid) {
                    Some(Twin::Written(old) | Twin::Found(old)) if Some(old) == hash.as_ref() => continue,
                    Some(Twin::Found(_)) if hash.is_none() => continue,
                    Some(Twin::Found(_)) => return taken(oid),
                    _ => {}
                }
                self.twins.insert(oid, Twin::Claimed);
                let Some(hash) = hash else {
                    const UNLINK: &str = "SELECT lo_unlink(oid) FROM pg_largeobject_metadata WHERE oid = $1";
                    target.execute(UNLINK, &[&oid]).await?;
                    continue;
                };
                let written = write(&snapshot, target, oid, &hash).await;
                written.context(|| format!("cannot copy large object {oid}"))?;
                self.twins.insert(oid, Twin::Written(hash));
            }
            snapshot.commit().await?;
        }
        Ok(())
    }
}

async fn write(snapshot: &Transaction<'_>, target: &mut Client, oid: Oid, hash: &[u8]) -> Result<()> {
    let work = target.transaction().await?;
    let exists =
        work.query_opt("SELECT FROM pg_largeobject_metadata WHERE oid = $1", &[&oid]).await?.is_some();
    create_or_empty(&work, oid, exists).await?;
    for offset in (0..).step_by(CHUNK) {
        let began = Instant::now();
        let chunk = read(snapshot, oid, offset, CHUNK).await?;
        work.execute(&format!("SELECT lo_put({oid}, {offset}, $1)"), &[&chunk]).await?;
        if chunk.len() < CHUNK {
            break;
        }
        throttle::rest(began).await;
    }
    if hashes(&work, &[oid]).await?.get(&oid).map(Vec::as_slice) != Some(hash) {
        refuse!("the copy differs from the source");
    }
    Ok(work.commit().await?)
}

pub(super) async fn hashes(server: &impl GenericClient, objects: &[Oid]) -> Result<Hashes> {
    const HASHES: &str = "
        SELECT oid, (
            WITH RECURSIVE chunks (next, hash, is_last) AS (
                SELECT 0::int8, ''::bytea, false
                UNION ALL
                SELECT next + 262144, sha256(hash || chunk), length(chunk) < 262144
                FROM (SELECT next, hash, lo_get(oid, next, 262144) AS chunk FROM chunks WHERE NOT is_last OFFSET 0) read)
            SELECT hash FROM chunks WHERE is_last)
        FROM pg_largeobject_metadata WHERE oid = ANY ($1)";
    let mut hashes = Hashes::new();
    for batch in objects.chunks(BATCH) {
        let rows = server.query(HASHES, &[&batch]).await;
        let rows = rows.context(|| "cannot read a large object as the server role".to_owned())?;
        hashes.extend(rows.iter().map(|row| (row.get::<_, Oid>(0), row.get::<_, Vec<u8>>(1))));
    }
    Ok(hashes)
}
