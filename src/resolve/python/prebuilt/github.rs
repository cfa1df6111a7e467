//! Lists the assets of a repository's releases through GitHub's REST API. The web page of a release
//! loads its assets with a script, so it has no links to read.

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::links::ListedFile;
use crate::host::Context;
use crate::host::store::WebPage;
use crate::model::{Cause, Error, Finding, RedactedUrl, Result, pattern};

/// A release may have hundreds of assets, and GitHub times out on a page that is too large.
const RELEASES_PER_PAGE: usize = 50;
const MAX_PAGES: usize = 20;
/// The variables that may hold a token, in the order in which GitHub's own client reads them.
const TOKEN_VARIABLES: [&str; 2] = ["GH_TOKEN", "GITHUB_TOKEN"];

/// One release of a repository on GitHub, or all of them.
#[derive(Debug, PartialEq)]
pub struct GithubReleases {
    /// The repository, as `OWNER/NAME`.
    repository: String,
    /// The API's path for one release, which is `latest` or `tags/TAG`.
    release: Option<String>,
}

#[derive(Deserialize)]
struct GithubRelease {
    #[serde(default)]
    draft: bool,
    assets: Vec<GithubAsset>,
}

#[derive(Deserialize)]
struct GithubAsset {
    browser_download_url: String,
    state: String,
    size: u64,
    /// The hash, as `sha256:HEX`. Assets from before June 2025 have none.
    digest: Option<String>,
}

impl GithubReleases {
    /// Recognises the address of a repository, of its releases or of one release.
    pub fn at(address: &RedactedUrl) -> Option<Self> {
        if !matches!(
            address.expose_secret().host_str()?,
            "github.com" | "www.github.com"
        ) {
            return None;
        }
        let path = address.last_segments(usize::MAX);
        let segments = Vec::from_iter(path.split('/').filter(|segment| !segment.is_empty()));
        let [owner, name, rest @ ..] = &segments[..] else {
            return None;
        };
        let release = match rest {
            [] | ["releases"] | ["releases", "download"] => None,
            ["releases", "latest", ..] => Some("latest".into()),
            ["releases", "tag" | "download" | "expanded_assets", tag @ ..]
            | ["releases", tag @ ..] => Some(format!("tags/{}", tag.join("/"))),
            _ => return None,
        };
        Some(Self {
            repository: format!("{owner}/{}", name.trim_end_matches(".git")),
            release,
        })
    }

