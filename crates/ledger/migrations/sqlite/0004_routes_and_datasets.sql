-- Every version of every route and adapter. `definition` is JSON, or null for a deletion. `previous` is the version that
-- an undo of this one restores.
CREATE TABLE versions (
    seq        INTEGER PRIMARY KEY,
    kind       TEXT    NOT NULL,
    name       TEXT    NOT NULL,
    version    INTEGER NOT NULL,
    definition TEXT,
    previous   INTEGER,
    time       INTEGER NOT NULL,
    actor      TEXT    NOT NULL,
    UNIQUE (kind, name, version)
) STRICT;

DROP TABLE adapters;

-- An adapter's files in chunks, under the SHA-256 of them all.
CREATE TABLE adapter_files (
    digest TEXT    NOT NULL,
    name   TEXT    NOT NULL,
    place  INTEGER NOT NULL,
    bytes  BLOB    NOT NULL,
    PRIMARY KEY (digest, name, place)
) STRICT;

-- The records whose content went into an export. The export itself is a row of `versions`.
CREATE TABLE dataset_records (
    dataset  TEXT    NOT NULL,
    version  INTEGER NOT NULL,
    record   INTEGER NOT NULL,
    held_out INTEGER NOT NULL,
    PRIMARY KEY (dataset, version, record)
) STRICT;

ALTER TABLE usage ADD COLUMN upstream_requests INTEGER NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN copied_requests INTEGER NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN upstream_copies INTEGER NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN estimated_requests INTEGER NOT NULL DEFAULT 0;
ALTER TABLE usage ADD COLUMN saved TEXT NOT NULL DEFAULT '0';
