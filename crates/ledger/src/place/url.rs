//! A PostgreSQL URL. sqlx passes over a setting that it does not know, which could leave TLS optional. So each setting,
//! and each of libpq's variables that protects a connection, is given its meaning in libpq here, or refused.
//! Only the default differs: a database on another machine must prove its name over TLS.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use sqlx::ConnectOptions;
use sqlx::any::AnyConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};

use crate::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const STATEMENT_CACHE: &str = "statement-cache-capacity";

/// What sqlx reads as it stands, beside `options[NAME]`.
const PASSED_ON: [&str; 13] = [
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "application_name",
    "options",
    "sslcert",
    "ssl-cert",
    "sslkey",
    "ssl-key",
    STATEMENT_CACHE,
];

/// Each stands for a setting that the URL leaves out.
const VARIABLES: [(&str, &str); 11] = [
    ("PGSSLMODE", "sslmode"),
    ("PGREQUIRESSL", "requiressl"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGREQUIREPEER", "requirepeer"),
    ("PGTARGETSESSIONATTRS", "target_session_attrs"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
];

/// It is displayed without its user and password.
#[derive(Clone)]
pub struct PostgresUrl {
    pub(crate) options: AnyConnectOptions,
    pub(crate) connect_timeout: Duration,
    /// Whether verified TLS is required only because that is the default.
    pub(crate) verifies_unasked: bool,
    name: String,
}

impl FromStr for PostgresUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed = || {
            let form = "postgres://USER:PASSWORD@HOST/DATABASE, with any of @ : / ? # in the password as %XX";
            Error::Invalid(format!("the ledger's URL should look like {form}"))
        };
        let mut options = text.trim().parse::<AnyConnectOptions>().map_err(|_| malformed())?;
        let url = &mut options.database_url;
        let given = Vec::from_iter(url.query_pairs().into_owned());
        // An `@` elsewhere is that of a password which was not escaped, and whose end would be displayed.
        let has_stray_at = url.path().contains('@') || given.iter().any(|(name, _)| name.contains('@'));
        if !matches!(url.scheme(), "postgres" | "postgresql") || url.fragment().is_some() || has_stray_at {
            return Err(malformed());
        }

        let mut settings = Settings::default();
        for (variable, name) in VARIABLES {
            let value = std::env::var(variable).unwrap_or_default();
            if !value.is_empty() && !given.iter().any(|(own, _)| own == name) {
                settings.read(name, &value).map_err(|why| Error::Invalid(format!("{variable} {why}")))?;
            }
        }
        // sqlx reads this variable by itself, and would look for a file of that name.
        if settings.has_system_authorities {
            return Err(Error::Invalid(
                "PGSSLROOTCERT cannot be `system`; unset it, and give sslmode=verify-full".into(),
            ));
        }
        for (name, value) in &given {
            // A piece of a password that holds an `&` would be taken for a name.
            let is_name =
                !value.is_empty() && name.chars().all(|c| c.is_ascii_alphabetic() || "_-".contains(c));
            let shown = if is_name { format!("`{name:.40}`") } else { "a setting".to_owned() };
            settings.read(name, value).map_err(|why| Error::Invalid(format!("{shown} in the URL {why}")))?;
        }
        url.query_pairs_mut().clear().extend_pairs(&settings.passed_on);
        let parts = PgConnectOptions::from_url(url).map_err(|_| malformed())?;
        let verifies_unasked = settings.leaves_tls_open() && !is_on_this_machine(&parts);
        let ssl_mode = if verifies_unasked { "verify-full" } else { settings.ssl_mode()? };
        url.query_pairs_mut().append_pair("sslmode", ssl_mode);

        let database = parts.get_database().unwrap_or(parts.get_username());
        Ok(Self {
            name: format!("postgres://{}:{}/{database}", parts.get_host(), parts.get_port()),
            connect_timeout: settings.connect_timeout.unwrap_or(CONNECT_TIMEOUT),
            verifies_unasked,
            options: options.disable_statement_logging(),
        })
    }
}

