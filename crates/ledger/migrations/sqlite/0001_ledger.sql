-- Times are milliseconds since 1970, and money is decimal text. Never edit a released migration: add one.

-- One row. It shows records cut off the end, and is what a writer locks.
CREATE TABLE head (
    seq  INTEGER NOT NULL,
    hash BLOB    NOT NULL
) STRICT;
INSERT INTO head VALUES (0, zeroblob(32));

-- The chain. It has no index that grows with requests, so a write costs the same at any size.
CREATE TABLE records (
    seq        INTEGER PRIMARY KEY,
    time       INTEGER NOT NULL,
    kind       TEXT    NOT NULL,
    id         TEXT    NOT NULL,
    key_name   TEXT,
    run        TEXT,
    details    TEXT    NOT NULL,
    commitment BLOB,
    hash       BLOB    NOT NULL
) STRICT;
CREATE INDEX erasures ON records (seq) WHERE kind = 'erasure';

-- The next three tables hold all that can be erased. When SQLite moves a row between pages it may leave a copy
-- that secure_delete never clears. So their rows are only appended and later emptied, which moves none, and no
-- index covers an erasable column.
CREATE TABLE personal (
    seq      INTEGER PRIMARY KEY,
    salt     BLOB,
    subjects TEXT,
    content  TEXT
) STRICT;

CREATE TABLE responses (
    seq      INTEGER PRIMARY KEY,
    id       TEXT    NOT NULL UNIQUE,
    key_name TEXT    NOT NULL,
    time     INTEGER NOT NULL,
    subjects TEXT,
    input    TEXT,
    response TEXT
) STRICT;

-- Tells running servers of an erasure: by age if older_than is set, else by subject.
CREATE TABLE notices (
    seq        INTEGER PRIMARY KEY,
    older_than INTEGER,
    subject    TEXT
) STRICT;

CREATE TABLE keys (
    name        TEXT PRIMARY KEY,
    hash        BLOB    NOT NULL UNIQUE,
    settings    TEXT    NOT NULL,
    created     INTEGER NOT NULL,
    revoked     INTEGER,
    currency    TEXT,
    spent       TEXT    NOT NULL DEFAULT '0',
    month       TEXT    NOT NULL DEFAULT '',
    month_spent TEXT    NOT NULL DEFAULT '0'
) STRICT;

CREATE TABLE servers (
    id        TEXT PRIMARY KEY,
    url       TEXT    NOT NULL,
    heartbeat INTEGER NOT NULL,
    notice    INTEGER NOT NULL
) STRICT;

CREATE TABLE reservations (
    id       TEXT PRIMARY KEY,
    server   TEXT NOT NULL,
    key_name TEXT NOT NULL,
    amount   TEXT NOT NULL
) STRICT;

CREATE TABLE usage (
    day           TEXT    NOT NULL,
    key_name      TEXT    NOT NULL,
    model         TEXT    NOT NULL,
    currency      TEXT    NOT NULL,
    requests      INTEGER NOT NULL,
    input_tokens  INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost          TEXT    NOT NULL,
    first_time    INTEGER NOT NULL,
    last_time     INTEGER NOT NULL,
    PRIMARY KEY (day, key_name, model, currency)
) STRICT;
