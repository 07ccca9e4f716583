//! Lists that are read a page at a time.

use std::fmt;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, limits};

/// A page of a list.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page<T> {
    /// The page's items.
    pub items: Vec<T>,
    /// Where the next page begins, unless this is the last.
    pub next: Option<Cursor>,
}

/// A place in a list. It is plain text, so it can pass through a URL or a shell.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Cursor(String);

impl Cursor {
    /// Room for two ids in which every character is escaped.
    const MAX_BYTES: usize = 32 * limits::ID_BYTES;

    fn at(place: &impl Serialize) -> Self {
        let json = serde_json::to_vec(place).unwrap_or_default();
        Self(hex::encode(json))
    }

    fn place<P: DeserializeOwned>(&self) -> Result<P> {
        limits::check_id("cursor", &self.0, Self::MAX_BYTES)?;
        let json = hex::decode(&self.0).ok();
        json.and_then(|json| serde_json::from_slice(&json).ok()).ok_or_else(|| {
            Error::invalid("cursor", "it is not from this list; pass on a page's `next` unchanged")
        })
    }
}

impl From<String> for Cursor {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

type ReadPage<'a, T> =
    Box<dyn FnOnce(usize, Option<Cursor>) -> BoxFuture<'a, Result<Page<T>>> + Send + 'a>;

/// A request for a page, which runs when it is awaited.
#[must_use = "a list is read only when it is awaited"]
pub struct List<'a, T> {
    read: ReadPage<'a, T>,
    limit: usize,
    after: Option<Cursor>,
}

impl<'a, T: 'a> List<'a, T> {
    /// `read` fetches up to the given number of items after a position in the list, and `place_of`
    /// returns an item's position.
    pub(crate) fn new<P, Fut>(
        read: impl FnOnce(usize, Option<P>) -> Fut + Send + 'a,
        place_of: fn(&T) -> P,
    ) -> Self
    where
        P: Serialize + DeserializeOwned + Send + 'a,
        Fut: Future<Output = Result<Vec<T>>> + Send + 'a,
    {
        let page = move |limit: usize, after: Option<Cursor>| {
            let page = async move {
                limits::check_range("page limit", limit, 1..=limits::PAGE_ITEMS)?;
                let after = after.as_ref().map(Cursor::place).transpose()?;
                // One item more shows whether there is another page.
                let mut items = read(limit + 1, after).await?;
                let has_more = items.len() > limit;
                items.truncate(limit);
                let next = items.last().filter(|_| has_more).map(|it| Cursor::at(&place_of(it)));
                Ok(Page { items, next })
            };
            page.boxed()
        };
        Self { read: Box::new(page), limit: 100, after: None }
    }

    /// The most items on the page. The default is 100.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// Goes on from an earlier page's [`next`](Page::next).
    pub fn after(self, cursor: impl Into<Option<Cursor>>) -> Self {
        Self { after: cursor.into(), ..self }
    }
}

impl<'a, T> IntoFuture for List<'a, T> {
    type Output = Result<Page<T>>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        (self.read)(self.limit, self.after)
    }
}

opaque_debug!(List<'a, T>);
