//! Runs one shell script of an image build in a container, prints its output and reports its
//! failure.

use indicatif::ProgressBar;
use tokio::sync::Mutex;

use super::secrets::Secrets;
use crate::host::docker::{BuildContainer, ExecOptions, step_failure};
use crate::host::{Context, interactive};
use crate::model::{OutputTail, Result};

/// A script, and the settings for running it.
pub struct ScriptRun<'a> {
    /// The name of the build step that the script performs, for error messages.
    pub title: &'a str,
    pub script: &'a str,
    pub exec_options: ExecOptions,
    /// The secrets to mount while the script runs, and to redact from its output.
    pub secrets: &'a Secrets,
    /// The step's spinner, which is cleared before a shell opens so that it does not draw over it.
    pub spinner: &'a ProgressBar,
    /// Whether to open an interactive shell in the container if the script fails.
    pub shell_on_failure: bool,
}

impl ScriptRun<'_> {
    pub async fn run(self, context: &Context, container: &BuildContainer<'_>) -> Result<()> {
        /// Allows one interactive shell at a time, because parallel builds may fail at once.
        static SHELL_LOCK: Mutex<()> = Mutex::const_new(());
        let terminal = &context.terminal;
        let mut output_tail = OutputTail::default();
        self.secrets.mount(container).await?;
        let print = |output: &[u8]| {
            let text = self.secrets.redact(output);
            terminal.print_if_verbose(&text);
            output_tail.push(text.as_bytes());
        };
        let status = container
            .run(self.script, &self.exec_options, print)
            .await?;
        tracing::debug!(status, "ran the script of {}", self.title);
        if status == 0 {
            return self.secrets.unmount(container).await;
        }
        let failure = step_failure(
            self.title,
            self.script,
            &status.to_string(),
            &output_tail.text(),
        );
        if self.shell_on_failure {
            let _guard = SHELL_LOCK.lock().await;
            self.spinner.finish_and_clear();
            terminal.emit((*failure.finding).clone());
            terminal.status(
                "Opening",
                "a shell where it failed; changes made there are discarded, \
                 and `exit` ends the build",
            );
            interactive::attach_debug_shell(container, &self.exec_options, terminal).await?;
        }
        Err(failure)
    }
}
