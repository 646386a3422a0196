//! Creating a sandbox for a client that gives up after a while.

use std::time::Duration;

use tokio::{sync::oneshot, time::timeout};
use tracing::Instrument;

use super::{NewSandbox, Sandbox};
use crate::{App, Caller, Code, Error, Result, idempotency::Idempotency};

/// As [`super::create`], but it refuses after `patience`, while the template's boot goes on.
///
/// The sandbox that comes of it is kept only if an idempotency key lets a repeated call find it.
pub async fn create_within(
    patience: Duration,
    app: &App,
    caller: &Caller,
    request: NewSandbox,
    idempotency: Idempotency,
) -> Result<Sandbox> {
    let (sender, mut receiver) = oneshot::channel();
    let (own, caller, can_be_found) = (app.clone(), caller.clone(), idempotency.has_key());
    let creating = async move {
        let created = Box::pin(super::create(&own, &caller, request, idempotency)).await;
        if let Err(Ok(unwanted)) = sender.send(created)
            && !can_be_found
            && let Err(error) = Box::pin(super::delete(&own, &caller, unwanted.id)).await
        {
            tracing::warn!(sandbox = %unwanted.id, %error, "left a sandbox to its time-out");
        }
    };
    app.tasks.spawn(creating.in_current_span());
    if let Ok(created) = timeout(patience, &mut receiver).await {
        return created.map_err(Error::internal)?;
    }
    receiver.close();
    let detail = "the sandbox's template is still starting, which takes long only the first \
                  time; try again shortly";
    (receiver.try_recv()).unwrap_or_else(|_| Err(Error::new(Code::StillStarting, detail)))
}
