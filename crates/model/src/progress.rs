//! Progress bars.

use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

/// So that bars of several threads each keep a line.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A bar of bytes on standard error, or one line of the log if that is no terminal.
pub(crate) fn progress_bar(label: String, num_bytes: u64) -> ProgressBar {
    if BARS.is_hidden() {
        tracing::info!("{label}");
    }
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
    let bar = BARS.add(ProgressBar::new(num_bytes)).with_style(style.expect("the template is valid"));
    bar.with_message(label).with_finish(ProgressFinish::AndClear)
}
