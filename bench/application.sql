-- The functions and triggers of the application in application.py. None of its statements reaches them:
-- those read, or update `tickets`, which has no trigger.
create table history (changed_at timestamptz default now(), table_name text, row_count bigint);

create function touch() returns trigger language plpgsql as $$
begin
    new.updated_at := now();
    return new;
end $$;

create function record_size() returns trigger language plpgsql set search_path from current as $$
declare
    size bigint;
begin
    execute format('select count(*) from %I.%I', tg_table_schema, tg_table_name) into size;
    insert into history (table_name, row_count) values (tg_table_name, size);
    return null;
end $$;

create function order_total(wanted bigint) returns numeric language sql stable
    return (select sum(amount) from order_lines where order_id = wanted);

create trigger touch before update on customers for each row execute function touch();
create trigger touch before update on orders for each row execute function touch();
create trigger record_size after insert or delete on orders for each statement execute function record_size();
