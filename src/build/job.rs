//! One script in a build's container: what it prints, and what happens when it fails.

use indicatif::ProgressBar;
use tokio::sync::Mutex;

use super::secrets::Secrets;
use crate::host::Context;
use crate::host::docker::{BuildContainer, Setting, step_failure};
use crate::model::{Result, Tail};

pub struct Job<'a> {
    pub title: &'a str,
    pub script: &'a str,
    pub setting: Setting,
    pub secrets: &'a Secrets,
    /// It would draw over a shell.
    pub spinner: &'a ProgressBar,
    pub shell_on_failure: bool,
}

impl Job<'_> {
    pub async fn run(self, context: &Context, shop: &BuildContainer<'_>) -> Result<()> {
        /// The entries of a matrix may fail together, and there is one keyboard.
        static KEYBOARD: Mutex<()> = Mutex::const_new(());
        let (terminal, mut tail) = (&context.terminal, Tail::default());
        self.secrets.lend(shop).await?;
        let print = |output: &[u8]| {
            let text = self.secrets.hide(output);
            terminal.detail(&text);
            tail.push(text.as_bytes());
        };
        let status = shop.run(self.script, &self.setting, print).await?;
        if status == 0 {
            return self.secrets.take_back(shop).await;
        }
        let failure = step_failure(self.title, self.script, &status.to_string(), &tail.text());
        if self.shell_on_failure {
            let _turn = KEYBOARD.lock().await;
            self.spinner.finish_and_clear();
            terminal.emit((*failure.finding).clone());
            terminal
                .status("Opening", "a shell where it failed; nothing done there is kept, and `exit` ends the build");
            crate::host::interactive::visit(shop, &self.setting, terminal).await?;
        }
        Err(failure)
    }
}
