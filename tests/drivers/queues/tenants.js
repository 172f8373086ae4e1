// What the two queues' programs share: one pool for all tenants, and a job that writes an invoice.
import assert from 'node:assert/strict'
import { setTimeout } from 'node:timers/promises'
import pg from 'pg'

export const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL })

export async function asTenant(tenant, work) {
  const client = await pool.connect()
  try {
    await client.query('BEGIN')
    await client.query("SELECT set_config('app.tenant_id', $1, true)", [tenant])
    const result = await work(client)
    await client.query('COMMIT')
    return result
  } catch (error) {
    await client.query('ROLLBACK')
    throw error
  } finally {
    client.release()
  }
}

export const bill = (client, total) => client.query('INSERT INTO invoices (total) VALUES ($1)', [total])

// Ten jobs for each tenant, and one whose transaction rolls back.
export async function enqueueAll(enqueue) {
  await assert.rejects(asTenant(1, async client => {
    await enqueue(client, 1, 0)
    throw new Error('changed my mind')
  }), /changed my mind/)
  const tenants = Array.from({ length: 20 }, (_, n) => n % 2 + 1)
  await Promise.all(tenants.map(tenant => asTenant(tenant, client => enqueue(client, tenant, tenant))))
}

export async function untilEmpty(jobs) {
  while ((await pool.query(`SELECT FROM ${jobs}`)).rowCount > 0) await setTimeout(50)
}
