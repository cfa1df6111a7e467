//! Makes the layers of one task.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use futures::future::try_join_all;
use indicatif::ProgressBar;

use super::bench::{Bench, Cut, Dating, Made, terminated, unreadable};
use super::chain::Chain;
use super::config;
use super::deb::DebInput;
use super::placing::{self, Exceptions};
use super::task::{STEP_MOUNT, Script, Task, Work};
use super::tree::{Access, Tree};
use super::unpack::{Unpack, Unpacked, Unpacker, blame};
use super::wheel::WheelGroup;
use crate::build::job::Job;
use crate::build::loader::PendingLoad;
use crate::build::secrets::{Secrets, proxy_passwords};
use crate::build::{Order, bootstrap, proxies};
use crate::formats::tar_entries::{self, EPOCH, Member};
use crate::host::docker::{Network, Setting};
use crate::host::store::blocking;
use crate::model::{Blob, CacheKey, Result};
use crate::plan::dockerfile::stored::MOUNT;
use crate::plan::dockerfile::syntax::is_plain_script;
use crate::plan::dockerfile::{Content, Input};
use crate::plan::layers::{Asset, BUILD_VARIABLE, DuplicateLibraries};

pub struct Installer<'a, 'b> {
    pub order: &'b Order<'a>,
    pub chain: &'b mut Chain<'a>,
    pub unpacker: &'b mut Unpacker,
    pub task: &'b Task,
    /// The load of this task's large packages.
    pub begun: Option<PendingLoad>,
    pub spinner: ProgressBar,
}

