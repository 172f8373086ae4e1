-- What scripts need beyond the standard schema.
create procedure commit_between() language plpgsql as $$
begin
    insert into notes select count(*) from orders;
    commit;
    insert into notes select count(*) + 1 from orders;
end $$;

create function chatter() returns bigint language plpgsql as $$
begin
    raise notice 'hello';
    return (select count(*) from orders);
end $$;

-- Fails when a statement that calls it is planned.
create function complain(code text) returns int language plpgsql immutable as $$
begin
    raise 'no' using errcode = code;
end $$;

-- Inserting one value twice fails only at commit.
create table deferred (n int unique deferrable initially deferred);
grant all on deferred to app, reporter;

create function remember(flag text) returns text language sql as $$ select set_config('my.flag', flag, false) $$;
create view remembering as select remember('by a view');
create function on_noted() returns trigger language plpgsql as $$ begin perform remember('by a trigger'); return null; end $$;
create table noted (n int);
create trigger on_noted before insert on noted for each row execute function on_noted();
grant all on remembering, noted to app, reporter;

create procedure tune() language plpgsql as $$ begin set work_mem = '13MB'; end $$;
create function claim(int) returns bool language sql as 'select pg_try_advisory_lock($1)';
create function stage() returns void language plpgsql as $$ begin create temp table scratch (id int); end $$;

create table loads (
    id int generated always as identity,
    gone int,
    n int default 7 check (n > 0),
    title varchar(8),
    doubled int generated always as (n * 2) stored
);
alter table loads drop gone;
create function on_load() returns trigger language plpgsql as $$
begin
    if new.title = 'loud' then raise notice 'loaded'; end if;
    return case when new.title is distinct from 'skip' then new end;
end $$;
create trigger on_load before insert on loads for each row execute function on_load();
grant all on loads, loads_id_seq to app, reporter;

create table parents (id serial, n int check (n > 0));
create table children (id int generated always as identity, parent bigint);
create function adopt() returns void language plpgsql as $$ begin insert into parents default values; end $$;
grant all on parents, parents_id_seq, children, children_id_seq to app, reporter;

create procedure start_afresh() language plpgsql as $$
begin
    delete from notes;
    delete from deferred;
    if (select is_called from parents_id_seq) then truncate parents, children restart identity; end if;
    if (select is_called from loads_id_seq) then truncate loads restart identity; end if;
    delete from orders where id > 10 * tenant_id;
    perform setval('tickets', 1, false);
    perform lo_unlink(oid) from pg_largeobject_metadata;
    drop table if exists shapes;
    drop function if exists shifty;
end $$;
