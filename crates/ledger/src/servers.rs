//! The servers that share a ledger. Each writes a heartbeat, and reads the notices of erasures.

use std::time::{Duration, Instant};

use hmac::Mac;

use crate::chain::mac;
use crate::database::{Connection, begin_write, now, timestamp};
use crate::{Erasure, Error, Ledger, Recorder};

/// A server that is silent for this long counts as dead, and its reservations lapse. It is longer than a writer
/// waits for the database's lock.
const SILENCE_MS: i64 = 15_000;
const FORGET_AFTER_MS: i64 = 24 * 3_600_000;
/// How long an erasure waits for servers to act on its notice.
const NOTICE_WAIT: Duration = Duration::from_secs(3);

pub(crate) fn alive_since() -> i64 {
    now() - SILENCE_MS
}

#[derive(Clone)]
pub(crate) struct Presence {
    pub id: String,
    url: String,
    /// The last notice from before it started.
    first_notice: i64,
}

impl Presence {
    pub async fn join(ledger: &Ledger, url: &str) -> Result<Self, Error> {
        let mut connection = ledger.connect().await?;
        let mut transaction = begin_write(&mut connection).await?;
        // A server at the same address is this one, before a restart.
        let forget = sqlx::query("DELETE FROM servers WHERE heartbeat < $1 OR url = $2");
        forget.bind(now() - FORGET_AFTER_MS).bind(url).execute(&mut *transaction).await?;
        let release = sqlx::query("DELETE FROM reservations WHERE server NOT IN (SELECT id FROM servers)");
        release.execute(&mut *transaction).await?;
        let first_notice = last_notice(&mut transaction).await?;
        let presence =
            Self { id: hex::encode(rand::random::<[u8; 16]>()), url: url.to_owned(), first_notice };
        beat(&mut transaction, &presence, first_notice).await?;
        transaction.commit().await?;
        Ok(presence)
    }
}

async fn last_notice(connection: &mut Connection) -> Result<i64, Error> {
    Ok(sqlx::query_scalar("SELECT COALESCE(MAX(seq), 0) FROM notices").fetch_one(connection).await?)
}

pub(crate) async fn beat(connection: &mut Connection, server: &Presence, notice: i64) -> Result<(), Error> {
    let upsert = sqlx::query(
        "INSERT INTO servers (id, url, heartbeat, notice) VALUES ($1, $2, $3, $4)
         ON CONFLICT (id) DO UPDATE SET heartbeat = $3, notice = $4",
    );
    upsert.bind(&server.id).bind(&server.url).bind(now()).bind(notice).execute(connection).await?;
    Ok(())
}

/// An erasure that a server must apply to its memory.
pub struct Notice {
    pub seq: i64,
    /// `None` if the server comes so late that the subject is already gone. It must then forget everyone.
    pub erasure: Option<Erasure>,
}

/// Where to reach a server, and a token that it takes as an admin key.
pub struct RunningServer {
    pub url: String,
    pub token: String,
}

impl Recorder {
    pub fn first_notice(&self) -> i64 {
        self.presence.first_notice
    }

    pub async fn notices_after(&self, seq: i64) -> Result<Vec<Notice>, Error> {
        let select =
            sqlx::query_as("SELECT seq, older_than, subject FROM notices WHERE seq > $1 ORDER BY seq");
        let rows: Vec<(i64, Option<i64>, Option<String>)> =
            select.bind(seq).fetch_all(&self.ledger.readers).await?;
        let notice = |(seq, older_than, subject): (i64, Option<i64>, Option<String>)| {
            let before = older_than.map(timestamp).transpose()?;
            Ok(Notice { seq, erasure: before.map(Erasure::Before).or(subject.map(Erasure::Subject)) })
        };
        rows.into_iter().map(notice).collect()
    }

    /// Whether `token` is this server's [`RunningServer::token`].
    pub fn is_own_token(&self, token: &str) -> bool {
        let mac = self.ledger.server_mac(&self.presence.id);
        hex::decode(token).is_ok_and(|bytes| mac.verify_slice(&bytes).is_ok())
    }
}

impl Ledger {
    /// Only who can read the signing key can make it, and it ends with the server's process.
    fn server_mac(&self, id: &str) -> impl Mac + use<> {
        mac(self.signing_key.as_bytes()).chain_update("pavio server token ").chain_update(id)
    }

    /// The one last heard from comes first.
    pub async fn running_servers(&self) -> Result<Vec<RunningServer>, Error> {
        let select =
            sqlx::query_as("SELECT id, url FROM servers WHERE heartbeat >= $1 ORDER BY heartbeat DESC");
        let rows: Vec<(String, String)> = select.bind(alive_since()).fetch_all(&self.readers).await?;
        let token = |id: &str| hex::encode(self.server_mac(id).finalize().into_bytes());
        Ok(rows.into_iter().map(|(id, url)| RunningServer { url, token: token(&id) }).collect())
    }

    /// Tells the running servers, and returns how many confirmed and how many did not.
    pub(crate) async fn notify(&self, erasure: &Erasure) -> Result<(usize, usize), Error> {
        let (older_than, subject) = match erasure {
            Erasure::Before(time) => (Some(time.as_millisecond()), None),
            Erasure::Subject(subject) => (None, Some(subject)),
        };
        let mut connection = self.connect().await?;
        let mut transaction = begin_write(&mut connection).await?;
        let seq = last_notice(&mut transaction).await? + 1;
        let insert = sqlx::query("INSERT INTO notices (seq, older_than, subject) VALUES ($1, $2, $3)");
        insert.bind(seq).bind(older_than).bind(subject).execute(&mut *transaction).await?;
        transaction.commit().await?;

        let deadline = Instant::now() + NOTICE_WAIT;
        loop {
            let select = sqlx::query_scalar("SELECT notice FROM servers WHERE heartbeat >= $1");
            let seen: Vec<i64> = select.bind(alive_since()).fetch_all(&self.readers).await?;
            let num_silent = seen.iter().filter(|&&notice| notice < seq).count();
            if num_silent == 0 || Instant::now() > deadline {
                return Ok((seen.len() - num_silent, num_silent));
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    }
}
