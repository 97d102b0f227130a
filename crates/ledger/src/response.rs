//! A stored response, open and sealed.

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
        }
    }
}