    /// Lists the assets, newest release first.
    pub async fn assets(&self, context: &Context) -> Result<Vec<ListedFile>> {
        let api = &context.settings.github_api;
        let all = api.join(&format!("repos/{}/releases", self.repository));
        if let Some(release) = &self.release {
            let page = self.get(context, &all.join(release)).await?;
            return Ok(files_of([parse(&page)?]));
        }

        let mut files = Vec::new();
        let mut next = all.resolve_link(&format!("?per_page={RELEASES_PER_PAGE}"));
        for _ in 0..MAX_PAGES {
            let Some(address) = next.take() else { break };
            let page = self.get(context, &address).await?;
            files.extend(files_of(parse::<Vec<_>>(&page)?));
            // Only the query is taken from the link, so that the token goes to no other server.
            let link = page.header("link").unwrap_or_default();
            let query = pattern!(r#"<[^>?]*(\?[^>]*)>\s*;\s*rel="next""#).value(link);
            next = query.and_then(|query| all.resolve_link(query));
        }
        if next.is_some() {
            let message = format!(
                "only the newest {} releases of {} are searched for wheels",
                MAX_PAGES * RELEASES_PER_PAGE,
                self.repository
            );
            let note = Finding::note(Cause::HeldBack, message);
            (context.terminal).emit(note.with_fix("to use an older release, give its own address"));
        }
        Ok(files)
    }

    async fn get(&self, context: &Context, address: &RedactedUrl) -> Result<WebPage> {
        let token = TOKEN_VARIABLES.into_iter().find_map(|variable| {
            let token = std::env::var(variable).ok()?.trim().to_owned();
            (!token.is_empty()).then_some((variable, token))
        });
        let mut headers = vec![
            ("accept", "application/vnd.github+json".into()),
            ("x-github-api-version", "2022-11-28".into()),
        ];
        headers
            .extend((token.iter()).map(|(_, token)| ("authorization", format!("Bearer {token}"))));
        let page = context.http.page(address, &headers).await?;
        if page.is_success() {
            return Ok(page);
        }
        Err(self.refusal(&page, token.map(|(variable, _)| variable)))
    }

    fn refusal(&self, page: &WebPage, token_variable: Option<&str>) -> Error {
        let is_used_up = page.header("x-ratelimit-remaining") == Some("0");
        let is_limited = is_used_up || page.header("retry-after").is_some();
        let (problem, fix) = match (page.status.as_u16(), token_variable) {
            (status @ (403 | 429), _) if is_limited || status == 429 => {
                let reset = (page.header("x-ratelimit-reset").filter(|_| is_used_up))
                    .and_then(|seconds| Timestamp::from_second(seconds.parse().ok()?).ok());
                let mut fix = reset.map_or("try again later".into(), |time| {
                    format!("try again after {}", time.strftime("%H:%M:%S UTC"))
                });
                if token_variable.is_none() {
                    fix += ", or set GITHUB_TOKEN for a higher limit";
                }
                ("GitHub's rate limit is used up".into(), fix)
            }
            (401, Some(variable)) => (
                format!("GitHub refuses the token in {variable}"),
                "renew the token or unset it; a public repository needs none".into(),
            ),
            (404, _) => (
                "GitHub has no such repository or release".into(),
                "check the address under `wheels`; the repository must be public".into(),
            ),
            _ => (
                format!("{} answered {}", page.address, page.status),
                "try again later, or check CUDABOX_GITHUB_API".into(),
            ),
        };
        let message = format!("cannot list the releases of {}: {problem}", self.repository);
        Error::external(Cause::Network, message, fix)
    }
}

fn parse<T: DeserializeOwned>(page: &WebPage) -> Result<T> {
    serde_json::from_str(&page.text).map_err(|error| {
        Error::external(
            Cause::Network,
            format!(
                "{} did not answer with GitHub's releases: {error}",
                page.address
            ),
            "log in to the network or the proxy, or check CUDABOX_GITHUB_API",
        )
    })
}

/// Returns the assets that anyone can download.
fn files_of(releases: impl IntoIterator<Item = GithubRelease>) -> Vec<ListedFile> {
    let published = releases.into_iter().filter(|release| !release.draft);
    let assets = published.flat_map(|release| release.assets);
    let to_file = |asset: GithubAsset| {
        Some(ListedFile {
            url: asset
                .browser_download_url
                .parse::<RedactedUrl>()
                .ok()?
                .to_string(),
            size: Some(asset.size),
            sha256: (asset.digest).and_then(|digest| digest.strip_prefix("sha256:")?.parse().ok()),
        })
    };
    assets
        .filter(|asset| asset.state == "uploaded")
        .filter_map(to_file)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_addresses_that_people_copy_are_recognised() {
        for (url, expected) in [
            ("github.com/a/b", Some("a/b")),
            ("www.github.com/a/b.git", Some("a/b")),
            ("github.com/a/b/releases/", Some("a/b")),
            ("github.com/a/b/releases/latest", Some("a/b latest")),
            (
                "github.com/a/b/releases/tag/v1%2Bcu12#assets",
                Some("a/b tags/v1+cu12"),
            ),
            (
                "github.com/a/b/releases/download/ops/v1/",
                Some("a/b tags/ops/v1"),
            ),
            (
                "github.com/a/b/releases/expanded_assets/v1",
                Some("a/b tags/v1"),
            ),
            ("github.com/a/b/releases/v1", Some("a/b tags/v1")),
            ("github.com/a/b/blob/main/wheels.md", None),
            ("a.github.io/b/releases", None),
        ] {
            let found = GithubReleases::at(&RedactedUrl::from_trusted(&format!("https://{url}")));
            let found =
                found.map(|it| format!("{} {}", it.repository, it.release.unwrap_or_default()));
            assert_eq!(found.as_deref().map(str::trim), expected, "{url}");
        }
    }
}
