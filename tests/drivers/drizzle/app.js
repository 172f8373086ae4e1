// Drizzle on node-postgres: transactions, savepoints and COPY for two tenants from one pool.
import assert from 'node:assert/strict'
import { pipeline } from 'node:stream/promises'
import { sql } from 'drizzle-orm'
import { drizzle } from 'drizzle-orm/node-postgres'
import { from as copyFrom } from 'pg-copy-streams'
import { invoices } from './schema.js'

const db = drizzle(process.env.DATABASE_URL)

const asTenant = (tenant, work) => db.transaction(async tx => {
  await tx.execute(sql`SELECT set_config('app.tenant_id', ${String(tenant)}, true)`)
  return work(tx)
})

const refused = error => (error.cause ?? error).code === '42501'

const request = tenant => asTenant(tenant, async tx => {
  const [invoice] = await tx.insert(invoices).values({ total: tenant }).returning()
  assert.equal(invoice.tenantId, tenant)
  await assert.rejects(tx.transaction(inner => inner.insert(invoices).values({ tenantId: 3, total: 0 })), refused)
  const owners = tx.selectDistinct({ id: invoices.tenantId }).from(invoices).prepare('owners')
  assert.deepEqual(await owners.execute(), [{ id: tenant }])
})
await Promise.all(Array.from({ length: 20 }, (_, n) => request(n % 2 + 1)))

const copy = (tenant, columns, lines) =>
  asTenant(tenant, tx => pipeline(lines, tx.session.client.query(copyFrom(`COPY invoices (${columns}) FROM STDIN`))))
await Promise.all([1, 2].map(tenant => copy(tenant, 'total', Array(100).fill(`${tenant}\n`))))
await assert.rejects(copy(1, 'tenant_id, total', ['1\t0\n', '2\t0\n']), refused)

await assert.rejects(request(3), refused)
await assert.rejects(db.select().from(invoices), refused)
await db.$client.end()
