-- Thirty tables in the style of Rails. In each, the rows with odd ids are account 1's, and the others account 2's.

create table schema_migrations (version varchar primary key);
create table ar_internal_metadata (key varchar primary key, value varchar);
create table countries (id bigserial primary key, code varchar not null unique);
create table plans (id bigserial primary key, name varchar not null unique);
create table accounts (
    id bigserial primary key, subdomain varchar not null unique, plan_id bigint references plans, owner_id bigint);

create table users (
    id bigserial primary key, account_id bigint not null references accounts, email varchar not null,
    country_id bigint references countries, manager_id bigint references users on delete set null, deleted_at timestamp);
create unique index index_users_on_email on users (email);
create unique index index_users_on_lower_email on users (lower(email)) where deleted_at is null;
create table teams (id bigserial primary key, account_id bigint not null references accounts, name varchar unique);
create table projects (
    id bigserial primary key, account_id bigint not null references accounts, slug varchar not null unique,
    team_id bigint references teams, lead_id bigint references users on delete set null);
create index index_projects_on_account_id on projects (account_id);
create table tags (id bigserial primary key, account_id bigint not null references accounts, name varchar unique);
create table customers (id bigserial primary key, account_id bigint references accounts, name varchar);
create table invoices (
    id bigserial primary key, account_id bigint not null references accounts, number varchar not null unique,
    customer_id bigint not null references customers, created_by_id bigint references users);
create table products (id bigserial primary key, account_id bigint not null references accounts, sku varchar unique);
create table webhooks (id uuid primary key default gen_random_uuid(), account_id bigint not null, url varchar);
create table settings (account_id bigint primary key references accounts, theme varchar);

create table sessions (id bigserial primary key, user_id bigint not null references users on delete cascade, token varchar unique);
create table profiles (user_id bigint primary key references users on delete cascade, bio text);
create table api_keys (id bigserial primary key, user_id bigint not null references users, digest varchar unique);
create table memberships (
    id bigserial primary key, team_id bigint not null references teams, user_id bigint not null references users,
    unique (team_id, user_id));
create table milestones (id bigserial primary key, project_id bigint not null references projects on delete cascade);
create table tasks (
    id bigserial primary key, project_id bigint not null references projects on delete cascade,
    milestone_id bigint references milestones on delete set null, parent_id bigint references tasks,
    assignee_id bigint references users on delete set null, title varchar, updated_at timestamp not null default '2020-01-01');
create table tags_tasks (
    tag_id bigint not null references tags, task_id bigint not null references tasks on delete cascade, primary key (tag_id, task_id));
create table comments (
    id bigserial primary key, task_id bigint not null references tasks on delete cascade deferrable initially deferred,
    author_id bigint references users, body text);
create table reactions (id bigserial primary key, comment_id bigint not null references comments on delete cascade, emoji varchar);
create table time_entries (id bigserial primary key, task_id bigint not null references tasks on delete cascade, minutes int);
create table addresses (id bigserial primary key, customer_id bigint not null references customers, country_id bigint references countries);
create table line_items (
    id bigserial primary key, invoice_id bigint not null references invoices on delete cascade, product_id bigint references products);
create table payments (id bigserial primary key, invoice_id bigint not null references invoices, reference varchar unique);
create table refunds (id bigserial primary key, payment_id bigint not null references payments);
create table events (
    id bigserial, user_id bigint not null references users, day date not null default '2021-06-01', primary key (id, day)
) partition by range (day);
create table events_2020 partition of events for values from (minvalue) to ('2021-01-01');
create table events_2021 partition of events for values from ('2021-01-01') to (maxvalue);
create table attachments (id bigserial primary key, record_type varchar not null, record_id bigint not null);

create function touch() returns trigger language plpgsql as 'begin new.updated_at := now(); return new; end';
create trigger touch before update on tasks for each row execute function touch();
create view open_tasks as select t.id, p.account_id, t.title from tasks t join projects p on p.id = t.project_id;
create materialized view task_counts as select project_id, count(*) from tasks group by 1;

create temporary table ids as select n, 2 - n % 2 as account from generate_series(1, 20) n;
insert into schema_migrations values ('20200101000000');
insert into countries (code) values ('nz');
insert into plans (name) values ('free');
insert into accounts (subdomain, plan_id, owner_id) values ('acme', 1, 1), ('globex', 1, 2);
insert into users (account_id, email, manager_id) select account, n || '@example.com', account from ids;
alter table accounts add foreign key (owner_id) references users;
insert into teams (account_id, name) select account, n from ids;
insert into projects (account_id, slug, team_id, lead_id) select account, n, n, n from ids;
insert into tags (account_id, name) select account, n from ids;
insert into customers (account_id) select account from ids;
insert into invoices (account_id, number, customer_id, created_by_id) select account, n, n, n from ids;
insert into products (account_id, sku) select account, n from ids;
insert into webhooks (account_id) select account from ids;
insert into settings values (1), (2);
insert into sessions (user_id, token) select n, n from ids;
insert into profiles select n from ids;
insert into api_keys (user_id, digest) select n, n from ids;
insert into memberships (team_id, user_id) select n, n from ids;
insert into milestones (project_id) select n from ids;
insert into tasks (project_id, milestone_id, assignee_id, title)
    select n, n, n, repeat('x', 200) from generate_series(1, 100) round, ids order by round, n;
insert into tags_tasks select n, n from ids;
insert into comments (task_id, author_id) select n, n from ids;
insert into reactions (comment_id) select n from ids;
insert into time_entries (task_id) select n from ids;
insert into addresses (customer_id) select n from ids;
insert into line_items (invoice_id, product_id) select n, n from ids;
insert into payments (invoice_id, reference) select n, n from ids;
insert into refunds (payment_id) select n from ids;
insert into events (user_id, day) select n, date '2020-12-20' + n from ids;

grant all on all tables in schema public to app;
grant usage on all sequences in schema public to app;
