-- What else schemas hold. The tenants' ids are text here, and each table has one row of '1' and one of '2'.

create schema "Odd Schema";
create table "Odd Schema"."Org's" ("Key" text primary key default gen_random_uuid(), parent text references "Odd Schema"."Org's");
create table "user" (
    id int generated always as identity primary key, account_id text not null references "Odd Schema"."Org's",
    "E-mail $$ :x \" text not null constraint "its (mail)" unique, nick text, place int unique deferrable);
comment on constraint "its (mail)" on "user" is 'It''s kept';
create unique index twin_1 on "user" (nick);
create unique index twin_2 on "user" (nick);
create table "line
break" ("order" text not null references "user" ("E-mail $$ :x \") on update cascade);
create table a_very_long_name_that_takes_up_all_the_room_that_there_is_é_1 (u int not null references "user", code text unique);
create table a_very_long_name_that_takes_up_all_the_room_that_there_is_é_2 (u int not null references "user", code text unique);

create table skus (account_id text not null, code text primary key, size int not null, unique (code, size));
create unique index skus_identity on skus (size);
alter table skus replica identity using index skus_identity;
create table stock (code text not null, size int not null, foreign key (code, size) references skus (code, size) on delete cascade);
create table labels (account_id text not null, code text references skus match full on delete set default);
create table parts (id int primary key, account_id text not null, serial int, unique (id, serial));
comment on constraint parts_id_serial_key on parts is 'landlord:ignore';
create table uses (
    account_id text not null, part int, serial int, foreign key (part, serial) references parts (id, serial) match full on update set null);
create table bookings (account_id text not null, room int, during int4range, exclude using gist (during with &&));
create table plans (org text not null references "Odd Schema"."Org's", name text unique);

create table posts (id int primary key, u int references "user", reply_to int references posts, pinned int);
create table pins (id int primary key, post int not null references posts deferrable initially deferred);
create table orphans (u int, account_id text not null);

create table logs (id int, day int, u int not null references "user", code text, primary key (id, day), unique (code, day))
    partition by range (day);
create table logs_old partition of logs for values from (0) to (10) partition by hash (day);
create table logs_old_0 partition of logs_old for values with (modulus 1, remainder 0);
create table logs_new partition of logs default;
create unique index logs_lower on logs (lower(code), day);
create table log_notes (log int not null, day int not null, foreign key (log, day) references logs on delete cascade);
create table rates (account_id text not null, day int primary key) partition by list (day);
create table rates_all partition of rates default;
create table files (u int not null references "user");
create table images () inherits (files);

insert into "Odd Schema"."Org's" values ('1', null), ('2', '1');
insert into "user" (account_id, "E-mail $$ :x \", nick, place) values ('1', 'a', 'a', 1), ('2', 'b', 'b', 2);
insert into "line
break" values ('a'), ('b');
insert into a_very_long_name_that_takes_up_all_the_room_that_there_is_é_1 values (1, 'a'), (2, 'b');
insert into a_very_long_name_that_takes_up_all_the_room_that_there_is_é_2 values (1, 'a'), (2, 'b');
insert into skus values ('1', 'a', 1), ('2', 'b', 2);
insert into stock values ('a', 1), ('b', 2);
insert into labels values ('1', 'a'), ('2', null);
insert into parts values (1, '1', 1), (2, '2', 2);
insert into uses values ('1', 1, 1), ('2', null, null);
insert into bookings values ('1', 1, '[1,2)'), ('2', 1, '[2,3)');
insert into plans values ('1', 'a'), ('2', 'b');
insert into posts values (3, null, 2, null), (2, null, 1, null), (1, 1, null, 1), (4, 2, null, null);
insert into pins values (1, 3), (2, 4);
alter table posts add foreign key (pinned) references pins;
insert into orphans values (1, '1'), (99, '2');
alter table orphans add foreign key (u) references "user" not valid;
insert into logs values (1, 1, 1, 'a'), (2, 20, 2, 'b');
insert into log_notes values (1, 1), (2, 20);
insert into rates values ('1', 1), ('2', 2);
insert into files values (1);
insert into images values (2);

create table changes (what text);
comment on table changes is 'landlord:common';
create rule noted as on update to stock do also insert into changes values ('rule');
create function note() returns trigger language plpgsql as 'begin insert into public.changes values (tg_name); return null; end';
create trigger each_row after update on logs for each row execute function note();
create trigger each_statement after update on files execute function note();
alter table files enable always trigger each_statement;

grant usage on schema "Odd Schema" to app;
grant select, insert, update, delete on all tables in schema public, "Odd Schema" to app;
