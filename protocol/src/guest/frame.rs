//! Framing: a version byte, a kind byte, a big-endian 32-bit length, and the payload.

use std::{io, marker::PhantomData};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::codec::{Decoder, Encoder};

use super::VERSION;

pub const MAX_DATA_BYTES: usize = 256 * 1024;
/// Holds the longest command line and environment even if JSON escapes every byte.
pub const MAX_MESSAGE_BYTES: usize = 3 * 1024 * 1024;

const HEADER_BYTES: usize = 6;
const MESSAGE: u8 = 1;
const DATA: u8 = 2;
const END: u8 = 3;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Frame<M> {
    /// JSON.
    Message(M),
    /// Raw bytes. The encoder splits what is longer than [`MAX_DATA_BYTES`].
    Data(Bytes),
    /// Ends a run of data frames, so that a broken connection never passes for a whole file.
    End,
}

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the peer speaks version {0} of the guest protocol, not {VERSION}")]
    Version(u8),
    #[error("unknown kind of frame: {0}")]
    Kind(u8),
    #[error("a frame of {0} bytes is too long")]
    TooLong(usize),
    // The parser's own error would quote the message, which may hold a tenant's data.
    #[error("a message is malformed or of an unknown type")]
    Message,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Decodes messages of type `M`, and encodes any.
#[derive(Debug)]
pub struct Codec<M>(PhantomData<fn() -> M>);

impl<M> Default for Codec<M> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<M: DeserializeOwned> Decoder for Codec<M> {
    type Item = Frame<M>;
    type Error = FrameError;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Frame<M>>, FrameError> {
        let Some(&[version, kind, length @ ..]) = buffer.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        if version != VERSION {
            return Err(FrameError::Version(version));
        }
        let length = u32::from_be_bytes(length) as usize;
        if length > max_length(kind)? {
            return Err(FrameError::TooLong(length));
        }
        if buffer.len() < HEADER_BYTES + length {
            buffer.reserve(HEADER_BYTES + length - buffer.len());
            return Ok(None);
        }
        buffer.advance(HEADER_BYTES);
        let payload = buffer.split_to(length).freeze();
        Ok(Some(match kind {
            DATA => Frame::Data(payload),
            END => Frame::End,
            _ => Frame::Message(serde_json::from_slice(&payload).or(Err(FrameError::Message))?),
        }))
    }
}

impl<M, Out: Serialize> Encoder<Frame<Out>> for Codec<M> {
    type Error = FrameError;

    fn encode(&mut self, frame: Frame<Out>, buffer: &mut BytesMut) -> Result<(), FrameError> {
        match frame {
            Frame::Message(message) => put(
                MESSAGE,
                &serde_json::to_vec(&message).or(Err(FrameError::Message))?,
                buffer,
            ),
            Frame::Data(data) => data
                .chunks(MAX_DATA_BYTES)
                .try_for_each(|piece| put(DATA, piece, buffer)),
            Frame::End => put(END, &[], buffer),
        }
    }
}

/// What precedes `length` bytes of data, for a sender that would rather not copy them.
pub fn data_header(length: usize) -> Result<[u8; HEADER_BYTES], FrameError> {
    header(DATA, length)
}

fn header(kind: u8, length: usize) -> Result<[u8; HEADER_BYTES], FrameError> {
    let max_length = max_length(kind)?;
    let fitting = u32::try_from(length).ok().filter(|_| length <= max_length);
    let [a, b, c, d] = fitting.ok_or(FrameError::TooLong(length))?.to_be_bytes();
    Ok([VERSION, kind, a, b, c, d])
}

fn max_length(kind: u8) -> Result<usize, FrameError> {
    match kind {
        MESSAGE => Ok(MAX_MESSAGE_BYTES),
        DATA => Ok(MAX_DATA_BYTES),
        END => Ok(0),
        _ => Err(FrameError::Kind(kind)),
    }
}

fn put(kind: u8, payload: &[u8], buffer: &mut BytesMut) -> Result<(), FrameError> {
    let header = header(kind, payload.len())?;
    buffer.reserve(HEADER_BYTES + payload.len());
    buffer.put_slice(&header);
    buffer.put_slice(payload);
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::guest::Reply;

    fn decode(bytes: &[u8]) -> Result<Option<Frame<Reply>>, FrameError> {
        Codec::default().decode(&mut BytesMut::from(bytes))
    }

    #[test]
    fn the_wire_format_is_fixed() {
        assert_eq!(
            decode(b"\x01\x01\0\0\0\x0f{\"type\":\"done\"}").unwrap(),
            Some(Frame::Message(Reply::Done))
        );
    }

    #[test]
    fn a_bad_header_is_refused_before_its_payload_comes() {
        assert!(matches!(
            decode(&[2, DATA, 0, 0, 0, 1]),
            Err(FrameError::Version(2))
        ));
        assert!(matches!(
            decode(&[1, 9, 0, 0, 0, 1]),
            Err(FrameError::Kind(9))
        ));
        assert!(matches!(
            decode(&[1, DATA, 255, 255, 255, 255]),
            Err(FrameError::TooLong(_))
        ));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn frames_survive_any_split(payloads in vec(vec(any::<u8>(), 1..200), 0..8), step in 1..64_usize) {
            let mut sent: Vec<_> = payloads.into_iter().map(|bytes| Frame::Data(bytes.into())).collect();
            sent.extend([Frame::End, Frame::Message(Reply::Done)]);
            let mut codec = Codec::<Reply>::default();
            let mut wire = BytesMut::new();
            for frame in &sent {
                codec.encode(frame.clone(), &mut wire).unwrap();
            }

            let (mut buffer, mut received) = (BytesMut::new(), Vec::new());
            for piece in wire.chunks(step) {
                buffer.extend_from_slice(piece);
                received.extend(std::iter::from_fn(|| codec.decode(&mut buffer).unwrap()));
            }
            prop_assert_eq!(received, sent);
        }
    }
}
