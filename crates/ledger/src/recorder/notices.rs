//! What a server asks of the ledger about itself.

use hmac::Mac;

use super::Recorder;
use crate::servers::{NOTICE_WAIT, NOTICES, read_notices};
use crate::{Error, Notice};

impl Recorder {
    pub fn server_id(&self) -> &str {
        &self.presence.id
    }

    pub fn first_notice(&self) -> i64 {
        self.presence.first_notice
    }

    pub async fn notices_after(&self, seq: i64) -> Result<Vec<Notice>, Error> {
        let reading =
            async { read_notices(sqlx::query_as(NOTICES).bind(seq).fetch_all(&self.ledger.readers).await?) };
        // The caller sends the heartbeats too, so a connection that has gone silent must not hold it.
        tokio::time::timeout(NOTICE_WAIT, reading).await.unwrap_or_else(|_| Err(Error::no_answer()))
    }

    /// Whether `token` is this server's [token](crate::RunningServer::token).
    pub fn is_own_token(&self, token: &str) -> bool {
        let Ok(mac) = self.ledger.server_mac(&self.presence.id) else { return false };
        hex::decode(token).is_ok_and(|bytes| mac.verify_slice(&bytes).is_ok())
    }
}
