//! The server's certificate, which follows its files.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{Error, InconsistentKeys, ServerConfig};

const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Certificate {
    chain_file: PathBuf,
    key_file: PathBuf,
    current: RwLock<Arc<CertifiedKey>>,
}

impl Certificate {
    /// Both files are PEM.
    pub fn load(chain_file: PathBuf, key_file: PathBuf) -> Result<Arc<Self>, String> {
        let current = RwLock::new(read(&chain_file, &key_file)?.into());
        Ok(Arc::new(Self { chain_file, key_file, current }))
    }

    pub(super) fn acceptor(self: Arc<Self>) -> TlsAcceptor {
        let versions = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions();
        let config = versions.expect("the provider has them").with_no_client_auth().with_cert_resolver(self);
        Arc::new(config).into()
    }

    /// A renewal writes one file before the other, so a pair that does not work leaves the last one in use.
    pub(super) async fn follow(self: Arc<Self>) {
        let mut last_fault = None;
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let this = self.clone();
            let fault = tokio::task::spawn_blocking(move || this.reload().err()).await.unwrap_or_default();
            if let Some(fault) = fault.as_ref().filter(|_| fault != last_fault) {
                tracing::warn!("{fault}; the last certificate stays in use");
            }
            last_fault = fault;
        }
    }

    fn reload(&self) -> Result<(), String> {
        let latest = read(&self.chain_file, &self.key_file)?;
        let mut current = self.current.write().unwrap_or_else(PoisonError::into_inner);
        if current.cert != latest.cert {
            *current = latest.into();
            tracing::info!("loaded a new certificate from {}", self.chain_file.display());
        }
        Ok(())
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.current.read().unwrap_or_else(PoisonError::into_inner).clone())
    }
}

fn read(chain_file: &Path, key_file: &Path) -> Result<CertifiedKey, String> {
    let in_chain = |cause: &dyn Display| format!("--tls-cert {}: {cause}", chain_file.display());
    let in_key = |cause: &dyn Display| format!("--tls-key {}: {cause}", key_file.display());
    let text = |file| fs::read_to_string(file).map(|text| text.replace('\u{feff}', ""));

    let chain_text = text(chain_file).map_err(|error| in_chain(&error))?;
    let chain = CertificateDer::pem_slice_iter(chain_text.as_bytes()).collect::<Result<Vec<_>, _>>();
    let chain = chain
        .ok()
        .filter(|chain| !chain.is_empty())
        .ok_or_else(|| in_chain(&"it holds no certificate in PEM"))?;
    let key = PrivateKeyDer::from_pem_slice(text(key_file).map_err(|error| in_key(&error))?.as_bytes())
        .map_err(|_| in_key(&"it holds no private key in PEM, or the key has a password"))?;
    CertifiedKey::from_der(chain, key, &default_provider()).map_err(|error| match error {
        Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => {
            in_key(&"it is not the key of the first certificate")
        }
        Error::InvalidCertificate(_) => in_chain(&error),
        _ => in_key(&error),
    })
}
