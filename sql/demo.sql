-- The sample schema of `landlord demo`, run by the tables' owner after `landlord install`.

CREATE TABLE customers (
    tenant_id bigint NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    name text NOT NULL,
    PRIMARY KEY (tenant_id, id),
    UNIQUE (tenant_id, name)
);

CREATE TABLE orders (
    tenant_id bigint NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    customer_id bigint,
    item text NOT NULL,
    total numeric(10, 2) NOT NULL DEFAULT 0,
    PRIMARY KEY (tenant_id, id),
    FOREIGN KEY (tenant_id, customer_id) REFERENCES customers
);

INSERT INTO customers (tenant_id, name) VALUES (1, 'Wile'), (2, 'Hank'), (3, 'Milton'), (4, 'Gavin');

INSERT INTO orders (tenant_id, customer_id, item, total) VALUES
    (1, 1, 'anvil', 120), (1, 1, 'rocket skates', 349.5), (1, 1, 'bird seed', 4.25),
    (2, 2, 'hammock', 89), (2, 2, 'doomsday device', 99000),
    (3, 3, 'red stapler', 12.99),
    (4, 4, 'server rack', 5400), (4, 4, 'compression licence', 25000);

SELECT landlord.protect('customers', 'tenant_id');
SELECT landlord.protect('orders', 'tenant_id');

GRANT SELECT, INSERT, UPDATE, DELETE ON customers, orders TO app;
