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

create procedure start_afresh() language plpgsql as $$
begin
    delete from notes;
    delete from deferred;
    delete from orders where id > 10 * tenant_id;
    perform setval('tickets', 1, false);
    perform lo_unlink(oid) from pg_largeobject_metadata;
    drop table if exists shapes;
end $$;
