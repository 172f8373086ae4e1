// postgres.js: pipelined prepared statements, savepoints, cursors, COPY and LISTEN.
import assert from 'node:assert/strict'
import { Readable } from 'node:stream'
import { pipeline } from 'node:stream/promises'
import postgres from 'postgres'

const sql = postgres()

await Promise.all(Array.from({ length: 200 }, async (_, n) => {
  const [row] = await sql`select count(*)::int, min(tenant_id)::int from orders where id > ${n % 10}`
  assert.deepEqual(row, { count: 10 - n % 10, min: 1 })
}))

await sql.begin('isolation level repeatable read', async sql => {
  await Promise.all([1, 2].map(n => sql`insert into notes values (${n})`))
  await assert.rejects(sql.savepoint(sql => sql`insert into orders values (${2}, 99)`), { code: '42501' })
})

const pages = []
for await (const page of sql`select id from orders where id > ${3} order by 1`.cursor(3)) {
  pages.push(page.map(row => row.id))
}
assert.deepEqual(pages, [[4, 5, 6], [7, 8, 9], [10]])

await pipeline(Readable.from(['3\n', '4\n']), await sql`copy notes (n) from stdin`.writable())

const heard = await new Promise(resolve => sql.listen('news', resolve, () => sql.notify('news', 'hello')))
assert.equal(heard, 'hello')
await sql.end()
