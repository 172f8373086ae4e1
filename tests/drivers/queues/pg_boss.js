// Four instances of pg-boss, each with a pool of its own, work off jobs that tenants' transactions sent.
import PgBoss from 'pg-boss'
import { asTenant, bill, enqueueAll, pool, untilEmpty } from './tenants.js'

async function startWorker() {
  const boss = await new PgBoss({ connectionString: process.env.DATABASE_URL, migrate: false }).start()
  await boss.work('bill', { pollingIntervalSeconds: 0.5 }, ([{ data }]) =>
    asTenant(data.tenant, client => bill(client, data.total)))
  return boss
}

const workers = await Promise.all(Array.from({ length: 4 }, startWorker))
const [boss] = workers

const enqueue = (client, tenant, total) =>
  boss.send('bill', { tenant, total }, { db: { executeSql: (text, values) => client.query(text, values) } })

await enqueueAll(enqueue)
await untilEmpty("pgboss.job WHERE state <> 'completed'")
await boss.maintain()
await Promise.all(workers.map(worker => worker.stop()))
await pool.end()
