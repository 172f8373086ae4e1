//! Keeping the destination's sequences ahead of the source's, round by round.

use tokio_postgres::{Client, GenericClient};

use crate::manage::lifecycle::error::Result;
use crate::manage::lifecycle::rows::footprint::Footprint;
use crate::manage::lifecycle::rows::sequences::{self, Sequence};
use crate::manage::lifecycle::rows::table::Selection;
use crate::manage::lifecycle::session;

/// While a move runs, both ends give out values. So a sequence that other tenants use at the destination is put this
/// many values ahead of the source's, or a hundredth of those that it has left if that is less.
const LEAD: i128 = 1_000_000;

/// Planning a UNION takes more than linear time.
const SEQUENCES_PER_QUERY: usize = 50;

pub(super) struct Positions {
    followed: Vec<Followed>,
    /// At the source as the server role, if some sequence was granted to that alone.
    server: Option<Client>,
}

struct Followed {
    from: Sequence,
    to: Sequence,
    needs_lead: bool,
    /// The value that `to` has been taken past.
    passed: Option<i64>,
}

impl Positions {
    pub(super) async fn new(
        (source, here): (&Client, &Footprint),
        (target, there): (&Client, &Footprint),
    ) -> Result<Self> {
        let (mut twins, mut followed) = (sequences::all(target, there).await?, Vec::new());
        for from in sequences::all(source, here).await? {
            let Some(at) = twins.iter().position(|twin| twin.label == from.label) else { continue };
            let (to, mut needs_lead) = (twins.swap_remove(at), false);
            if here.scope.is_within_database() && to.oid == from.oid {
                continue;
            }
            for (table, _) in &to.columns {
                if let Some(table) = there.table(*table).filter(|table| table.readable && !table.whole) {
                    needs_lead |= there.unfiltered().exists(target, &table.all_rows()).await?;
                }
            }
            followed.push(Followed { from, to, needs_lead, passed: None });
        }
        let server = match followed.iter().any(|it| it.from.reached_as.is_some()) {
            true => Some(session::connect(&here.scope.server_url).await?),
            false => None,
        };
        Ok(Self { followed, server })
    }

    /// Takes each sequence past its position at the source, and past its values in these rows.
    pub(super) async fn follow(
        &mut self,
        (source, here): (&impl GenericClient, &Footprint),
        rows: &Selection,
        target: &impl GenericClient,
    ) -> Result<()> {
        let mut positions = vec![None; self.followed.len()];
        self.read(source, false, &mut positions).await?;
        if let Some(server) = &self.server {
            self.read(server, true, &mut positions).await?;
        }
        for (followed, position) in self.followed.iter_mut().zip(positions) {
            if let Some(value) = followed.from.furthest(source, (here, rows), position).await? {
                followed.pass(target, value).await?;
            }
        }
        Ok(())
    }

    /// Fills in the positions of the sequences that are reached as the server role, or of the others.
    async fn read(
        &self,
        client: &impl GenericClient,
        as_server: bool,
        positions: &mut [Option<i64>],
    ) -> Result<()> {
        let wanted =
            self.followed.iter().enumerate().filter(|(_, it)| it.from.reached_as.is_some() == as_server);
        let queries: Vec<_> =
            wanted.map(|(at, it)| format!("SELECT *, {at}::oid FROM ({}) state", it.from.state())).collect();
        for queries in queries.chunks(SEQUENCES_PER_QUERY) {
            for state in client.query(&queries.join(" UNION ALL "), &[]).await? {
                let at = state.get::<_, u32>(2) as usize;
                positions[at] = self.followed[at].from.used_in(&state);
            }
        }
        Ok(())
    }
}

impl Followed {
    async fn pass(&mut self, target: &impl GenericClient, mut value: i64) -> Result<()> {
        let Sequence { increment, range, .. } = &self.to;
        let rises = *increment > 0;
        if self.passed.is_some_and(|passed| if rises { value <= passed } else { value >= passed }) {
            return Ok(());
        }
        if self.needs_lead && range.contains(&value) {
            let (end, increment) =
                (i128::from(*if rises { range.end() } else { range.start() }), i128::from(*increment));
            let steps = LEAD.min((end - i128::from(value)) / increment / 100);
            value = i64::try_from(i128::from(value) + steps * increment).unwrap_or(value);
        }
        self.to.pass(target, value).await?;
        self.passed = range.contains(&value).then_some(value);
        Ok(())
    }
}
