//! A client for QMP, the control protocol of QEMU and its storage daemon: one JSON object a line.

use std::{io, time::Duration};

use futures::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::{net::UnixStream, time::timeout};
use tokio_util::codec::{Framed, LinesCodec};

use crate::error::{Context, Error, Result};

const CAPABILITIES: &str = "qmp_capabilities";
const MAX_LINE_BYTES: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub struct Qmp {
    lines: Framed<UnixStream, LinesCodec>,
    last_id: u64,
}

impl Qmp {
    /// Returns once the peer has set itself up.
    pub async fn negotiate(stream: UnixStream) -> Result<Self> {
        let mut qmp = Self::new(stream);
        qmp.execute(CAPABILITIES, json!({})).await?;
        Ok(qmp)
    }

    /// Returns at a VMM's greeting, by which it has opened its taps. It may still be loading its state.
    pub async fn greet(stream: UnixStream) -> Result<Self> {
        let mut qmp = Self::new(stream);
        let is_greeting = |line: &Value| line["QMP"].is_object();
        qmp.send(CAPABILITIES, json!({}), is_greeting).await?;
        Ok(qmp)
    }

    fn new(stream: UnixStream) -> Self {
        Self {
            lines: Framed::new(stream, LinesCodec::new_with_max_length(MAX_LINE_BYTES)),
            last_id: 0,
        }
    }

    pub async fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let id = self.last_id + 1;
        let mut reply = (self.send(command, arguments, |line| line["id"] == id)).await?;
        match reply["error"]["desc"].as_str() {
            Some(reason) => Err(Error::Program {
                program: "QEMU".into(),
                message: format!("{command}: {reason}"),
            }),
            None => Ok(reply.get_mut("return").map(Value::take).unwrap_or_default()),
        }
    }

    /// Skips all lines but the awaited one: events, and replies that nobody waited for.
    async fn send(
        &mut self,
        command: &str,
        arguments: Value,
        is_awaited: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        self.last_id += 1;
        let request = json!({ "execute": command, "arguments": arguments, "id": self.last_id });
        let exchange = async {
            (self.lines.send(request.to_string()).await).map_err(io::Error::other)?;
            while let Some(line) = self.lines.next().await {
                let line = serde_json::from_str(&line.map_err(io::Error::other)?)?;
                if is_awaited(&line) {
                    return Ok(line);
                }
            }
            Err(io::Error::from(io::ErrorKind::UnexpectedEof))
        };
        let exchanged = timeout(PATIENCE, exchange).await;
        (exchanged.unwrap_or_else(|late| Err(late.into()))).to(&format!("send {command} to QEMU"))
    }
}
