//! A signed statement of the trail's head, to keep where the ledger's owner cannot change it.

use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::chain::Chain;
use crate::folder::public_half;
use crate::{Error, Ledger};

const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub version: u32,
    pub seq: i64,
    pub hash: String,
    pub time: Timestamp,
    /// Ed25519, in hex like the hash and the signature.
    pub public_key: String,
    pub signature: String,
}

impl Checkpoint {
    /// Reads a file of one or more checkpoints or erasure receipts, as appending to it gives.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, Error> {
        let values =
            serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter::<Value>();
        let stream = values.filter_map(|value| {
            // The receipt of an erasure by age that found nothing holds null.
            let read = |value: Value| Option::<Self>::deserialize(value.get("checkpoint").unwrap_or(&value));
            value.and_then(read).transpose()
        });
        let remedy = "give what `pavio audit checkpoint` or `erase` printed";
        match stream.collect::<Result<Vec<_>, _>>() {
            Ok(all) if all.is_empty() => Err(Error::Invalid(format!("it holds no checkpoint; {remedy}"))),
            Ok(all) => Ok(all),
            Err(error) => Err(Error::Invalid(format!("it is not a checkpoint ({error}); {remedy}"))),
        }
    }

    fn message(&self) -> String {
        let Self { version, seq, hash, time, .. } = self;
        format!("pavio checkpoint {version} {seq} {hash} {}", time.as_millisecond())
    }

    pub(crate) fn check(&self, public_key: &str) -> Result<(), String> {
        let seq = self.seq;
        if self.version != VERSION {
            return Err(format!("the checkpoint has version {}; upgrade Pavio", self.version));
        }
        if !self.public_key.eq_ignore_ascii_case(public_key) {
            return Err(format!(
                "the checkpoint of record {seq} was signed by another key: it is another ledger's, or this \
                 ledger's signing key was replaced"
            ));
        }
        let signature =
            hex::decode(&self.signature).ok().and_then(|bytes| Signature::from_slice(&bytes).ok());
        let key = hex::decode(public_key).ok().and_then(|bytes| VerifyingKey::try_from(&bytes[..]).ok());
        key.zip(signature)
            .and_then(|(key, signature)| key.verify_strict(self.message().as_bytes(), &signature).ok())
            .ok_or_else(|| {
                format!("the checkpoint of record {seq} was changed: its signature does not match")
            })
    }

    pub(crate) fn sign(head: Chain, key: &SigningKey) -> Self {
        let mut checkpoint = Self {
            version: VERSION,
            seq: head.seq,
            hash: hex::encode(head.hash),
            time: Timestamp::from_second(Timestamp::now().as_second()).expect("the present is in range"),
            public_key: public_half(key),
            signature: String::new(),
        };
        checkpoint.signature = hex::encode(key.sign(checkpoint.message().as_bytes()).to_bytes());
        checkpoint
    }
}

/// In hex, as checkpoints and a shared ledger name their key.
impl Ledger {
    pub async fn checkpoint(&self) -> Result<Checkpoint, Error> {
        Ok(Checkpoint::sign(self.head().await?, self.signing_key()?))
    }

    /// In hex. `None` if the signing key is missing.
    pub fn public_key(&self) -> Option<String> {
        self.signing_key().ok().map(public_half)
    }
}
