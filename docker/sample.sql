-- The schema of compose.yaml: one shared table, and a server role that is subject to its policy.
CREATE ROLE app LOGIN PASSWORD 'app-password';

CREATE TABLE notes (
    tenant_id bigint NOT NULL DEFAULT current_setting('app.tenant_id')::bigint,
    id bigint GENERATED ALWAYS AS IDENTITY,
    body text NOT NULL,
    PRIMARY KEY (tenant_id, id)
);
INSERT INTO notes (tenant_id, body) VALUES (1, 'a note of acme'), (2, 'a note of globex');

ALTER TABLE notes ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY own_rows ON notes USING (tenant_id = nullif(current_setting('app.tenant_id', true), '')::bigint);
GRANT SELECT, INSERT, UPDATE, DELETE ON notes TO app;
