//! Which files there are, and which of them a name means in a locale.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fs, io};

use crate::common::text;

const MAX_FILE_BYTES: usize = 4 * 1024 * 1024;
const MAX_FILES: usize = 10_000;
/// Enough for `de/partials/shop/footer.html`.
const MAX_FOLDER_DEPTH: usize = 3;
const PART_EXTENSIONS: [&str; 3] = ["subject", "txt", "html"];

/// A file as it was read.
pub(super) struct RawFile {
    pub name: String,
    pub text: io::Result<String>,
}

pub(super) struct TemplateFile {
    /// Its path from the top folder, as its author spells it.
    pub name: String,
    /// Why it cannot be used.
    pub problem: Option<String>,
    is_blank: bool,
}

/// The bodies of a template. They come from one folder, so that they are in one language.
pub(super) struct Body<'f> {
    pub text: Option<&'f TemplateFile>,
    pub html: Option<&'f TemplateFile>,
}

/// Every file, by its [`key`].
pub(super) struct Files(BTreeMap<String, TemplateFile>);

impl Files {
    /// `compile` gets each file's name and text, and says what is wrong with it.
    pub fn new(
        sources: Vec<RawFile>,
        mut compile: impl FnMut(&str, &str) -> Result<(), String>,
    ) -> Self {
        let mut files = BTreeMap::<String, TemplateFile>::new();
        for RawFile { name, text } in sources {
            let is_blank = text.as_ref().is_ok_and(|text| text.trim().is_empty());
            let problem = match text {
                Ok(text) => compile(&name, &text).err(),
                Err(error) => Some(format!("{name}: {error}")),
            };
            match files.entry(key(&name)) {
                Entry::Vacant(entry) => {
                    entry.insert(TemplateFile { name, problem, is_blank });
                }
                Entry::Occupied(mut entry) => {
                    let twin = entry.get_mut();
                    twin.problem =
                        Some(format!("{} and {name} mean the same; keep one", twin.name));
                    twin.is_blank = false;
                }
            }
        }
        Self(files)
    }

    pub fn all(&self) -> impl Iterator<Item = &TemplateFile> {
        self.0.values()
    }

    /// The files that can be the subject or a body of a template. Any other file, such as a logo,
    /// matters only if one of these includes it.
    pub fn parts(&self) -> impl Iterator<Item = &TemplateFile> {
        let is_part = |key: &str| {
            let extension = key.rsplit_once('.').map_or("", |(_, extension)| extension);
            PART_EXTENSIONS.contains(&extension) && key.matches('/').count() <= 1
        };
        self.0.iter().filter(move |(key, _)| is_part(key)).map(|(_, file)| file)
    }

    /// The folders in the top one, each of which may be a locale's.
    pub fn folders(&self) -> BTreeSet<&str> {
        self.0.keys().filter_map(|key| Some(key.split_once('/')?.0)).collect()
    }

    pub fn subject(&self, template: &str, locale: Option<&str>) -> Option<&TemplateFile> {
        prefixes(locale).iter().find_map(|prefix| self.part(prefix, template, "subject"))
    }

    pub fn body(&self, template: &str, locale: Option<&str>) -> Option<Body<'_>> {
        prefixes(locale).iter().find_map(|prefix| {
            let text = self.part(prefix, template, "txt");
            let html = self.part(prefix, template, "html");
            (text.is_some() || html.is_some()).then_some(Body { text, html })
        })
    }

    /// The file that `referrer` means when it includes, extends or imports `name`.
    ///
    /// `de/layout.html` that extends `layout.html` means the more general one, and not itself.
    pub fn resolve(
        &self,
        name: &str,
        referrer: &str,
        locale: Option<&str>,
    ) -> Option<&TemplateFile> {
        let name = name.trim_start_matches("./");
        let candidates: Vec<&TemplateFile> = prefixes(locale)
            .iter()
            .filter_map(|prefix| self.0.get(&key(&format!("{prefix}{name}"))))
            .collect();
        match candidates.iter().position(|file| file.name == referrer) {
            Some(own) => candidates.get(own + 1).or(candidates.get(own)).copied(),
            None => candidates.first().copied(),
        }
    }

    fn part(&self, prefix: &str, template: &str, extension: &str) -> Option<&TemplateFile> {
        self.0.get(&format!("{prefix}{template}.{extension}")).filter(|file| !file.is_blank)
    }
}

/// Where to look, in order. For `de_CH` that is `de-ch/`, `de/` and the top folder.
fn prefixes(locale: Option<&str>) -> Vec<String> {
    let locale = locale.map(plain_locale);
    let ever_shorter =
        std::iter::successors(locale.as_deref(), |locale| Some(locale.rsplit_once('-')?.0));
    ever_shorter.map(|locale| format!("{locale}/")).chain([String::new()]).collect()
}

fn plain_locale(locale: &str) -> String {
    locale.to_ascii_lowercase().replace('_', "-")
}

/// One spelling for a path: `de_CH/welcome.HTM` becomes `de-ch/welcome.html`.
fn key(name: &str) -> String {
    let name = match name.split_once('/') {
        Some((folder, rest)) => format!("{}/{rest}", plain_locale(folder)),
        None => name.to_owned(),
    };
    match name.rsplit_once('.') {
        Some((stem, extension)) if extension.eq_ignore_ascii_case("htm") => format!("{stem}.html"),
        Some((stem, extension)) => format!("{stem}.{}", extension.to_ascii_lowercase()),
        None => name,
    }
}

/// Reads every file in a folder and its subfolders, but for hidden ones.
pub(super) fn read(directory: &Path) -> io::Result<Vec<RawFile>> {
    let mut sources = Vec::new();
    read_into(&mut sources, directory, "")?;
    sources.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(sources)
}

fn read_into(sources: &mut Vec<RawFile>, directory: &Path, prefix: &str) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str());
        let Some(name) = name.filter(|name| !name.starts_with('.')) else { continue };
        if path.is_dir() && prefix.matches('/').count() < MAX_FOLDER_DEPTH {
            read_into(sources, &path, &format!("{prefix}{name}/"))?;
        } else if path.is_file() {
            if sources.len() == MAX_FILES {
                let problem = format!("it holds more than {MAX_FILES} files; keep templates apart");
                return Err(io::Error::other(problem));
            }
            let text = text::read_file(&path, MAX_FILE_BYTES);
            sources.push(RawFile { name: format!("{prefix}{name}"), text });
        }
    }
    Ok(())
}
