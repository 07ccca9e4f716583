//! A cache for credentials that have to be fetched, such as an OAuth 2 token or an AWS key.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::Mutex;

use crate::BoxError;

/// Fetches credentials once, and keeps them until they are discarded. Clones share them.
#[derive(Clone)]
pub(super) struct CredentialCache<T> {
    fetch: Arc<dyn Fn() -> BoxFuture<'static, Result<T, BoxError>> + Send + Sync>,
    kept: Arc<Mutex<Option<T>>>,
}

impl<T: Clone> CredentialCache<T> {
    pub fn new<Fut>(fetch: impl Fn() -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<T, BoxError>> + Send + 'static,
    {
        Self { fetch: Arc::new(move || fetch().boxed()), kept: Arc::default() }
    }

    /// The lock is held during the fetch, so that concurrent callers share its result, rather than
    /// each fetch credentials of their own.
    pub async fn get(&self) -> Result<T, BoxError> {
        let mut kept = self.kept.lock().await;
        match &*kept {
            Some(credentials) => Ok(credentials.clone()),
            None => Ok(kept.insert((self.fetch)().await?).clone()),
        }
    }

    pub async fn discard_if(&self, is_unusable: impl FnOnce(&T) -> bool) {
        self.kept.lock().await.take_if(|credentials| is_unusable(credentials));
    }
}
