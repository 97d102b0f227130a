//! Encrypts what a client stores under a secret that only the client has, as the end of the id that it was given.
//!
//! This is a stored format. The key is the HMAC-SHA-256, under the secret, of a salt and a label. Sealed bytes are a
//! nonce, then AES-256-GCM's ciphertext and tag. Erasing the salt leaves every copy of them unreadable.

use std::borrow::Cow;
use std::sync::LazyLock;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use hmac::{Hmac, KeyInit, Mac};
use rand::distr::{Alphanumeric, SampleString};
use regex::Regex;
use sha2::Sha256;

/// Stands between the 32 hex digits that end an id's public part, and its secret. Hex has neither letter.
const MARK: &str = "sk";
/// 130 bits. With more, an item's id would pass the 64 characters that the hosted API takes.
const SECRET_CHARS: usize = 22;

/// It also finds a secret that was cut short, which would leave little to guess.
static WITH_SECRET: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!("([0-9a-f]{{32}}){MARK}[0-9A-Za-z]{{1,{SECRET_CHARS}}}")).expect("it is valid")
});

pub type Salt = [u8; 16];

/// What sealing adds to a text: the nonce and the tag.
pub(crate) const OVERHEAD_BYTES: usize = NONCE_LEN + 16;

/// It cannot be printed or serialized, so that it reaches no log by mistake.
#[derive(Clone)]
pub struct Secret(String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Secret")
    }
}

impl Secret {
    pub fn random() -> Self {
        Self(Alphanumeric.sample_string(&mut rand::rng(), SECRET_CHARS))
    }

    /// The same for all who know `source`, and another for each `purpose`.
    pub fn derive(purpose: &str, source: &[u8]) -> Self {
        Self(hex::encode(mac(purpose.as_bytes()).chain_update(source).finalize().into_bytes()))
    }

    /// Seals another secret, that of `id`.
    pub(crate) fn wrap(&self, id: &str, other: &Self) -> Vec<u8> {
        self.seal(&Salt::default(), id, other.0.as_bytes())
    }

    pub(crate) fn unwrap(&self, id: &str, wrapped: Vec<u8>) -> Option<Self> {
        String::from_utf8(self.open(&Salt::default(), id, wrapped)?).ok().map(Self)
    }

    /// The id for the client. `public_id` ends in 32 hex digits.
    pub fn join(&self, public_id: &str) -> String {
        format!("{public_id}{MARK}{}", self.0)
    }

    /// An id's public part, and its secret if it has one.
    pub fn split(id: &str) -> (&str, Option<Self>) {
        let Some(public_end) = WITH_SECRET.captures(id).and_then(|found| Some(found.get(1)?.end())) else {
            return (id, None);
        };
        (&id[..public_end], Some(Self(id[public_end + MARK.len()..].to_owned())))
    }

    /// `label` names the value, so that one cannot be passed off as another under the same secret.
    pub fn seal(&self, salt: &Salt, label: &str, plain: &[u8]) -> Vec<u8> {
        let nonce: [u8; NONCE_LEN] = rand::random();
        let mut sealed = [&nonce, plain].concat();
        let (key, nonce) = (self.key(salt, label), Nonce::assume_unique_for_key(nonce));
        let tag = key.seal_in_place_separate_tag(nonce, Aad::empty(), &mut sealed[NONCE_LEN..]);
        sealed.extend_from_slice(tag.expect("it is far shorter than the cipher's limit").as_ref());
        sealed
    }

    /// `None` if the secret, the salt or the label is another, or the bytes were changed.
    pub fn open(&self, salt: &Salt, label: &str, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
        let nonce = Nonce::assume_unique_for_key(*sealed.first_chunk()?);
        let plain = self.key(salt, label).open_within(nonce, Aad::empty(), &mut sealed, NONCE_LEN..).ok()?;
        let len = plain.len();
        sealed.truncate(len);
        Some(sealed)
    }

    fn key(&self, salt: &Salt, label: &str) -> LessSafeKey {
        let bytes = mac(self.0.as_bytes()).chain_update(salt).chain_update(label).finalize().into_bytes();
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &bytes).expect("both have 32 bytes"))
    }
}

/// `text` with every id cut back to its public part. All that a client wrote passes through this before it is kept.
pub fn without_secrets(text: &str) -> Cow<'_, str> {
    WITH_SECRET.replace_all(text, "$1")
}

pub(crate) fn mac(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}
