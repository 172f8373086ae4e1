export default {
  dialect: 'postgresql',
  schema: 'schema.js',
  out: 'migrations',
  dbCredentials: { url: process.env.MIGRATION_URL },
}
