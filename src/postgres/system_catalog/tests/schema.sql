-- The database of statements.txt.
create extension pgcrypto; create extension citext; create extension pg_trgm; create extension dblink;
create function tenant() returns bigint stable language sql
    as $$ select nullif(current_setting('app.tenant_id', true), '')::bigint $$;

-- State that code leaves.
create table plain (id int primary key, name citext, "from" text, comment text, orders int);
create function login(int) returns text language sql as $$ select set_config('app.user_id', $1::text, false) $$;
create function login_locally(int) returns text language sql
    as $$ select set_config('app.user_id', coalesce($1, 0)::text, true) $$;
create function login_parsed() returns text language sql return set_config('App.Parsed', 'x', false);
create procedure sign_in(int) language sql as $$ select login($1) $$;
create function set_any(text) returns text language sql as $$ select set_config($1, 'x', false) $$;
create function set_tenant(text) returns text language sql as $$ select set_config('app.tenant_id', $1, false) $$;
create function become() returns void language plpgsql as $$ begin set role reporter; end $$;
create function forget() returns void language plpgsql as $$ begin reset all; end $$;
create function claim(int) returns bool language sql as 'select pg_try_advisory_lock($1)';
create function stage() returns void language plpgsql
    as $$ begin create temp table if not exists staged (v text); delete from staged; end $$;
create function stage_briefly() returns void language plpgsql
    as $$ begin create temp table brief (v text) on commit drop; delete from brief; end $$;
create function run(text) returns void language plpgsql as $$ begin execute $1; end $$;
create function set_dynamically(text) returns void language plpgsql
    as $$ begin execute format('set %I = 1', $1); end $$;
create function update_dynamically(text) returns void language plpgsql
    as $$ begin execute 'update ' || $1 || ' set ' || $1 || ' = 1'; end $$;
create function ping(int) returns int language plpgsql as $$ begin return pong($1); end $$;
create function pong(int) returns int language plpgsql
    as $$ begin if $1 > 0 then return ping($1 - 1); end if; listen done; return 0; end $$;
create function busy(n int) returns setof plain language plpgsql as $$
#variable_conflict use_column
<<outer>>
declare
    comment numeric(10, 2) := 0;
    found_row plain%rowtype;
begin
    comment := case when n > 0 then comment else comment end;
    for found_row in select * from plain p order by id, name loop
        if (n > 1) and exists (select from plain) then continue;
        elsif (case when n = 2 then true end) then exit;
        else raise notice 'create %, %', n, comment using hint = 'x';
        end if;
    end loop;
    select id, id into n, comment from plain;
    select id, id from plain into n, comment;
    return query (select * from plain);
exception when others then
    return;
end $$;

create function on_write() returns trigger language plpgsql as $$ begin perform claim(1); return new; end $$;
create table watched (id int primary key, plain_id int references plain on delete cascade);
create trigger t after delete on watched for each row execute function on_write();
create table events (id int) partition by range (id);
create table events_1 partition of events default;
create trigger t after insert on events_1 for each row execute function on_write();
create table tickets (id serial, who text);
create table counted (id int generated always as identity);
create table defaulted (id int, who text default login(1));
create table checked (id int check (claim(id)));
create domain claimed as int check (claim(value));
create table with_domain (ids claimed[]);
create table ruled (id int);
create rule r as on insert to ruled do also notify ruled;
create view logging_in as select login(1);
create view ticket_view as select * from tickets;
create function both_claimed(int, int) returns bool language sql as 'select claim($1)';
create operator <%%> (leftarg = int, rightarg = int, function = both_claimed);
create function add_claim(bool, int) returns bool language sql as 'select claim($2)';
create aggregate claim_all(int) (sfunc = add_claim, stype = bool);
create type mood as enum ('ok');
create function mood_number(mood) returns int language sql as 'select claim(1)::int';
create cast (mood as int) with function mood_number as implicit;
create table moods (mood mood);
create function locked(plain) returns bool language sql as 'select claim($1.id)';
create server remote foreign data wrapper dblink_fdw;
create foreign table far (id int) server remote;

