-- Every admitted request now has a reservation, of 0 if its key has no budget. It holds the record to write if the
-- request's server dies.
ALTER TABLE reservations ADD COLUMN time INTEGER;
ALTER TABLE reservations ADD COLUMN run TEXT;
ALTER TABLE reservations ADD COLUMN details TEXT;
ALTER TABLE reservations ADD COLUMN subjects_seq INTEGER;

-- Apart from the reservations, as these can be erased: rows are only appended and later emptied.
CREATE TABLE running_subjects (
    seq      INTEGER PRIMARY KEY,
    subjects TEXT
) STRICT;

-- A response with a salt has a row in `sealed`. Its `input` and `response` are then null, or a readable copy.
ALTER TABLE responses ADD COLUMN salt BLOB;

-- Rows are deleted, so that their space comes free. A copy that SQLite leaves behind cannot be opened once the salt
-- is erased. `expires` is null for those that are kept, which count towards no share.
CREATE TABLE sealed (
    id       TEXT PRIMARY KEY,
    key_name TEXT    NOT NULL,
    expires  INTEGER,
    size     INTEGER NOT NULL,
    response BLOB    NOT NULL,
    input    BLOB    NOT NULL
) STRICT;
CREATE INDEX sealed_by_age ON sealed (key_name, expires);

-- The sum of each key's sizes in `sealed`.
CREATE TABLE shares (
    key_name TEXT PRIMARY KEY,
    size     INTEGER NOT NULL
) STRICT;

-- The last change that the admin routes made to each name. `path` and `fingerprint` are null after an unload.
-- `replaces` is the fingerprint of what the command line gave: the adapter of that name, or else the base model.
CREATE TABLE adapters (
    name        TEXT PRIMARY KEY,
    replaces    TEXT NOT NULL,
    path        TEXT,
    fingerprint TEXT
) STRICT;
