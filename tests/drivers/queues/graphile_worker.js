// Four runners of graphile-worker, each with a LISTEN of its own, work off jobs that tenants' transactions added.
import assert from 'node:assert/strict'
import { EventEmitter, once } from 'node:events'
import { run } from 'graphile-worker'
import { asTenant, bill, enqueueAll, pool, untilEmpty } from './tenants.js'

const taskList = { bill: ({ tenant, total }) => asTenant(tenant, client => bill(client, total)) }

const enqueue = (client, tenant, total) =>
  client.query("SELECT graphile_worker.add_job('bill', $1)", [{ tenant, total }])

// With an hour between polls, only a notification gets a job done.
async function startRunner() {
  const events = new EventEmitter()
  const options = { connectionString: process.env.DATABASE_URL, concurrency: 2, pollInterval: 3_600_000 }
  const [runner, [{ client }]] = await Promise.all([
    run({ ...options, taskList, events }),
    once(events, 'pool:listen:success'),
    once(events, 'worker:getJob:empty'),
  ])
  // The event comes before LISTEN is answered. This waits behind it.
  assert.equal((await client.query('SELECT pg_listening_channels()')).rowCount, 2)
  return runner
}

const runners = await Promise.all(Array.from({ length: 4 }, startRunner))
await enqueueAll(enqueue)
await untilEmpty('graphile_worker.jobs')
await Promise.all(runners.map(runner => runner.stop()))
await pool.end()
