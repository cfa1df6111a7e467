//! Lists the files that a `wheels` address offers, and reads them from a page of links.

use pep508_rs::PackageName;
use serde::{Deserialize, Serialize};

use super::github::GithubReleases;
use crate::host::Context;
use crate::model::{CacheKey, Cause, Error, RedactedUrl, Result, Sha256, pattern};

/// A link on a page, or an asset of a release.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListedFile {
    /// The URL, without the credentials and the query that a lock must not hold.
    pub url: String,
    pub size: Option<u64>,
    pub sha256: Option<Sha256>,
}

/// The files that an address offered when it was last read.
#[derive(Serialize, Deserialize)]
struct CachedLinks {
    /// The process that read them, and the time at which it started.
    command: String,
    files: Vec<ListedFile>,
}

/// Lists the files at `address`. If that is the root of a package index, they are those on the
/// page of the package `name`.
pub async fn list_files(
    context: &Context,
    address: &RedactedUrl,
    name: &PackageName,
) -> Result<Vec<ListedFile>> {
    let files = read_once(context, address).await?;
    if files.iter().any(|file| file.url.ends_with(".whl")) {
        return Ok(files);
    }
    let package_page = files
        .iter()
        .filter_map(|file| file.url.parse::<RedactedUrl>().ok())
        .find(|link| {
            link.expose_secret().origin() == address.expose_secret().origin()
                && link.file_name().parse().as_ref() == Ok(name)
        });
    match package_page {
        Some(page) => read_once(context, &page).await,
        None => Ok(files),
    }
}

/// Reads an address once for each command, however many stages and matrix entries ask for it.
/// With `--offline`, it returns what an earlier command read.
async fn read_once(context: &Context, address: &RedactedUrl) -> Result<Vec<ListedFile>> {
    let store = &context.store;
    let key = CacheKey::new("links to wheels", address.to_string());
    let command = format!("{} {}", std::process::id(), context.started);
    let _guard = store.lock_key(key).await?;
    if let Some(cached) = store.get_record::<CachedLinks>(key)
        && (cached.command == command || context.http.is_offline())
    {
        return Ok(cached.files);
    }
    let files = match GithubReleases::at(address) {
        Some(releases) => releases.assets(context).await?,
        None => read_page(context, address).await?,
    };
    let cached = CachedLinks { command, files };
    store.put_record(key, &cached)?;
    Ok(cached.files)
}

async fn read_page(context: &Context, address: &RedactedUrl) -> Result<Vec<ListedFile>> {
    let page = context
        .http
        .page(address, &[("accept", "text/html".into())])
        .await?;
    if !page.is_success() {
        return Err(Error::external(
            Cause::Network,
            format!("{address} answered {}", page.status),
            "check the address under `wheels`; to compile the package, write `from: source` instead",
        ));
    }
    Ok(parse_links(&page.text, &page.address))
}

/// Returns the links of an HTML page, without the files that PEP 592 marks as yanked.
fn parse_links(html: &str, page: &RedactedUrl) -> Vec<ListedFile> {
    let html = pattern!(r"(?s)<!--.*?-->").replace_all(html, "");
    // A quoted value may hold `>`, as in `data-requires-python=">=3.9"`.
    let tags = pattern!(r#"(?i)<(a|base)\s((?:"[^"]*"|'[^']*'|[^'">])*)>"#);
    let attribute = pattern!(r#"([\w-]+)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+)))?"#);
    let mut base = page.expose_secret().clone();
    let mut files = Vec::new();
    for tag in tags.groups(&html) {
        let attributes = Vec::from_iter(attribute.groups(tag[1]));
        let find = |name: &str| {
            attributes
                .iter()
                .find(|it| it[0].eq_ignore_ascii_case(name))
        };
        let href = find("href").and_then(|href| href.get(1));
        let Some(link) = href.and_then(|href| base.join(&unescape(href)).ok()) else {
            continue;
        };
        if tag[0].eq_ignore_ascii_case("base") {
            base = link;
        } else if let (None, Ok(address)) =
            (find("data-yanked"), link.as_str().parse::<RedactedUrl>())
        {
            let hash = link.fragment().and_then(|it| it.strip_prefix("sha256="));
            files.push(ListedFile {
                url: address.to_string(),
                size: None,
                sha256: hash.and_then(|hash| hash.to_lowercase().parse().ok()),
            });
        }
    }
    files
}

/// Replaces the character references that HTML templates write in the URL of a wheel.
fn unescape(href: &str) -> String {
    let href = pattern!(r"(?i)&#(?:43|x2b);|&plus;").replace_all(href, "+");
    let href = pattern!(r"(?i)&#(?:47|x2f);").replace_all(&href, "/");
    let href = pattern!(r"(?i)&#(?:61|x3d);").replace_all(&href, "=");
    href.replace("&amp;", "&")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_found_however_a_page_writes_them() {
        let hash = Sha256::of("a");
        let html = format!(
            r#"<A data-requires-python=">=3.9" HREF="../cu128/a%2Bb.whl#sha256={hash}">a</A>
            <a title='href="no.whl"' href='/c&#43;d.whl?token=secret'>c</a>
            <a href="yanked.whl" data-yanked>y</a> <!-- <a href="old.whl">o</a> -->
            <a name="top"></a> <a href="file:///e.whl">e</a> <abbr href="no.whl">
            <base href="https://me:secret@files.test/x/"><a
              href=f.whl>f</a>"#
        );
        let page = RedactedUrl::from_trusted("https://wheels.test/whl/torch/index.html");
        let files = parse_links(&html, &page);
        assert_eq!(
            Vec::from_iter(files.iter().map(|file| (file.url.as_str(), file.sha256))),
            [
                ("https://wheels.test/whl/cu128/a%2Bb.whl", Some(hash)),
                ("https://wheels.test/c+d.whl", None),
                ("https://files.test/x/f.whl", None),
            ]
        );
    }
}
