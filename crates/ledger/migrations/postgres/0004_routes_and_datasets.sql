-- The changes of ../sqlite, which says what each is for.

-- Running replicas take this lock before any other.
LOCK TABLE head IN EXCLUSIVE MODE;

CREATE TABLE versions (
    seq        BIGINT PRIMARY KEY,
    kind       TEXT   NOT NULL,
    name       TEXT COLLATE "C" NOT NULL,
    version    BIGINT NOT NULL,
    definition TEXT,
    previous   BIGINT,
    time       BIGINT NOT NULL,
    actor      TEXT   NOT NULL,
    UNIQUE (kind, name, version)
);

DROP TABLE adapters;

CREATE TABLE adapter_files (
    digest TEXT   NOT NULL,
    name   TEXT COLLATE "C" NOT NULL,
    place  BIGINT NOT NULL,
    bytes  BYTEA  NOT NULL,
    PRIMARY KEY (digest, name, place)
);

CREATE TABLE dataset_records (
    dataset  TEXT COLLATE "C" NOT NULL,
    version  BIGINT NOT NULL,
    record   BIGINT NOT NULL,
    held_out BIGINT NOT NULL,
    PRIMARY KEY (dataset, version, record)
);

ALTER TABLE usage
    ADD upstream_requests BIGINT NOT NULL DEFAULT 0,
    ADD copied_requests BIGINT NOT NULL DEFAULT 0,
    ADD upstream_copies BIGINT NOT NULL DEFAULT 0,
    ADD estimated_requests BIGINT NOT NULL DEFAULT 0,
    ADD saved TEXT NOT NULL DEFAULT '0';
