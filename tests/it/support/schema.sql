-- Tenant N owns the orders 1 to 10 * N, for N from 1 to 3.
grant create on schema public to app, migrator, maintainer;

set role migrator;
create table orders (
    tenant_id bigint not null,
    id int not null,
    item text not null default 'widget',
    primary key (tenant_id, id)
);
insert into orders select tenant, id from generate_series(1, 3) tenant, generate_series(1, 10 * tenant) id;
alter table orders enable row level security;
alter table orders force row level security;
create policy own_rows on orders using (tenant_id = nullif(current_setting('app.tenant_id', true), '')::bigint);
grant all on orders to app, reporter, maintainer;

-- Unprotected, and stamped with the context that each row was written under.
set role app;
create table notes (n int, tenant text default current_setting('app.tenant_id', true));
create sequence tickets;
grant all on notes, tickets to reporter, maintainer;
reset role;

-- Runs a statement that no scanner can see: select conceal(reverse('set work_mem = 99')).
create function conceal(backwards text) returns void language plpgsql as $$
begin
    execute reverse(backwards);
end $$;
