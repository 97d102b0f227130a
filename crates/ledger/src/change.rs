//! What a server stores beside the trail, as plain data. A change is committed alone, or with its request's record.

use jiff::Timestamp;

use crate::{Notice, SealedResponse, Secret, Subjects};

#[derive(Clone, Debug)]
pub enum Change {
    /// A response, a conversation's first version, or a part of a file.
    Store(SealedResponse),
    /// By the id of a response or a conversation, without its secret.
    Delete(String),
    Edit(ConversationEdit),
    Begin(NewObject),
    /// Makes a file or a batch visible.
    Complete {
        id: String,
        details: String,
        expires: Option<Timestamp>,
    },
    Tie(Tie),
    /// Hides a file, and leaves it to the next sweep.
    Withdraw(String),
    /// Lets any server run the batch that has this id. The part holds its secret.
    Queue(String, SealedResponse),
    Answer(LineResult),
    Cancel(String),
    End(String, Ending),
}

impl Change {
    /// Whose text it holds, and from when.
    pub fn about(&self) -> Option<(&Subjects, Timestamp)> {
        match self {
            Self::Store(row) | Self::Answer(LineResult { row, .. }) => Some((&row.subjects, row.time)),
            Self::Edit(edit) => Some((&edit.subjects, edit.time)),
            Self::Tie(tie) => Some((&tie.subjects, tie.time)),
            _ => None,
        }
    }

    pub(crate) fn is_covered(&self, notices: &[Notice]) -> bool {
        self.about()
            .is_some_and(|(subjects, time)| notices.iter().any(|notice| notice.covers(subjects, time)))
    }

    /// Whether it only takes away, and so must work on a full disk.
    pub(crate) fn frees_space(&self) -> bool {
        matches!(self, Self::Delete(_) | Self::Withdraw(_))
    }
}

/// Lets an erasure of any of these subjects take a whole file.
#[derive(Clone, Debug)]
pub struct Tie {
    /// Without its secret.
    pub file: String,
    pub key: String,
    pub subjects: Subjects,
    pub time: Timestamp,
}

/// It applies to the version that is there at its commit, so two at once lose nothing.
#[derive(Clone, Debug)]
pub struct ConversationEdit {
    /// Without its secret.
    pub id: String,
    pub secret: Secret,
    /// When the conversation began.
    pub time: Timestamp,
    /// They join the conversation's own.
    pub subjects: Subjects,
    pub is_readable: bool,
    pub edit: Edit,
}

/// A conversation's `input` is a JSON list of items that each have an `id`. Its `response` is what it says of itself.
#[derive(Clone, Debug)]
pub enum Edit {
    /// A JSON list.
    Append(String),
    RemoveItem(String),
    Describe(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    File,
    Batch,
}

impl ObjectKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Batch => "batch",
        }
    }
}

/// A file or a batch that is not yet whole. If it never is, it is removed when it `expires`.
#[derive(Clone, Debug)]
pub struct NewObject {
    pub(crate) kind: ObjectKind,
    pub(crate) expires: Timestamp,
    pub(crate) head: SealedResponse,
    pub(crate) wrapped_secret: Vec<u8>,
}

#[derive(Clone, Debug)]
pub struct LineResult {
    pub batch: String,
    pub place: i64,
    pub is_error: bool,
    /// Its line in the output file or the error file.
    pub row: SealedResponse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Completed,
    Cancelled,
    Expired,
}

impl Ending {
    pub(crate) const ALL: [Self; 3] = [Self::Completed, Self::Cancelled, Self::Expired];

    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Expired => "expired",
        }
    }
}
