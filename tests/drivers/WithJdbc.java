import java.io.StringReader;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import org.postgresql.PGConnection;

/** pgjdbc: server-side statements, batches, savepoints, fetch sizes, COPY and large objects. */
class WithJdbc {
    static void expect(Object actual, Object expected) {
        if (!expected.equals(actual)) throw new AssertionError(actual + " should be " + expected);
    }

    static String value(Connection connection, String sql) throws SQLException {
        try (var statement = connection.createStatement(); var rows = statement.executeQuery(sql)) {
            rows.next();
            return rows.getString(1);
        }
    }

    /** From the fifth run on, the statement is named and its results are binary. */
    static void repeatAStatement(Connection connection) throws SQLException {
        try (var own = connection.prepareStatement("select count(*), min(tenant_id) from orders where id > ?")) {
            for (int n = 0; n < 20; n++) {
                own.setInt(1, n % 10);
                var rows = own.executeQuery();
                rows.next();
                expect(rows.getInt(1) + " of " + rows.getLong(2), (10 - n % 10) + " of 1");
            }
        }
    }

    static void writeInATransaction(Connection connection) throws Exception {
        try (var insert = connection.prepareStatement("insert into notes values (?)")) {
            for (int n = 0; n < 300; n++) {
                insert.setInt(1, n);
                insert.addBatch();
            }
            expect(insert.executeBatch().length, 300);
        }
        var savepoint = connection.setSavepoint();
        try {
            value(connection, "insert into orders values (2, 99) returning id");
            throw new AssertionError("wrote another tenant's row");
        } catch (SQLException error) {
            expect(error.getSQLState(), "42501");
            connection.rollback(savepoint);
        }
        var copy = connection.unwrap(PGConnection.class).getCopyAPI();
        expect(copy.copyIn("copy notes (n) from stdin", new StringReader("1\n2\n")), 2L);
        connection.commit();
    }

    static void fetchInPieces(Connection connection) throws SQLException {
        try (var statement = connection.createStatement()) {
            statement.setFetchSize(3);
            var owners = new StringBuilder();
            for (var rows = statement.executeQuery("select tenant_id from orders"); rows.next(); ) {
                owners.append(rows.getInt(1));
            }
            expect(owners.toString(), "1".repeat(10));
        }
        connection.commit();
    }

    static void storeALargeObject(Connection connection) throws SQLException {
        var objects = connection.unwrap(PGConnection.class).getLargeObjectAPI();
        long oid = objects.createLO();
        try (var object = objects.open(oid)) {
            object.write("contents".getBytes());
        }
        connection.commit();
        try (var object = objects.open(oid)) {
            expect(new String(object.read(100)), "contents");
        }
        connection.commit();
    }

    public static void main(String[] arguments) throws Exception {
        var env = System.getenv();
        var url = "jdbc:postgresql://%s:%s/%s".formatted(env.get("PGHOST"), env.get("PGPORT"), env.get("PGDATABASE"));
        try (var connection = DriverManager.getConnection(url, env.get("PGUSER"), env.get("PGPASSWORD"))) {
            repeatAStatement(connection);
            expect(connection.getMetaData().getTables(null, "public", "orders", null).next(), true);
            connection.setTransactionIsolation(Connection.TRANSACTION_REPEATABLE_READ);
            connection.setAutoCommit(false);
            writeInATransaction(connection);
            fetchInPieces(connection);
            storeALargeObject(connection);
            expect(value(connection, "show transaction_isolation"), "repeatable read");
            expect(value(connection, "show application_name"), "PostgreSQL JDBC Driver");
        }
    }
}
