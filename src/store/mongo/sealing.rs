//! The stored key check, which says whether a store is sealed.
//!
//! It is kept in the subscriptions document, which every publisher reads twice a second. So once
//! sealing is turned on, a publisher without a codec stops within half a second. A process must be
//! able to open the key check before it may connect.

use std::borrow::Cow;

use mongodb::Collection;
use mongodb::bson::{Binary, Document, doc};

use super::registry::the_document;
use super::{MongoStore, documents};
use crate::Result;
use crate::mongo::READ_TIME;
use crate::store::{Change, Cipher, Effect, STALENESS, Sealer, Sealing};

const KEY_CHECK: &str = "keyCheck";

/// Begins or ends the sealing as asked, and refuses a process that lacks the key.
pub(super) async fn connect(notes: Collection<Document>, asked: Sealing) -> Result<Sealer> {
    let mut check = read_check(&notes).await?;
    if let (None, Some(cipher)) =
        (&check, asked.cipher.as_deref().filter(|_| asked.begins && !asked.ends))
    {
        // Another process may turn sealing on at the same moment, with another key. The first key
        // check to be stored wins.
        let first = doc! { "$ifNull": [format!("${KEY_CHECK}"), new_check(cipher).await?] };
        notes
            .update_one(the_document(), vec![doc! { "$set": { KEY_CHECK: first } }])
            .upsert(true)
            .await?;
        check = read_check(&notes).await?;
        // Wait until every process has seen the key check. After that, none stores anything in
        // clear, or claims what it cannot open.
        tokio::time::sleep(STALENESS).await;
    }
    let (ends, sealer) = (asked.ends, Sealer::new(asked));
    sealer.follow(check).await?;
    if ends && sealer.seals() {
        notes.update_one(the_document(), doc! { "$unset": { KEY_CHECK: "" } }).await?;
        tokio::time::sleep(STALENESS).await;
        sealer.follow(None).await?;
    }
    Ok(sealer)
}

async fn read_check(notes: &Collection<Document>) -> Result<Option<Vec<u8>>> {
    let note = notes
        .find_one(the_document())
        .projection(doc! { KEY_CHECK: 1 })
        .max_time(READ_TIME)
        .await?;
    Ok(note.and_then(|note| note.get_binary_generic(KEY_CHECK).ok().cloned()))
}

async fn new_check(cipher: &dyn Cipher) -> Result<Binary> {
    Sealer::new_key_check(cipher).await.map(documents::bytes)
}

impl MongoStore {
    pub(super) async fn write_key_check(&self) -> Result<()> {
        let Some(cipher) = self.sealer.sealing_cipher()? else { return Ok(()) };
        let check = doc! { "$set": { KEY_CHECK: new_check(cipher).await? } };
        Ok(self.subscriptions.update_one(the_document(), check).upsert(true).await.map(drop)?)
    }

    /// Seals the failure texts in these changes. If a new failure's text cannot be sealed, it is
    /// left out, so that the attempt is still settled. A rewrite of stored failures fails instead,
    /// so that no stored text is lost.
    pub(super) async fn seal_failures<'c>(
        &self,
        changes: &'c [Change],
    ) -> Result<Cow<'c, [Change]>> {
        let mut changes = Cow::Borrowed(changes);
        if self.sealer.is_store_sealed() || self.sealer.seals() {
            for change in changes.to_mut() {
                let is_rewrite = matches!(change.effect, Effect::ReplaceFailures { .. });
                for failure in change.effect.failures_mut() {
                    match self.sealer.seal_failure(failure).await {
                        Err(error) if is_rewrite => return Err(error),
                        Err(_) => tracing::warn!(
                            "the text of a failure cannot be sealed, and is left out"
                        ),
                        Ok(()) => {}
                    }
                }
            }
        }
        Ok(changes)
    }
}
