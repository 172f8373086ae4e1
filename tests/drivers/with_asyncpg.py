"""asyncpg: its pool and statement cache, type introspection, cursors and COPY."""

import asyncio

import asyncpg

OWN = "select count(*), min(tenant_id) from orders where id > $1"


async def main():
    async with asyncpg.create_pool() as pool:
        rows = await asyncio.gather(*(pool.fetchrow(OWN, n % 10) for n in range(60)))
        assert [tuple(row) for row in rows] == [(10 - n % 10, 1) for n in range(60)]

        # Each of these sends no Sync, and there are more of them than servers.
        connections = [await pool.acquire() for _ in range(3)]
        statements = [await conn.prepare(OWN + " and true") for conn in connections]
        assert [await statement.fetchval(0) for statement in statements] == [10] * 3
        for conn in connections:
            await pool.release(conn)

        async with pool.acquire() as conn:
            # An unknown type makes asyncpg turn jit off, look the type up, and turn jit back.
            await conn.execute("create type mood as enum ('calm', 'busy'); set jit = on")
            assert await conn.fetchval("select $1::mood[]", ["busy"]) == ["busy"]
            assert await conn.fetchval("show jit") == "on"

            async with conn.transaction(isolation="repeatable_read"):
                await conn.executemany("insert into notes values ($1)", [[1], [2]])
                cursor = conn.cursor("select id from orders order by 1", prefetch=3)
                assert [row["id"] async for row in cursor] == list(range(1, 11))

            await conn.copy_records_to_table("notes", columns=["n"], records=[[3], [4]])

            await conn.execute("create table shapes as select 1 as a")
            assert dict(await conn.fetchrow("select * from shapes")) == {"a": 1}
            await conn.execute("alter table shapes add column b int default 2")
            assert dict(await conn.fetchrow("select * from shapes")) == {"a": 1, "b": 2}

            try:
                await conn.fetchval("select pg_sleep(50)", timeout=0.5)
                raise AssertionError("the timeout did not fire")
            except asyncio.TimeoutError:
                assert await conn.fetchval(OWN, 0) == 10


asyncio.run(main())
