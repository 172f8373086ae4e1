// node-postgres with one pool for all tenants, each transaction naming its own.
import assert from 'node:assert/strict'
import pg from 'pg'

const pool = new pg.Pool()
const owners = async client => (await client.query('select tenant_id::int from orders')).rows.map(row => row.tenant_id)

const waysToChoose = [
  (client, tenant) => client.query("select set_config('app.tenant_id', $1, true)", [tenant]),
  (client, tenant) => client.query(`set local app.tenant_id = '${tenant}'`),
]

async function request(tenant, choose) {
  const client = await pool.connect()
  try {
    await client.query('begin')
    await choose(client, tenant)
    assert.deepEqual(await owners(client), Array(10 * tenant).fill(tenant))
    await client.query('insert into notes values ($1)', [tenant])
    await client.query('commit')
  } catch (error) {
    await client.query('rollback')
    throw error
  } finally {
    client.release()
  }
}

for (const choose of waysToChoose) {
  await Promise.all(Array.from({ length: 20 }, (_, n) => request(n % 2 + 1, choose)))
  await assert.rejects(request(3, choose), { code: '42501' })
  await assert.rejects(owners(pool), { code: '42501' })
}
await pool.end()

const globex = new pg.Client({ user: 'web.globex' })
await globex.connect()
assert.deepEqual(await owners(globex), Array(20).fill(2))
await globex.end()
