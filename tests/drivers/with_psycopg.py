"""psycopg 3: automatic preparing, savepoints, pipelines, COPY, cursors, LISTEN and cancel."""

import threading

import psycopg
from psycopg import errors

OWN = "select count(*), min(tenant_id) from orders where id > %s"

with psycopg.connect() as conn:
    # From the sixth run on it is prepared, and a rollback makes psycopg deallocate it.
    for turn in range(20):
        assert conn.execute(OWN, [0]).fetchone() == (10, 1)
        conn.rollback() if turn == 12 else conn.commit()

    with conn.transaction():
        conn.execute("insert into notes values (1)")
        try:
            with conn.transaction():
                conn.execute("insert into orders values (2, 99)")
            raise AssertionError("wrote another tenant's row")
        except errors.InsufficientPrivilege:
            pass

    with conn.pipeline():
        conn.cursor().executemany("insert into notes values (%s)", [[2], [3]])
        conn.commit()
        assert conn.execute(OWN, [4]).fetchone() == (6, 1)

    with conn.cursor().copy("copy notes (n) from stdin") as copy:
        copy.write_row([4])
    with conn.cursor().copy("copy orders (tenant_id) to stdout") as copy:
        assert list(copy.rows()) == [("1",)] * 10
    conn.commit()

    conn.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    with conn.cursor("held", withhold=True) as cursor:
        cursor.execute("select id, current_setting('transaction_isolation') from orders order by 1")
        conn.commit()
        assert cursor.fetchmany(2) == [(1, "serializable"), (2, "serializable")]

with psycopg.connect(autocommit=True, options="-c work_mem=6MB") as conn:
    conn.execute("set timezone = 'Europe/Paris'")
    assert conn.execute("show work_mem").fetchone() == ("6MB",)
    assert str(conn.execute("select now()").fetchone()[0].tzinfo) == "Europe/Paris"

    conn.execute("listen news")
    with psycopg.connect(autocommit=True) as sender:
        sender.execute("notify news, 'hello'")
    assert [note.payload for note in conn.notifies(stop_after=1, timeout=30)] == ["hello"]
    conn.execute("unlisten news")

with psycopg.connect(autocommit=True) as conn:
    # The notice proves that the statement is running when the cancel is sent.
    canceller = threading.Thread(target=conn.cancel_safe)
    conn.add_notice_handler(lambda _: canceller.start())
    try:
        conn.execute("do $$ begin raise notice 'asleep'; perform pg_sleep(50); end $$")
        raise AssertionError("the cancel did not arrive")
    except errors.QueryCanceled:
        canceller.join()
    assert conn.execute(OWN, [0]).fetchone() == (10, 1)
