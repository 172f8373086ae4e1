// pg-boss's own migration. A queue is a partition, so the owner creates that too.
import PgBoss from 'pg-boss'

const owner = await new PgBoss(process.env.MIGRATION_URL).start()
await owner.createQueue('bill')
await owner.stop()
