import { sql } from 'drizzle-orm'
import { index, integer, pgPolicy, pgTable, serial } from 'drizzle-orm/pg-core'

const landlordPolicies = () => [
  pgPolicy('landlord_tenant', { as: 'restrictive', using: sql`false` }),
  pgPolicy('landlord_access', { using: sql`false` }),
]

export const invoices = pgTable('invoices', {
  id: serial().primaryKey(),
  tenantId: integer('tenant_id').notNull().default(sql`(landlord.tenant_id())::integer`),
  total: integer().notNull(),
}, table => [index().on(table.tenantId), ...landlordPolicies()])