fn is_on_this_machine(options: &PgConnectOptions) -> bool {
    let host = options.get_host();
    let is_socket = options.get_socket().is_some() || host.starts_with('/');
    let is_loopback =
        host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback());
    is_socket || is_loopback || host.eq_ignore_ascii_case("localhost")
}

impl PostgresUrl {
    /// Options under which nothing outlives a transaction, as a prepared statement would.
    pub(crate) fn without_sessions(&self) -> AnyConnectOptions {
        let mut options = self.options.clone();
        options.database_url.query_pairs_mut().append_pair(STATEMENT_CACHE, "0");
        options
    }
}

impl fmt::Display for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[derive(Default)]
struct Settings {
    passed_on: Vec<(String, String)>,
    ssl_mode: Option<PgSslMode>,
    /// What `ssl` or `requiressl` says.
    wants_tls: Option<bool>,
    has_own_authority: bool,
    has_system_authorities: bool,
    connect_timeout: Option<Duration>,
}

impl Settings {
    /// The error never quotes the value, which may be a secret.
    fn read(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        match (name, value.to_lowercase().as_str()) {
            ("sslmode" | "ssl-mode", mode) => {
                let modes = "takes disable, allow, prefer, require, verify-ca or verify-full";
                self.ssl_mode = Some(mode.parse().map_err(|_| modes)?);
            }
            ("ssl" | "requiressl", "true" | "1" | "require") => self.wants_tls = Some(true),
            ("ssl" | "requiressl", "false" | "0") => self.wants_tls = self.wants_tls.or(Some(false)),
            ("ssl" | "requiressl", _) => return Err("takes true or false; sslmode has the finer choices"),
            ("sslrootcert", "system") => self.has_system_authorities = true,
            ("sslrootcert" | "ssl-root-cert" | "ssl-ca", _) => {
                self.has_own_authority = true;
                self.pass_on(name, value);
            }
            ("channel_binding" | "gssencmode", "disable" | "prefer") | ("target_session_attrs", "any") => {}
            ("channel_binding" | "gssencmode", _) => {
                return Err("cannot be required, as Pavio does not support it; remove it, and give \
                            sslmode=verify-full, which also keeps out a machine in the middle");
            }
            ("connect_timeout", seconds) => {
                let seconds = seconds.parse::<u16>().ok().filter(|&seconds| seconds > 0);
                let seconds = seconds.ok_or("takes a whole number of seconds, from 1 to 65535")?;
                self.connect_timeout = Some(Duration::from_secs(seconds.into()));
            }
            ("pgbouncer", "true") => self.pass_on(STATEMENT_CACHE, "0"),
            _ if PASSED_ON.contains(&name) || name.starts_with("options[") && name.ends_with(']') => {
                self.pass_on(name, value);
            }
            _ => return Err("is not supported, and would have no effect; remove it"),
        }
        Ok(())
    }

    fn pass_on(&mut self, name: &str, value: &str) {
        self.passed_on.push((name.to_owned(), value.to_owned()));
    }

    fn leaves_tls_open(&self) -> bool {
        self.ssl_mode.is_none() && self.wants_tls != Some(false) && !self.has_system_authorities
    }

    fn ssl_mode(&self) -> Result<&'static str, Error> {
        use PgSslMode::{Allow, Disable, Prefer, Require, VerifyCa, VerifyFull};
        let conflict =
            |setting| Err(Error::Invalid(format!("{setting} asks for more than sslmode; remove one")));
        Ok(match (self.ssl_mode, self.wants_tls) {
            (None | Some(VerifyFull), _) if self.has_system_authorities => "verify-full",
            _ if self.has_system_authorities => return conflict("sslrootcert=system"),
            (Some(Disable | Allow | Prefer), Some(true)) => return conflict("ssl=true"),
            (Some(VerifyFull), _) => "verify-full",
            (Some(VerifyCa), _) => "verify-ca",
            // sqlx reads the file only in these two modes.
            (Some(Require), _) | (None, None | Some(true)) if self.has_own_authority => "verify-ca",
            (Some(Require), _) | (None, Some(true)) => "require",
            (Some(Disable), _) => "disable",
            // Under `allow`, sqlx would never try TLS.
            (None | Some(Allow | Prefer), _) => "prefer",
        })
    }
}
