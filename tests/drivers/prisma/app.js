// Prisma Client: interactive and batch transactions for two tenants from one pool.
import assert from 'node:assert/strict'
import { PrismaPg } from '@prisma/adapter-pg'
import { PrismaClient } from './client/index.js'

const prisma = new PrismaClient({
  adapter: new PrismaPg({ connectionString: process.env.DATABASE_URL }),
  // Prisma's limits of a few seconds are too short for a loaded test machine.
  transactionOptions: { maxWait: 60_000, timeout: 60_000 },
})

const asTenant = (tenant, work) => prisma.$transaction(async tx => {
  await tx.$executeRaw`SELECT set_config('app.tenant_id', ${String(tenant)}, true)`
  return work(tx)
})

const request = tenant => asTenant(tenant, async tx => {
  assert.equal((await tx.invoice.create({ data: { total: tenant } })).tenantId, tenant)
  assert.deepEqual(await tx.invoice.groupBy({ by: ['tenantId'] }), [{ tenantId: tenant }])
})
await Promise.all(Array.from({ length: 20 }, (_, n) => request(n % 2 + 1)))

for (const tenant of [1, 2]) {
  const [, loaded, count] = await prisma.$transaction([
    prisma.$executeRaw`SELECT set_config('app.tenant_id', ${String(tenant)}, true)`,
    prisma.invoice.createMany({ data: Array(100).fill({ total: tenant }) }),
    prisma.invoice.count(),
  ])
  assert.deepEqual([loaded.count, count], [100, 110])
}

await assert.rejects(asTenant(1, tx => tx.invoice.create({ data: { tenantId: 2, total: 0 } })), /row-level security/)
await assert.rejects(request(3), /42501/)
await assert.rejects(prisma.invoice.findMany(), /no tenant/)
await prisma.$disconnect()
