//! A stored response, open and sealed. Conversations and the parts of files are stored in the same form.

use jiff::Timestamp;

use crate::{Salt, Secret, Subjects, without_secrets};

#[derive(Clone, Debug, PartialEq)]
pub struct StoredResponse {
    /// Without its secret.
    pub id: String,
    /// The only key that can read it. Empty while the server has no keys.
    pub key: String,
    /// That of the oldest turn whose text it holds, so that retention reaches the copy with the original.
    pub time: Timestamp,
    pub subjects: Subjects,
    /// Every item before the response's own, as JSON text, so that a chain outlives its earlier responses. Empty if
    /// it was not asked for.
    pub input: String,
    /// JSON text.
    pub response: String,
}

/// A response as it goes to disk.
#[derive(Clone, Debug)]
pub struct SealedResponse {
    pub(crate) id: String,
    pub(crate) key: String,
    pub(crate) time: Timestamp,
    pub(crate) subjects: Subjects,
    pub(crate) salt: Salt,
    pub(crate) input: Vec<u8>,
    pub(crate) response: Vec<u8>,
    /// The input and the response again.
    pub(crate) readable: Option<(String, String)>,
    /// What it is a part or a version of, and its place there.
    pub(crate) parent: Option<(String, i64)>,
    /// Whether it belongs to a file or a batch, with which it expires.
    pub(crate) is_of_object: bool,
}

/// A line of a file that has lines, or else a run of its bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    pub place: i64,
    /// That of the upload whose text it holds.
    pub time: Timestamp,
    pub subjects: Subjects,
    pub bytes: Vec<u8>,
    /// What its upload found out about it, which is no part of the file.
    pub remark: String,
}

impl Part {
    /// With `is_readable`, an export of its subjects has its text.
    pub fn seal(self, file: &str, key: &str, secret: &Secret, is_readable: bool) -> SealedResponse {
        let Self { place, time, subjects, bytes, remark } = self;
        let salt = rand::random();
        let as_json = || serde_json::json!(without_secrets(&String::from_utf8_lossy(&bytes))).to_string();
        SealedResponse {
            id: format!("{file}.{place}"),
            key: key.to_owned(),
            readable: (is_readable && !subjects.is_empty()).then(|| (as_json(), "null".to_owned())),
            input: secret.seal(&salt, "input", &bytes),
            response: secret.seal(&salt, "response", remark.as_bytes()),
            parent: Some((file.to_owned(), place)),
            is_of_object: true,
            time,
            subjects,
            salt,
        }
    }
}

impl StoredResponse {
    /// One that `is_readable` also gets a copy that exports and replays can read, and is kept until it is deleted or
    /// erased.
    pub fn seal(self, secret: &Secret, is_readable: bool) -> SealedResponse {
        let Self { id, key, time, subjects, input, response } = self;
        let salt = rand::random();
        SealedResponse {
            readable: is_readable
                .then(|| (without_secrets(&input).into(), without_secrets(&response).into())),
            input: secret.seal(&salt, "input", input.as_bytes()),
            response: secret.seal(&salt, "response", response.as_bytes()),
            id,
            key,
            time,
            subjects,
            salt,
            parent: None,
            is_of_object: false,
        }
    }

    /// As a version of the conversation that has its id.
    pub fn seal_version(self, secret: &Secret, is_readable: bool) -> SealedResponse {
        let parent = Some((self.id.clone(), 0));
        let id = format!("{}.{}", self.id, hex::encode(rand::random::<[u8; 8]>()));
        SealedResponse { id, parent, ..self.seal(secret, is_readable) }
    }
}
