-- Every shape that copying and deleting must handle. The owner, migrator, is itself under row security.
grant create on schema public to migrator;
set role migrator;
alter default privileges in schema public grant all on tables to app;
alter default privileges in schema public grant all on sequences to app;

create table countries (code text primary key);
comment on table countries is 'landlord:common';
insert into countries values ('nz');

-- It refers to itself, and forms a circle with orders.
create table customers (
    tenant_id bigint not null,
    id int not null,
    name text,
    country text references countries default 'nz',
    referrer int,
    last_order bigint,
    initial text generated always as (left(name, 1)) stored,
    primary key (tenant_id, id),
    foreign key (tenant_id, referrer) references customers
);
create table orders (
    id bigint generated always as identity primary key,
    tenant_id bigint not null default nullif(current_setting('app.tenant_id', true), '')::bigint,
    customer int,
    note text,
    total float8 default 0.1::float8 + 0.2::float8,
    placed timestamptz default clock_timestamp(),
    foreign key (tenant_id, customer) references customers
);
alter table customers add foreign key (last_order) references orders;
create index on orders (tenant_id);

-- No tenant column: a line is the tenant's through its order.
create table lines (order_id bigint not null references orders, payload bytea);
create index on lines (order_id);

create table events (tenant_id bigint not null, n int not null) partition by hash (n);
create table events_0 partition of events for values with (modulus 2, remainder 0);
create table events_1 partition of events for values with (modulus 2, remainder 1);

alter table orders enable row level security, force row level security;
create policy own_rows on orders using (tenant_id = nullif(current_setting('app.tenant_id', true), '')::bigint);
reset role;

create procedure populate(tenant bigint, n_events int) language sql as $$
    insert into customers (tenant_id, id, name, referrer)
        select tenant, id, E'tab\t, line\r\n, \\. and é ' || id, nullif(id - 1, 0) from generate_series(1, 5) id;
    insert into orders (tenant_id, customer) select tenant, 1 + n % 5 from generate_series(1, 10) n;
    update customers c set last_order = (select max(id) from orders where tenant_id = tenant and customer = c.id)
        where tenant_id = tenant;
    insert into lines select id, '\x00ff' from orders, generate_series(1, 2) where tenant_id = tenant;
    insert into events select tenant, n from generate_series(1, n_events) n;
$$;

-- All of one tenant's rows, to compare.
create function everything(tenant bigint) returns table (line text) language sql as $$
    select c::text from customers c where tenant_id = tenant
    union all select o::text from orders o where tenant_id = tenant
    union all select l::text from lines l join orders o on o.id = order_id where tenant_id = tenant
    union all select e::text from events e where tenant_id = tenant
    order by 1
$$;