-- Plans.
create function my_tenant() returns bigint immutable language plpgsql as $$ begin return tenant(); end $$;
create function first_name() returns text immutable language sql as 'select name from plain';
create function doubled(int) returns int immutable language plpgsql as $$ begin return abs($1) * 2; end $$;
create function greet() returns text language plpgsql as $$ begin return first_name(); end $$;
create table docs (tenant_id bigint);
alter table docs enable row level security;
create policy own on docs using (tenant_id = my_tenant());

-- Tenants' rows.
create table orders (tenant_id bigint, id int, unique (tenant_id, id));
alter table orders enable row level security;
create policy own on orders using (tenant_id = tenant());
create table sealed (tenant_id bigint);
select landlord.protect('sealed');
create table widened (like sealed); create table exempted (like sealed);
create policy reports on exempted for select to migrator using (true);
select landlord.protect('widened'), landlord.protect('exempted');
create policy everyone on widened using (true);
create table bare (tenant_id bigint);
create table hidden (tenant_id bigint);
create table common (tenant_id bigint);
comment on table common is 'Shared. landlord:ignore';
create table owned (like bare); create table opened (like bare); create table narrowed (like bare);
create table unclear (like bare); create table lenient (like bare); create table public_read (like bare);
create table projects (org bigint primary key, user_id text);
create table tasks (org bigint); create table notes (owner_org bigint references projects);
create table org_codes (like tasks); comment on table org_codes is 'landlord:common';
create schema jobs; create table jobs.queue (like bare); comment on schema jobs is 'landlord:ignore';
create table logs (tenant_id bigint) partition by list (tenant_id);
create table logs_1 partition of logs default;
do $$ declare name text; begin
    foreach name in array '{owned,opened,narrowed,unclear,lenient,public_read,projects,logs}'::text[] loop
        execute format('alter table %I enable row level security', name);
    end loop;
end $$;
alter table owned owner to app;
create policy own on owned using (tenant_id = tenant());
create policy own on opened using (tenant_id = tenant());
create policy everyone on opened using (true);
create policy everyone on narrowed using (true);
create policy own on narrowed as restrictive using (tenant_id = (select tenant()));
create policy odd on unclear using (tenant_id > 0);
create policy own on lenient using (tenant() is null or tenant_id = tenant());
create policy own on public_read using (tenant_id = tenant());
create policy everyone on public_read for select using (1 = 1);
create policy own on projects
    using (org = current_setting('app.tenant_id')::bigint and user_id = current_setting('app.viewer'));
create policy own on logs using (tenant_id = tenant());
create function audit() returns trigger language plpgsql as $$ begin execute tg_argv[0]; return null; end $$;
create trigger t after delete on logs execute function audit('select 1');
create policy maintenance on orders to maintainer using (true);
create view all_orders as select * from orders;
create view over_all_orders as select * from all_orders;
create view own_orders as select * from orders where tenant_id = tenant();
create view bound_orders as select * from orders;
alter view bound_orders owner to migrator;
create materialized view totals as select tenant_id, count(*) from orders group by 1;
create function count_bare() returns bigint language sql as 'select count(*) from bare';
create function count_orders() returns bigint language sql return (select count(*) from orders);
create function count_as_owner() returns bigint security definer language sql as 'select count(*) from orders';
create function count_for(text) returns bigint language plpgsql as $$
    begin perform set_config('app.tenant_id', $1, true); return (select count(*) from orders); end $$;
create function count_restoring(text) returns bigint language plpgsql set app.tenant_id = '' as $$
    begin perform set_config('app.tenant_id', $1, true); return (select count(*) from orders); end $$;
create schema acme;
create table acme.bare (tenant_id bigint);

-- Code that sets the tenant.
create function as_two() returns setof orders language sql set app.tenant_id = '2' as 'table orders';
create function two() returns int language sql set app.tenant_id = '2' as 'select 2';
create function count_again() returns bigint language plpgsql as $$ begin
    perform set_config('app.tenant_id', current_setting('app.tenant_id'), true); return (select count(*) from orders); end $$;

-- State that is hard to see.
create function set_later(k text) returns void language plpgsql
    as $$ declare q text := 'SET app.' || k || ' = 1'; begin execute q; end $$;
create function set_using(k text) returns void language plpgsql
    as $$ declare q text; begin q := 'select set_config($1, $2, false)'; execute q using k, '1'; end $$;
create function stage_by_path() returns void language plpgsql set search_path = pg_temp
    as $$ begin create table z (); end $$;
