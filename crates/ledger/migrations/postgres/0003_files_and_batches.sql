-- The changes of ../sqlite, which says what each is for.

-- Running replicas take this lock before any other.
LOCK TABLE head IN EXCLUSIVE MODE;

ALTER TABLE responses ADD parent TEXT, ADD place BIGINT;
CREATE INDEX parts ON responses (parent, place) WHERE parent IS NOT NULL;

CREATE TABLE objects (
    seq      BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id       TEXT   NOT NULL UNIQUE,
    kind     TEXT   NOT NULL,
    key_name TEXT   NOT NULL,
    created  BIGINT NOT NULL,
    expires  BIGINT,
    details  TEXT,
    secret   BYTEA  NOT NULL
);
CREATE INDEX objects_by_key ON objects (key_name, kind, seq);

CREATE TABLE batches (
    id        TEXT PRIMARY KEY,
    server    TEXT,
    completed BIGINT NOT NULL DEFAULT 0,
    failed    BIGINT NOT NULL DEFAULT 0,
    cancelled BIGINT,
    ended     BIGINT,
    ending    TEXT
);
CREATE INDEX unfinished_batches ON batches (id) WHERE ended IS NULL;

CREATE TABLE answered_lines (
    batch TEXT   NOT NULL,
    place BIGINT NOT NULL,
    PRIMARY KEY (batch, place)
);
