-- Schema version 1: where the seal keys are kept.

-- Each key is stored as HMAC's two padded blocks, because SQL has no XOR on bytea.
CREATE TABLE landlord.seal_keys (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    inner_block bytea NOT NULL,
    outer_block bytea NOT NULL
);

-- With no policy only the owner sees a row, whatever is granted later; that covers pg_read_all_data.
ALTER TABLE landlord.seal_keys ENABLE ROW LEVEL SECURITY;
