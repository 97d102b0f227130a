//! Gives the system back the memory that large requests have freed. glibc would keep it, in each thread's arena.

use std::sync::Arc;
use std::time::Duration;

use super::App;

const PERIOD: Duration = Duration::from_secs(5);

/// Ordinary traffic causes no trim, since it would only have to fault the same pages in again.
pub async fn trim_after_large_requests(app: Arc<App>) {
    loop {
        tokio::time::sleep(PERIOD).await;
        // Not `||`: asking a pool also resets it.
        if app.memory.preparing.was_used() | app.memory.kept.was_used() {
            // SAFETY: it takes no pointer, and locks each arena while it works on it.
            #[allow(unsafe_code)]
            let _ = tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) }).await;
        }
    }
}
