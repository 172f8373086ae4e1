// pgx: a migration under an advisory lock, then its pool, statement cache, batches and binary COPY for two tenants.
package main

import (
	"context"
	"errors"
	"log"
	"os"
	"strconv"
	"sync"

	"github.com/jackc/pgconn"
	"github.com/jackc/pgx/v4"
	"github.com/jackc/pgx/v4/pgxpool"
)

func asTenant(ctx context.Context, pool *pgxpool.Pool, tenant int, work func(pgx.Tx) error) error {
	return pool.BeginFunc(ctx, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, "SELECT set_config('app.tenant_id', $1, true)", strconv.Itoa(tenant))
		if err != nil {
			return err
		}
		return work(tx)
	})
}

func must(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func mustBeRefused(err error) {
	var refusal *pgconn.PgError
	if !errors.As(err, &refusal) || refusal.Code != "42501" {
		log.Panicf("expected 42501, found %v", err)
	}
}

// pgx has no migration tool. Those built on it hold a session lock around their transactions, as this does.
func migrate(ctx context.Context) {
	conn, err := pgx.Connect(ctx, os.Getenv("MIGRATION_URL"))
	must(err)
	defer conn.Close(ctx)
	for _, step := range []string{
		"SELECT pg_advisory_lock(1)",
		`CREATE TABLE invoices (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, tenant_id int NOT NULL, total int NOT NULL);
		 SELECT landlord.protect('invoices', 'tenant_id')`,
		"CREATE INDEX CONCURRENTLY ON invoices (tenant_id)",
	} {
		_, err = conn.Exec(ctx, step)
		must(err)
	}
	var held bool
	must(conn.QueryRow(ctx, "SELECT pg_advisory_unlock(1)").Scan(&held))
	if !held {
		log.Panic("the lock was lost")
	}
}

func request(ctx context.Context, pool *pgxpool.Pool, tenant int) error {
	return asTenant(ctx, pool, tenant, func(tx pgx.Tx) error {
		batch := &pgx.Batch{}
		batch.Queue("INSERT INTO invoices (total) VALUES ($1)", tenant)
		batch.Queue("SELECT min(tenant_id), max(tenant_id) FROM invoices")
		results := tx.SendBatch(ctx, batch)
		_, err := results.Exec()
		must(err)
		var least, greatest int
		must(results.QueryRow().Scan(&least, &greatest))
		if least != tenant || greatest != tenant {
			log.Panicf("tenant %d saw tenants %d to %d", tenant, least, greatest)
		}
		return results.Close()
	})
}

// Loads 100 of owner's rows as tenant.
func load(ctx context.Context, pool *pgxpool.Pool, tenant, owner int) error {
	return asTenant(ctx, pool, tenant, func(tx pgx.Tx) error {
		rows := pgx.CopyFromSlice(100, func(int) ([]any, error) { return []any{owner, owner}, nil })
		count, err := tx.CopyFrom(ctx, pgx.Identifier{"invoices"}, []string{"tenant_id", "total"}, rows)
		if err == nil && count != 100 {
			log.Panicf("copied %d rows", count)
		}
		return err
	})
}

func main() {
	ctx := context.Background()
	migrate(ctx)
	pool, err := pgxpool.Connect(ctx, os.Getenv("DATABASE_URL"))
	must(err)
	defer pool.Close()

	var requests sync.WaitGroup
	for n := 0; n < 20; n++ {
		requests.Add(1)
		go func(tenant int) {
			defer requests.Done()
			must(request(ctx, pool, tenant))
		}(n%2 + 1)
	}
	requests.Wait()

	must(load(ctx, pool, 1, 1))
	must(load(ctx, pool, 2, 2))
	mustBeRefused(load(ctx, pool, 1, 2))
	mustBeRefused(request(ctx, pool, 3))
	mustBeRefused(pool.QueryRow(ctx, "SELECT count(*) FROM invoices").Scan(new(int)))
}
