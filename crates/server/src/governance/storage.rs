//! What a request reads from storage and puts there. Both go on its record.

use pavio_chat::MAX_IMAGES;
use pavio_ledger::{
    Change, ConversationEdit, Edit, FILE_PREFIX, LineResult, LogContent, Lookup, Owner, Part, Secret,
    StoredResponse, Subjects, Tie, Timestamp,
};
use serde_json::Value;

use super::Call;
use crate::error::ApiError;
use crate::limits::MAX_SUBJECTS;

/// Where the result of a batch's line goes.
pub struct Destination<'a> {
    pub batch: &'a str,
    pub file: &'a str,
    pub secret: &'a Secret,
    pub place: i64,
    pub is_error: bool,
}

/// The files that a body names, as far as a request may have any.
pub fn files_named_in(body: &Value) -> Vec<String> {
    let (mut files, mut unread) = (Vec::new(), vec![body]);
    while files.len() < MAX_IMAGES
        && let Some(value) = unread.pop()
    {
        files.extend(value["file_id"].as_str().filter(|id| id.starts_with(FILE_PREFIX)).map(str::to_owned));
        unread.extend(value.as_array().into_iter().flatten());
        unread.extend(value.as_object().into_iter().flat_map(|fields| fields.values()));
    }
    files
}

pub fn ties(files: &[String], key: &str, subjects: &Subjects) -> Vec<Change> {
    let tie = |id: &String| {
        let (file, key) = (Secret::split(id).0.replace('\0', ""), key.to_owned());
        Change::Tie(Tie { file, key, subjects: subjects.clone(), time: Timestamp::now() })
    };
    files.iter().filter(|_| !subjects.is_empty()).map(tie).collect()
}

impl Call {
    pub fn owner(&self) -> Owner {
        let own = self.0.list_secret.get();
        let list_secret = own.unwrap_or(&self.0.app.governance.keyless_list_secret).clone();
        Owner { key: self.scope().to_owned(), list_secret }
    }

    /// Whether what it stores is also kept readable, and for good.
    pub fn stores_readable(&self) -> bool {
        self.0.app.governance.policy.store_responses || self.0.log_content() == LogContent::Full
    }

    /// Refuses a request that would store a response or a conversation's items, once its key's storage is full.
    pub async fn check_room_to_store(&self) -> Result<(), ApiError> {
        if self.stores_readable() || self.0.app.governance.ledger.room_for_responses(self.scope()).await? > 0
        {
            return Ok(());
        }
        Err(ApiError::insufficient_quota(
            "this key's stored responses fill its storage; delete some, or ask the operator to raise \
             --response-storage. A response that need not be kept can set `store` to false",
        ))
    }

    pub async fn stored_response(&self, lookup: Lookup<'_>) -> Result<Option<StoredResponse>, ApiError> {
        if !lookup.id.starts_with("resp_") {
            return Ok(None);
        }
        self.note_found(self.0.app.governance.ledger.stored_response(lookup).await?)
    }

    /// `id` is as the client has it.
    pub async fn conversation(&self, id: &str) -> Result<Option<(StoredResponse, Secret)>, ApiError> {
        let (id, secret) = Secret::split(id);
        let Some(secret) = secret.filter(|_| id.starts_with("conv_")) else { return Ok(None) };
        let found = self.0.app.governance.ledger.conversation(self.scope(), id, &secret).await?;
        Ok(self.note_found(found)?.map(|conversation| (conversation, secret)))
    }

    fn note_found(&self, found: Option<StoredResponse>) -> Result<Option<StoredResponse>, ApiError> {
        let Some(stored) = found else { return Ok(None) };
        self.note_source(&stored.subjects, stored.time);
        if self.with(|notes| notes.subjects.iter().count()) > MAX_SUBJECTS {
            let reason = format!("the turns that it builds on name more than {MAX_SUBJECTS} users");
            return Err(ApiError::invalid("input", reason));
        }
        self.note_stored(&stored.id);
        Ok(Some(stored))
    }

    /// `id` is that of something stored, without its secret.
    pub fn note_stored(&self, id: &str) {
        self.note(|record| record.stored_responses.push(id.to_owned()));
    }

    /// The request becomes one about the subjects of a text that it read, and what it stores is as old as that.
    pub fn note_source(&self, subjects: &Subjects, time: Timestamp) {
        self.note_subjects(subjects);
        self.with(|notes| notes.oldest = Some(notes.oldest.map_or(time, |oldest| oldest.min(time))));
    }

    fn sources(&self) -> (Subjects, Timestamp) {
        let (subjects, oldest) = self.with(|notes| (notes.subjects.clone(), notes.oldest));
        (subjects, oldest.unwrap_or(self.0.time))
    }

    /// It is made in the commit of the record.
    pub fn change(&self, change: Change) {
        self.with(|notes| notes.changes.push(change));
    }

    fn to_store(&self, id: &str, input: String, response: String) -> StoredResponse {
        let (subjects, time) = self.sources();
        StoredResponse { id: id.to_owned(), key: self.scope().to_owned(), time, subjects, input, response }
    }

    /// Both texts are JSON.
    pub fn store_response(&self, secret: &Secret, input: String, response: String) {
        self.change(Change::Store(
            self.to_store(self.id(), input, response).seal(secret, self.stores_readable()),
        ));
    }

    pub fn store_conversation(&self, id: &str, secret: &Secret, items: String, description: String) {
        self.note_stored(id);
        let conversation = self.to_store(id, items, description);
        self.change(Change::Store(conversation.seal_version(secret, self.stores_readable())));
    }

    /// The request has read the conversation.
    pub fn edit_of(&self, id: &str, secret: &Secret, edit: Edit) -> Change {
        let ((subjects, time), is_readable) = (self.sources(), self.stores_readable());
        Change::Edit(ConversationEdit {
            id: id.to_owned(),
            secret: secret.clone(),
            time,
            subjects,
            is_readable,
            edit,
        })
    }

    /// Lets an erasure of any of the request's subjects take these files, whatever becomes of the request.
    pub async fn tie_to_subjects(&self, files: &[String]) -> Result<(), ApiError> {
        let ties = ties(files, self.scope(), &self.sources().0);
        if !ties.is_empty() {
            self.0.app.governance.recorder.change(ties).await?;
        }
        Ok(())
    }

    pub fn store_result(
        &self,
        Destination { batch, file, secret, place, is_error }: Destination,
        line: String,
    ) {
        let (subjects, time) = self.sources();
        let part = Part { place, time, subjects, bytes: line.into_bytes(), remark: String::new() };
        self.note_stored(&format!("{file}.{place}"));
        let row = part.seal(file, self.scope(), secret, self.stores_readable());
        self.change(Change::Answer(LineResult { batch: batch.to_owned(), place, is_error, row }));
    }
}
