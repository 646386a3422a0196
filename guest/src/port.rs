//! Connections from outside to the workload's TCP ports.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    pin::pin,
    time::Duration,
};

use bulkhead_protocol::guest::{EGRESS, Failure, FailureKind, Frame, Reply};
use bytes::BytesMut;
use futures::{SinkExt, StreamExt};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use crate::{
    connection::Connection,
    failure::{Context, Result},
};

/// For a server whose queue is full, or a firewall that drops.
const PATIENCE: Duration = Duration::from_secs(15);
const LOOPBACK: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];
const BUFFER_BYTES: usize = 32 * 1024;

pub async fn serve(port: u16, loopback: bool, connection: &mut Connection) -> Result<()> {
    let mut workload = connection.wait_for(dial(port, loopback)).await??;
    connection.reply(Reply::Done).await?;
    connection.flush().await?;
    let spliced = splice(&mut workload, connection).await;
    if spliced.is_err() {
        // Half an upload must not pass for a whole one.
        let _ = workload.set_zero_linger();
    }
    spliced.context("carry the connection")
}

async fn dial(port: u16, loopback: bool) -> Result<TcpStream> {
    let local = LOOPBACK.into_iter().filter(|_| loopback);
    for address in local.chain([EGRESS.guest_address.into()]) {
        // A connection from a port to itself succeeds with nobody listening.
        if let Ok(Ok(stream)) = timeout(PATIENCE, TcpStream::connect((address, port))).await
            && stream.local_addr().is_ok_and(|own| own.port() != port)
        {
            stream.set_nodelay(true).context("set up the connection")?;
            return Ok(stream);
        }
    }
    let message = format!("the sandbox is running but the port is not open: {port}");
    Err(Failure::new(FailureKind::PortClosed, message))
}

async fn splice(workload: &mut TcpStream, connection: &mut Connection) -> io::Result<()> {
    let (mut from_workload, mut to_workload) = workload.split();
    let (mut sink, mut frames) = connection.frames().split::<Frame<Reply>>();
    let hung_up = || io::Error::from(io::ErrorKind::ConnectionReset);
    let mut outward = pin!(async {
        loop {
            // An idle connection holds no buffer.
            from_workload.readable().await?;
            let mut buffer = BytesMut::with_capacity(BUFFER_BYTES);
            if from_workload.read_buf(&mut buffer).await? == 0 {
                return sink.send(Frame::End).await.map_err(|_| hung_up());
            }
            let data = Frame::Data(buffer.freeze());
            sink.send(data).await.map_err(|_| hung_up())?;
        }
    });
    let mut inward = Box::pin(async {
        loop {
            match frames.next().await {
                Some(Ok(Frame::Data(data))) => {
                    if let Err(error) = to_workload.write_all(&data).await {
                        return Ok(Err(error));
                    }
                }
                Some(Ok(Frame::End)) => return Ok(to_workload.shutdown().await),
                _ => return Err(hung_up()),
            }
        }
    });
    let delivered = tokio::select! {
        sent = &mut outward => return async { sent?; inward.await? }.await,
        delivered = &mut inward => delivered?,
    };
    drop(inward);
    // A workload that has stopped reading may still have answered.
    tokio::select! {
        sent = outward => sent.and(delivered),
        _ = frames.next(), if delivered.is_ok() => Err(hung_up()),
    }
}
