//! Seeded damage to an input that was valid.

use fastrand::Rng;
use serde_json::{Value, json};

/// What parsers split on, count with and trip over.
const TOKENS: [&[u8]; 20] = [
    b"\0",
    b"\r\n",
    b"\n",
    b" ",
    b"\"",
    b"\\",
    b"%",
    b"%00",
    b"%2f",
    b"/",
    b"/../",
    b"*",
    b":",
    b"-1",
    b"18446744073709551616",
    b"\xff\xff\xff\xff",
    b"\xc3",
    b"\xf0\x9f\x92\xa5",
    b"{",
    b"--",
];

pub fn bytes(rng: &mut Rng, valid: &[u8]) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    for _ in 0..rng.u8(1..4) {
        let start = rng.usize(..=bytes.len());
        let range = start..bytes.len().min(start + rng.usize(..8));
        let replacement = match rng.u8(..8) {
            0 => Vec::new(),
            1 => bytes[range.clone()].repeat(rng.usize(2..2000)),
            2 | 3 => range.clone().map(|_| rng.u8(..)).collect(),
            _ => TOKENS[rng.usize(..TOKENS.len())].to_vec(),
        };
        bytes.splice(range, replacement);
    }
    bytes
}

/// It stays JSON, so that it gets past the parser to the code behind.
pub fn json(rng: &mut Rng, value: &mut Value) {
    let children: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    if let Some(child) = rng.choice(children).filter(|_| rng.u8(..16) > 0) {
        return json(rng, child);
    }
    *value = match (&value, rng.u8(..4)) {
        (Value::String(text), 1..) => String::from_utf8_lossy(&bytes(rng, text.as_bytes())).into(),
        _ => {
            let extremes = json!([
                null,
                true,
                0,
                -1,
                0.5,
                1e300,
                i32::MAX,
                u32::MAX,
                i64::MAX,
                u64::MAX,
                "",
                [],
                {}
            ]);
            rng.choice(extremes.as_array().unwrap()).unwrap().clone()
        }
    };
}
