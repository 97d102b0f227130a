-- The tables of ../sqlite, which says what each is for. Never edit a released migration: add one.

CREATE TABLE head (
    seq  BIGINT NOT NULL,
    hash BYTEA  NOT NULL
);
-- Logical replication refuses to update a table that has no key.
ALTER TABLE head REPLICA IDENTITY FULL;
INSERT INTO head VALUES (0, decode(repeat('00', 32), 'hex'));

-- One row, from the first start on: the public half of the key that every replica must sign with.
CREATE TABLE signer (
    public_key TEXT PRIMARY KEY
);

CREATE TABLE records (
    seq        BIGINT PRIMARY KEY,
    time       BIGINT NOT NULL,
    kind       TEXT   NOT NULL,
    id         TEXT   NOT NULL,
    key_name   TEXT,
    run        TEXT,
    details    TEXT   NOT NULL,
    commitment BYTEA,
    hash       BYTEA  NOT NULL
);
CREATE INDEX erasures ON records (seq) WHERE kind = 'erasure';

CREATE TABLE personal (
    seq      BIGINT PRIMARY KEY,
    salt     BYTEA,
    subjects TEXT,
    content  TEXT
);

CREATE TABLE responses (
    seq      BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id       TEXT   NOT NULL UNIQUE,
    key_name TEXT   NOT NULL,
    time     BIGINT NOT NULL,
    subjects TEXT,
    input    TEXT,
    response TEXT
);

CREATE TABLE notices (
    seq        BIGINT PRIMARY KEY,
    older_than BIGINT,
    subject    TEXT
);

-- The planner's statistics keep samples of a column's values, which no erasure would reach.
ALTER TABLE personal ALTER salt SET STATISTICS 0, ALTER subjects SET STATISTICS 0, ALTER content SET STATISTICS 0;
ALTER TABLE responses ALTER subjects SET STATISTICS 0, ALTER input SET STATISTICS 0, ALTER response SET STATISTICS 0;
ALTER TABLE notices ALTER subject SET STATISTICS 0;

-- Text that is sorted goes by its bytes, as in SQLite.
CREATE TABLE keys (
    name        TEXT COLLATE "C" PRIMARY KEY,
    hash        BYTEA  NOT NULL UNIQUE,
    settings    TEXT   NOT NULL,
    created     BIGINT NOT NULL,
    revoked     BIGINT,
    currency    TEXT,
    spent       TEXT   NOT NULL DEFAULT '0',
    month       TEXT   NOT NULL DEFAULT '',
    month_spent TEXT   NOT NULL DEFAULT '0'
);

CREATE TABLE servers (
    id        TEXT PRIMARY KEY,
    url       TEXT   NOT NULL,
    heartbeat BIGINT NOT NULL,
    notice    BIGINT NOT NULL
);

CREATE TABLE reservations (
    id       TEXT PRIMARY KEY,
    server   TEXT NOT NULL,
    key_name TEXT NOT NULL,
    amount   TEXT NOT NULL
);

CREATE TABLE usage (
    day           TEXT COLLATE "C" NOT NULL,
    key_name      TEXT COLLATE "C" NOT NULL,
    model         TEXT COLLATE "C" NOT NULL,
    currency      TEXT COLLATE "C" NOT NULL,
    requests      BIGINT NOT NULL,
    input_tokens  BIGINT NOT NULL,
    cached_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    cost          TEXT   NOT NULL,
    first_time    BIGINT NOT NULL,
    last_time     BIGINT NOT NULL,
    PRIMARY KEY (day, key_name, model, currency)
);
