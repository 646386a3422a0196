//! A client for QMP, the control protocol of QEMU and its storage daemon: one JSON object a line.

use std::{io, time::Duration};

use futures::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::{net::UnixStream, time::timeout};
use tokio_util::codec::{Framed, LinesCodec};

use crate::error::{Context, Error, Result};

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
        let mut qmp = Self {
            lines: Framed::new(stream, LinesCodec::new_with_max_length(MAX_LINE_BYTES)),
            last_id: 0,
        };
        qmp.execute("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    pub async fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let mut reply = self.send(command, arguments).await?;
        match reply["error"]["desc"].as_str() {
            Some(reason) => Err(Error::Program {
                program: "QEMU".into(),
                message: format!("{command}: {reason}"),
            }),
            None => Ok(reply.get_mut("return").map(Value::take).unwrap_or_default()),
        }
    }

    /// Skips all lines but its reply: the greeting, events, and replies that nobody awaited.
    async fn send(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.last_id += 1;
        let request = json!({ "execute": command, "arguments": arguments, "id": self.last_id });
        let exchange = async {
            (self.lines.send(request.to_string()).await).map_err(io::Error::other)?;
            while let Some(line) = self.lines.next().await {
                let line: Value = serde_json::from_str(&line.map_err(io::Error::other)?)?;
                if line["id"] == self.last_id {
                    return Ok(line);
                }
            }
            Err(io::Error::from(io::ErrorKind::UnexpectedEof))
        };
        let exchanged = timeout(PATIENCE, exchange).await;
        (exchanged.unwrap_or_else(|late| Err(late.into()))).to(&format!("send {command} to QEMU"))
    }
}
