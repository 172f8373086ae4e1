// node-postgres: its pool, named statements, settings, transactions and cursors.
import assert from 'node:assert/strict'
import pg from 'pg'
import Cursor from 'pg-cursor'

const pool = new pg.Pool()
const own = { name: 'own', text: 'select count(*)::int, min(tenant_id)::int from orders where id > $1' }

await Promise.all(Array.from({ length: 60 }, async (_, n) => {
  const { rows } = await pool.query({ ...own, values: [n % 10] })
  assert.deepEqual(rows, [{ count: 10 - n % 10, min: 1 }])
}))

const client = await pool.connect()
await client.query("set work_mem = '7MB'")
await client.query('begin')
await client.query('insert into notes values ($1)', [1])
await client.query('commit')
await assert.rejects(client.query('insert into orders values ($1, 99)', [2]), { code: '42501' })

const cursor = client.query(new Cursor('select id from orders where id > $1 order by 1', [3]))
for (const expected of [[4, 5, 6], [7, 8, 9], [10]]) {
  assert.deepEqual((await cursor.read(3)).map(row => row.id), expected)
}
await cursor.close()

assert.deepEqual((await client.query('show work_mem')).rows, [{ work_mem: '7MB' }])
client.release()
await pool.end()