impl<'a> Installer<'a, '_> {
    pub async fn make(mut self) -> Result<Made> {
        let (terminal, Task { title, work, script, .. }) = (&self.order.context.terminal, self.task);
        if !matches!(work, Work::Files(_)) {
            terminal.status("Building", title);
        }
        let made = match work {
            Work::Bootstrap(debs) => self.bootstrap(debs).await?,
            Work::Packages(debs) => self.packages(debs.clone()).await?,
            Work::Wheels(groups, twins) => self.wheels(groups.clone(), twins.as_ref()).await?,
            Work::Files(assets) => self.files(assets).await?,
            Work::Copy | Work::CopyFrom => {
                self.fetched().await?;
                self.script(&[], script, Some(STEP_MOUNT), Network::None).await?
            }
            Work::Run { .. } => {
                self.wait_for_slot().await;
                let made = self.script(&[], script, None, self.order.network()).await?;
                let (secrets, store) = (self.secrets()?, self.order.context.store.clone());
                let (written, title) =
                    (if secrets.is_empty() { Vec::new() } else { made.layers.clone() }, title.clone());
                blocking(move || written.iter().try_for_each(|layer| secrets.refuse_in(&store, layer, &title))).await?;
                made
            }
        };
        self.chain.put_record(self.task, &made).map(|()| made)
    }

    /// On a base that is only seconds old, the earlier steps' files may still lie in the future.
    async fn wait_for_slot(&self) {
        // A longer wait would be for a clock that is wrong.
        const LONGEST: Duration = Duration::from_secs(120);
        let Some(slot) = self.task.slot else { return };
        let start = SystemTime::UNIX_EPOCH + Duration::from_secs(slot.time);
        if let Some(wait) = start.duration_since(SystemTime::now()).ok().filter(|wait| *wait <= LONGEST) {
            tokio::time::sleep(wait).await;
        }
    }

    async fn bootstrap(&mut self, debs: &[DebInput]) -> Result<Made> {
        let (store, jobs) =
            (self.order.context.store.clone(), debs.iter().map(|deb| self.unpacker.start(Unpack::Deb(deb.clone()))));
        let unpacked = try_join_all(jobs).await?;
        let script = with_rests(&self.task.script, debs, &unpacked);
        let layout = blocking(move || {
            let mut layer = store.writer()?;
            bootstrap::lay_out(&mut layer, "", &store, unpacked.iter().filter_map(|deb| deb.rest))?;
            blame(tar_entries::end(&mut layer), &store, "the base").and_then(|()| layer.finish())
        });
        let mut bench = self.open(&[layout.await?], &script, Some(MOUNT), Network::None).await?;
        self.run(&bench, &script, Network::None).await?;
        bench.before = Tree::default();
        self.close(bench, Cut::Whole).await
    }

    async fn packages(&mut self, mut debs: Vec<DebInput>) -> Result<Made> {
        let below = match debs.iter().any(|deb| deb.placing.is_some()) {
            true => self.tree().await?,
            false => Tree::default(),
        };
        self.fetched().await?;
        loop {
            let (unpacked, layers) = self.stack(debs.iter().cloned().map(Unpack::Deb).collect()).await?;
            let mut misplaced = placing::clashes(&unpacked, &below);
            if misplaced.is_empty() {
                let mut script = with_rests(&self.task.script, &debs, &unpacked);
                placing::announce(&mut script, &unpacked);
                placing::mend_folders(&mut script, &unpacked, &below);
                let bench = self.open(&layers, &script, Some(MOUNT), Network::None).await?;
                let ran = self.run(&bench, &script, Network::None).await;
                if !layers.is_empty() {
                    misplaced = Exceptions::read(&bench.shop).await?.affected(&unpacked);
                }
                if misplaced.is_empty() {
                    ran?;
                    return Ok(self.close(bench, Cut::StateApart).await?.above(layers));
                }
            }
            // dpkg would not have put these files just there, so it gets the whole of their packages.
            misplaced.into_iter().for_each(|position| debs[position].placing = None);
        }
    }

    async fn wheels(&mut self, mut groups: Vec<WheelGroup>, twins: Option<&DuplicateLibraries>) -> Result<Made> {
        let below = self.tree().await?;
        if !groups.iter().any(|group| placing::has_any_of(&below, group)) {
            if let Some(twins) = twins {
                self.link_twins(&mut groups, twins).await?;
            }
            let site = groups.first().map(WheelGroup::site_packages).unwrap_or_default();
            let (unpacked, layers) = self.stack(groups.into_iter().map(Unpack::Wheels).collect()).await?;
            if placing::all_fit(&unpacked, &below) {
                let mut script = placing::compiling(&unpacked, &site);
                placing::mend_folders(&mut script, &unpacked, &below);
                return Ok(self.script(&layers, &script, Some(MOUNT), Network::None).await?.above(layers));
            }
        }
        self.packages(Vec::new()).await
    }

    /// Finds the wheels' libraries that the image has already.
    async fn link_twins(&mut self, groups: &mut [WheelGroup], twins: &DuplicateLibraries) -> Result<()> {
        self.fetched().await?;
        let context = self.order.context;
        let (store, listed) = (context.store.clone(), groups.to_vec());
        let libraries =
            blocking(move || listed.iter().map(|group| group.libraries(&store)).collect::<Result<Vec<_>>>()).await?;
        let places = |path: &str| {
            Vec::from_iter(
                twins
                    .folders
                    .iter()
                    .map(|folder| format!("{folder}/{}", DuplicateLibraries::library(path).unwrap_or_default())),
            )
        };
        let pairs = libraries
            .iter()
            .flatten()
            .flat_map(|(path, blob)| places(path).into_iter().flat_map(|place| [blob.size.to_string(), place]));
        let hash = r#"xargs -0 -r -n 2 -P "$(nproc)" sh -c '[ "$(stat -Lc %s "$1" 2>&1)" != "$0" ] || sha256sum "$1"'"#;
        let shop = context.engine().await?.workshop(&self.chain.image(&[]).await?, None, Network::None).await?;
        let found = shop
            .pipe(terminated(pairs), hash, |output: &mut dyn Read| io::read_to_string(output).map_err(unreadable))
            .await?;
        self.chain.leaving.push(shop.dismiss());
        let found: HashSet<_> = found.lines().collect();
        for (group, libraries) in groups.iter_mut().zip(libraries) {
            let twin = |(path, blob): (String, Blob)| {
                let place =
                    places(&path).into_iter().find(|place| found.contains(&*format!("{}  {place}", blob.sha256)))?;
                Some((path, place))
            };
            group.links = libraries.into_iter().filter_map(twin).collect();
        }
        Ok(())
    }

    async fn files(&mut self, assets: &[Asset]) -> Result<Made> {
        let store = &self.order.context.store;
        let mut members = BTreeMap::new();
        for Asset { path, content, executable } in assets {
            let path = path.trim_start_matches('/').as_bytes();
            members.insert(path, (Member::file(path, content.len() as u64, *executable), content.as_str()));
        }
        let folders = Vec::from_iter(BTreeSet::from_iter(members.keys().flat_map(|path| tar_entries::folders(path))));
        for (path, access) in folders.iter().zip(self.accesses(&folders).await?) {
            let Access { mode, owner, group } = access.unwrap_or(Access { mode: 0o755, owner: 0, group: 0 });
            let mut folder = Member::folder(*path, mode);
            folder.header.set_uid(owner.into());
            folder.header.set_gid(group.into());
            members.insert(path, (folder, ""));
        }
        let mut layer = store.writer()?;
        let written = members.values().try_for_each(|(member, text)| member.write(&mut layer, text.as_bytes()));
        blame(written.and_then(|()| tar_entries::end(&mut layer)), store, "cudabox's own files")?;
        self.chain.tree = None;
        Ok(Made::default().above(vec![layer.finish()?]))
    }

    /// What the layers so far give these folders, which a layer that writes into them must repeat.
    ///
    /// It is kept, so that a change to the recipe's record alone starts no container.
    async fn accesses(&mut self, folders: &[&[u8]]) -> Result<Vec<Option<Access>>> {
        let store = &self.order.context.store;
        let key = CacheKey::new("access to folders", (&folders, self.chain.diff_ids()));
        if let Some(kept) = store.get_record(key) {
            return Ok(kept);
        }
        let tree = self.tree().await?;
        let found = Vec::from_iter(folders.iter().map(|folder| tree.folder(folder)));
        store.put_record(key, &found).map(|()| found)
    }

    /// Waits for the packages, and has the engine load their layers while later ones are still unpacking.
    async fn stack(&mut self, unpacks: Vec<Unpack>) -> Result<(Vec<Arc<Unpacked>>, Vec<Blob>)> {
        let jobs: Vec<_> = unpacks.into_iter().map(|unpack| self.unpacker.start(unpack)).collect();
        self.chain.loader.begun = self.begun.take();
        let (mut unpacked, mut layers) = (Vec::new(), Vec::new());
        for job in jobs {
            if !layers.is_empty() && tokio::task::unconstrained(job.clone()).now_or_never().is_none() {
                self.chain.image(&layers).await?;
            }
            let done = job.await?;
            layers.extend(done.payload.as_ref().map(|payload| payload.layer));
            unpacked.push(done);
        }
        Ok((unpacked, layers))
    }

    /// Waits for the downloads that are given to the script as they are.
    async fn fetched(&self) -> Result<()> {
        let is_unpacked = |input: &&Input| input.path.starts_with("debs/");
        for input in self.task.script.inputs.iter().filter(|input| !is_unpacked(input)) {
            if let Content::Stored(blob) = &input.content {
                self.unpacker.fetching.one(blob).await?;
            }
        }
        Ok(())
    }

    async fn tree(&mut self) -> Result<Tree> {
        match self.chain.tree.take() {
            Some(tree) => Ok(tree),
            None => {
                let Bench { shop, before, .. } = self.open(&[], &Script::default(), None, Network::None).await?;
                self.chain.leaving.push(shop.dismiss());
                Ok(before)
            }
        }
    }

    async fn script(
        &mut self,
        on: &[Blob],
        script: &Script,
        volume: Option<&'static str>,
        network: Network,
    ) -> Result<Made> {
        let bench = self.open(on, script, volume, network).await?;
        self.run(&bench, script, network).await?;
        self.close(bench, Cut::Whole).await
    }

    async fn open(
        &mut self,
        on: &[Blob],
        script: &Script,
        volume: Option<&'static str>,
        network: Network,
    ) -> Result<Bench<'a>> {
        let image = self.chain.image(on).await?;
        let ledger = self.task.is_run().then_some(&self.chain.ledger);
        Bench::open(self.order.context, image, volume, script, network, ledger).await
    }

    async fn run(&self, bench: &Bench<'_>, script: &Script, network: Network) -> Result<()> {
        let text = match self.task.work {
            Work::Run { .. } | Work::Copy | Work::CopyFrom => script.commands.join("\n"),
            _ => script.commands.join(" && ").replace('\n', " "),
        };
        // Python then checks its caches by hash, not by a time that the layer will not keep, and orders sets alike.
        let steady = [
            ("SOURCE_DATE_EPOCH", EPOCH.to_string()),
            ("PYTHONHASHSEED", "0".into()),
            ("DEBIAN_FRONTEND", "noninteractive".into()),
            (BUILD_VARIABLE, "1".into()),
        ];
        let own = steady.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(proxies(network));
        let env = own
            .map(|(name, value)| format!("{name}={value}"))
            .chain(config::environment(&self.chain.settings, &script.variables));
        let (folder, is_strict) = match &self.task.work {
            Work::Run { folder, .. } => (folder.clone(), !is_plain_script(&text)),
            _ => (None, true),
        };
        let (setting, secrets) = (Setting { env: env.collect(), folder, is_strict }, &self.secrets()?);
        let job = Job {
            title: &self.task.title,
            script: &text,
            setting,
            secrets,
            spinner: &self.spinner,
            shell_on_failure: self.order.options.shell_on_failure,
        };
        job.run(self.order.context, &bench.shop).await
    }

    fn secrets(&self) -> Result<Secrets> {
        Ok(Secrets::read(&self.order.options.secrets, self.task.secrets())?.with(proxy_passwords()))
    }

    async fn close(&mut self, bench: Bench<'a>, cut: Cut) -> Result<Made> {
        let dating = |(source, slot)| Dating { ledger: &self.chain.ledger, source, slot };
        let (made, tree) = bench.harvest(cut, self.task.source.as_ref().zip(self.task.slot).map(dating)).await?;
        self.chain.leaving.push(bench.shop.dismiss());
        self.chain.tree = Some(tree);
        Ok(made)
    }
}

/// The script, given what is left of each deb in place of the deb.
fn with_rests(script: &Script, debs: &[DebInput], unpacked: &[Arc<Unpacked>]) -> Script {
    let rests: HashMap<_, _> = debs.iter().zip(unpacked).filter_map(|(deb, it)| Some((deb.blob, it.rest?))).collect();
    let mut script = script.clone();
    for input in &mut script.inputs {
        if let Content::Stored(blob) = &mut input.content {
            *blob = *rests.get(blob).unwrap_or(blob);
        }
    }
    script
}
