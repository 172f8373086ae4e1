// Migrations run on Prisma's WebAssembly engine, which comes from npm. The native one is a separate download.
import { PrismaPg } from '@prisma/adapter-pg'
import pg from 'pg'

const CHAR = 18
const TEXT_TYPES = new Map([[CHAR, 25], [19, 25], [1003, 1009]]) // "char", name and name[]
const PRISMA_CHARACTER = 6
const charColumns = new Set()

// The adapter rejects those types, with or without a pooler, and the engine reads them from the system catalogs.
class Client extends pg.Client {
  constructor(options) {
    super(options)
    this.connection.on('rowDescription', ({ fields }) => {
      for (const field of fields) {
        if (field.dataTypeID === CHAR) charColumns.add(field.name)
        field.dataTypeID = TEXT_TYPES.get(field.dataTypeID) ?? field.dataTypeID
      }
    })
  }
}

// The engine panics if it gets a "char" as text, such as the kind of PostgreSQL 18's NOT NULL constraints.
function withCharacters(connection) {
  const queryRaw = connection.queryRaw.bind(connection)
  connection.queryRaw = async query => {
    const result = await queryRaw(query)
    const typeOf = (name, at) => charColumns.has(name) ? PRISMA_CHARACTER : result.columnTypes[at]
    return { ...result, columnTypes: result.columnNames.map(typeOf) }
  }
  return connection
}

class Adapter extends PrismaPg {
  async connect() {
    return withCharacters(await super.connect())
  }

  async connectToShadowDb() {
    return withCharacters(await super.connectToShadowDb())
  }
}

// Not a connection string, which would overrule the name of the shadow database.
const { hostname: host, port, username: user, password, pathname } = new URL(process.env.MIGRATION_URL)

// The adapter drops the shadow database before it disconnects. PostgreSQL waits five seconds for that connection to end.
const idleTimeoutMillis = 1000

export default {
  schema: 'schema.prisma',
  engine: 'js',
  experimental: { adapter: true },
  adapter: async () => new Adapter({ host, port, user, password, database: pathname.slice(1), Client, idleTimeoutMillis }),
}
