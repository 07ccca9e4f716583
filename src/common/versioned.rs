//! Small documents that several processes change, each by a compare-and-set on its revision.

use crate::common::task::{DATABASE_WAIT, retry_idempotent};
use crate::{Error, Result};

/// The most tries at one change. A try fails only if another process has stored its own change
/// first.
const MAX_TRIES: usize = 100;

pub(crate) trait Versioned: Clone + PartialEq + Send + Sync + 'static {
    /// How often the document has been stored.
    fn revision(&mut self) -> &mut i64;
}

/// Applies `change` to the stored document, and writes it only if that made a difference. `replace`
/// must store a document only if its revision follows the stored one, and say whether it did.
pub(crate) async fn amend<T: Versioned, Read, Replace>(
    read: impl Fn() -> Read,
    replace: impl Fn(T) -> Replace,
    change: impl Fn(&mut T) -> Result<()>,
) -> Result<T>
where
    Read: Future<Output = Result<T>> + Send + 'static,
    Replace: Future<Output = Result<bool>> + Send + 'static,
{
    for _ in 0..MAX_TRIES {
        let stored = retry_idempotent(DATABASE_WAIT, &read).await?;
        let mut changed = stored.clone();
        change(&mut changed)?;
        if changed == stored {
            return Ok(changed);
        }
        *changed.revision() = changed.revision().saturating_add(1);
        if retry_idempotent(DATABASE_WAIT, || replace(changed.clone())).await? {
            return Ok(changed);
        }
    }
    Err(Error::Conflict)
}
