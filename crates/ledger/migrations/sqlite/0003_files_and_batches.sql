-- A row with a parent is a part of a file, the secret of a running batch, or a version of a conversation.
ALTER TABLE responses ADD COLUMN parent TEXT;
ALTER TABLE responses ADD COLUMN place INTEGER;
CREATE INDEX parts ON responses (parent, place) WHERE parent IS NOT NULL;

-- Files and batches, which a key can list. What its client wrote of each is in the row of `responses` with the same id.
-- `details` is null until it is whole. `secret` is its own, sealed so that only its key's holder can open it.
CREATE TABLE objects (
    seq      INTEGER PRIMARY KEY,
    id       TEXT    NOT NULL UNIQUE,
    kind     TEXT    NOT NULL,
    key_name TEXT    NOT NULL,
    created  INTEGER NOT NULL,
    expires  INTEGER,
    details  TEXT,
    secret   BLOB    NOT NULL
) STRICT;
CREATE INDEX objects_by_key ON objects (key_name, kind, seq);

-- `server` runs it. `ending` is null until it has ended.
CREATE TABLE batches (
    id        TEXT PRIMARY KEY,
    server    TEXT,
    completed INTEGER NOT NULL DEFAULT 0,
    failed    INTEGER NOT NULL DEFAULT 0,
    cancelled INTEGER,
    ended     INTEGER,
    ending    TEXT
) STRICT;
CREATE INDEX unfinished_batches ON batches (id) WHERE ended IS NULL;

-- The lines of unfinished batches that have their result.
CREATE TABLE answered_lines (
    batch TEXT    NOT NULL,
    place INTEGER NOT NULL,
    PRIMARY KEY (batch, place)
) STRICT;
