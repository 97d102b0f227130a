-- The changes of ../sqlite, which says what each is for.

-- Running replicas take this lock before any other.
LOCK TABLE head IN EXCLUSIVE MODE;

ALTER TABLE reservations ADD time BIGINT, ADD run TEXT, ADD details TEXT, ADD subjects_seq BIGINT;

CREATE TABLE running_subjects (
    seq      BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subjects TEXT
);
ALTER TABLE running_subjects ALTER subjects SET STATISTICS 0;

ALTER TABLE responses ADD salt BYTEA;
ALTER TABLE responses ALTER salt SET STATISTICS 0;

CREATE TABLE sealed (
    id       TEXT PRIMARY KEY,
    key_name TEXT   NOT NULL,
    expires  BIGINT,
    size     BIGINT NOT NULL,
    response BYTEA  NOT NULL,
    input    BYTEA  NOT NULL
);
CREATE INDEX sealed_by_age ON sealed (key_name, expires);
-- Encrypted bytes do not compress.
ALTER TABLE sealed ALTER response SET STORAGE EXTERNAL, ALTER input SET STORAGE EXTERNAL;

CREATE TABLE shares (
    key_name TEXT PRIMARY KEY,
    size     BIGINT NOT NULL
);

CREATE TABLE adapters (
    name        TEXT COLLATE "C" PRIMARY KEY,
    replaces    TEXT NOT NULL,
    path        TEXT,
    fingerprint TEXT
);
