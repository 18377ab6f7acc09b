//! An actor that sends receipts, one at a time.

use tokio::sync::{mpsc, oneshot};

use crate::{Result, partners::Partners};

struct Receipt {
    account: i64,
    sent: oneshot::Sender<Result<()>>,
}

#[derive(Clone)]
pub struct Mailer(mpsc::Sender<Receipt>);

impl Mailer {
    pub fn start(partners: Partners) -> Self {
        let (sender, receipts) = mpsc::channel(16);
        // Followed, so that the notes of those who wait for it show where it is.
        lastwords::spawn(deliver(receipts, partners));
        Self(sender)
    }

    pub async fn send_receipt(&self, account: i64) -> Result<()> {
        let (sent, outcome) = oneshot::channel();
        self.0.send(Receipt { account, sent }).await.map_err(|_| "the mailer has stopped")?;
        outcome.await?
    }
}

async fn deliver(mut receipts: mpsc::Receiver<Receipt>, partners: Partners) {
    while let Some(receipt) = receipts.recv().await {
        let _ = receipt.sent.send(partners.mail(receipt.account).await);
    }
}