create function getter(text) returns text immutable strict language internal as 'show_config_by_name';
create domain own_name as text check (value = first_name());
create function acme.quiet(text) returns text language sql as $$ select set_config($1, 'x', false) $$;
create function quiet(int) returns int language sql as 'select 1';
create function shaped() returns int language plpgsql as $$ declare r bare%rowtype; begin return 1; end $$;
create function shaped_once() returns int language plpgsql
    as $$ declare bare public.bare.tenant_id%type; begin return 1; end $$;

-- Other ways to other tenants' rows.
create view localised as select *, current_setting('app.viewer', true) from orders;
create function order_rows() returns setof orders language sql as 'table orders';
create materialized view copied as select * from order_rows();
create materialized view acme.copied as table orders;
create table asking (id int);
create rule r as on insert to asking do instead select * from orders;
create table base (id int);
create table derived (tenant_id bigint) inherits (base);
create table acme.own (id int);
create function picked(int) returns bigint language sql as 'select count(*) from bare';
create function picked(text) returns bigint language sql as 'select 1';
create function bare_count(plain) returns bigint language sql as 'select count(*) from bare';
create function elsewhere() returns bigint language plpgsql
    as $$ begin set local search_path = public; return (select count(*) from tasks); end $$;
create table journal (like bare);

-- Tables that have lost their policies.
create table stripped (shop bigint);
select landlord.protect('stripped', 'shop');
set landlord.past_guard = on;
drop policy landlord_tenant on stripped; drop policy landlord_access on stripped;
alter table stripped disable row level security, no force row level security, alter shop drop default;
reset landlord.past_guard;
create table stamped (firm bigint not null default tenant());
create table signed (author text default current_setting('app.tenant_id'));
create table heads (tenant_id bigint, id int primary key);
create table lines (head int not null references heads); create table loose (like lines);
create table orphaned (like lines);
alter table loose add foreign key (head) references heads;
alter table orphaned add foreign key (head) references heads, force row level security;

-- Policies that admit nothing without a tenant, and some that do.
create function caught() returns text stable language plpgsql
    as $$ begin return current_setting('app.tenant_id'); exception when others then return null; end $$;
create function is_own(text) returns bool stable language sql as $$ select $1 = current_setting('app.tenant_id') $$;
create function is_own_or_none(text) returns bool stable language sql as $$ select $1 = caught() or caught() = '' $$;
do $$ declare each record; begin
    for each in select * from (values
        ('by_caught', 'text', 'tenant_id = caught()'),
        ('by_coalesce', 'text', $p$tenant_id = coalesce(current_setting('app.tenant_id', true), '')$p$),
        ('by_in', 'text', $p$tenant_id in (select current_setting('app.tenant_id', true))$p$),
        ('by_match', 'text', $p$tenant_id is not distinct from current_setting('app.tenant_id', true)$p$),
        ('by_helper', 'text', 'is_own(tenant_id)'),
        ('by_citext', 'citext', $p$tenant_id = current_setting('app.tenant_id', true)::citext$p$),
        ('or_default', 'text', $p$tenant_id = coalesce(caught(), 'shared')$p$),
        ('or_null', 'bigint', 'tenant_id is not distinct from tenant()'),
        ('or_none', 'text', 'is_own_or_none(tenant_id)')) as cases (name, type, policy)
    loop
        execute format('create table %1$I (tenant_id %2$s); alter table %1$I enable row level security;
            create policy own on %1$I using (%3$s)', each.name, each.type, each.policy);
    end loop;
end $$;
alter table heads enable row level security; alter table lines enable row level security;
alter table derived enable row level security;
create policy own on heads using (tenant_id = tenant()); create policy own on derived using (tenant_id = tenant());
create policy own on lines using (exists (select from heads where id = head));
create function touch_orders() returns trigger language plpgsql as $$ begin update orders set id = id; return new; end $$;
create table touching (id int);
create trigger t before insert on touching for each row execute function touch_orders();
create function wipe() returns void language plpgsql as $$ begin execute 'delete from orders'; end $$;

grant usage on schema acme, jobs to app;
grant all on all tables in schema public, acme, jobs to app, migrator, maintainer;
revoke all on hidden from app;
revoke all on journal from app; grant insert on journal to app;
