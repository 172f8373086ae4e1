-- No unique key, so that a write which is applied twice shows as two rows.
set role migrator;
create table entries (
    n int not null,
    tenant_id bigint not null default current_setting('app.tenant_id')::bigint,
    size int not null
);
create index on entries (n);
alter table entries enable row level security;
create policy own_rows on entries using (tenant_id = nullif(current_setting('app.tenant_id', true), '')::bigint);
grant all on entries to app;
reset role;

-- A statement that runs without its context then reads somebody's rows, instead of none.
do $$ begin
    execute format('alter database %I set app.tenant_id = 3', current_database());
end $$;
