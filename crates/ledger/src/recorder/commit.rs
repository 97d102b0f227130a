//! What each kind of write does to the tables.

use super::Answer;
use crate::budget::{self, Grant};
use crate::chain::Chain;
use crate::database::Connection;
use crate::keys::spending;
use crate::record::Details;
use crate::usage::Totals;
use crate::{
    Change, Entry, Error, Quote, RequestRecord, Tokens, batches, conversations, limits, objects, responses,
    running,
};

/// One transaction, with what it must save before it ends.
pub struct Commit<'a> {
    pub connection: &'a mut Connection,
    pub chain: Chain,
    pub totals: Totals,
}

impl Commit<'_> {
    pub async fn admit(
        &mut self,
        server: &str,
        entry: &Entry,
        quote: Option<&Quote>,
    ) -> Result<Answer, Error> {
        // First, or a request that tries another model would be in its own way.
        if entry.is_admitted {
            running::remove(self.connection, &entry.id).await?;
        }
        let granted = match quote {
            Some(quote) => Some(budget::grant(self.connection, quote).await?),
            None => None,
        };
        match &granted {
            Some(Ok(grant)) => running::insert(self.connection, server, entry, grant).await?,
            Some(Err(_)) if !entry.is_admitted => {}
            _ => running::insert(self.connection, server, entry, &Grant::default()).await?,
        }
        Ok(granted.map(|granted| granted.map(|grant| grant.max_tokens)))
    }

    pub async fn settle(&mut self, entry: &Entry) -> Result<(), Error> {
        self.chain.append(self.connection, entry).await?;
        if entry.is_admitted {
            running::remove(self.connection, &entry.id).await?;
        }
        let Details::Request(request) = &entry.details else { return Ok(()) };
        self.totals.add(entry, request);
        if let Some(key) =
            entry.key.as_ref().filter(|_| entry.counts_tokens && request.tokens != Tokens::default())
        {
            limits::count(self.connection, key, 0, request.tokens.input + request.tokens.output).await?;
        }
        match (&entry.key, &request.currency) {
            (Some(key), Some(currency))
                if !request.cost.is_zero() && request.route != RequestRecord::SHADOW =>
            {
                spending::charge(self.connection, key, request.cost, currency).await
            }
            _ => Ok(()),
        }
    }

    /// Before the entry is settled.
    pub async fn make_changes(&mut self, entry: &mut Entry) -> Result<(), Error> {
        let mut is_repeated = false;
        for change in &entry.changes {
            is_repeated |= !self.apply(change).await?;
        }
        if is_repeated {
            entry.waive_cost();
        }
        Ok(())
    }

    /// False for a result that its batch no longer wants.
    pub async fn apply(&mut self, change: &Change) -> Result<bool, Error> {
        let connection = &mut *self.connection;
        match change {
            Change::Store(row) => responses::insert(connection, row).await?,
            Change::Delete(id) => responses::delete(connection, id).await?,
            Change::Edit(edit) => {
                if let Some(version) = conversations::take_edited(connection, edit).await? {
                    responses::insert(connection, &version).await?;
                }
            }
            Change::Begin(object) => {
                objects::insert(connection, object).await?;
                responses::insert(connection, &object.head).await?;
            }
            Change::Complete { id, details, expires } => {
                objects::complete(connection, id, details, *expires).await?
            }
            Change::Tie(tie) => {
                if let Some(row) = objects::row_for(connection, tie).await? {
                    responses::insert(connection, &row).await?;
                }
            }
            Change::Withdraw(id) => objects::withdraw(connection, id).await?,
            Change::Queue(id, secret) => {
                batches::insert(connection, id).await?;
                responses::insert(connection, secret).await?;
            }
            Change::Answer(result) => match batches::count(connection, result).await? {
                true => responses::insert(connection, &result.row).await?,
                false => return Ok(false),
            },
            Change::Cancel(id) => batches::cancel(connection, id).await?,
            Change::End(id, ending) => batches::end(connection, id, *ending).await?,
        }
        Ok(true)
    }
}
