//! Identifiers: 20 random lower-case letters and digits (100 bits), one type per kind of object.
//!
//! Parsing admits nothing else, so an id is safe in a path, a host name or a log line.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const LENGTH: usize = 20;
/// Crockford's alphabet, which leaves out the letters that read like digits.
const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("an id is {LENGTH} lower-case letters and digits")]
pub struct InvalidId;

fn parse(text: &str) -> Result<[u8; LENGTH], InvalidId> {
    let allowed = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    <[u8; LENGTH]>::try_from(text.as_bytes())
        .ok()
        .filter(|bytes| bytes.iter().all(allowed))
        .ok_or(InvalidId)
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "utoipa", derive(utoipa::ToSchema))]
        #[cfg_attr(feature = "utoipa", schema(value_type = String, pattern = "^[a-z0-9]{20}$"))]
        pub struct $name([u8; LENGTH]);

        impl $name {
            pub fn random() -> Self {
                Self(crate::random_bytes().map(|byte| ALPHABET[usize::from(byte % 32)]))
            }

            pub fn as_str(&self) -> &str {
                // Both constructors admit ASCII only.
                str::from_utf8(&self.0).unwrap_or_default()
            }
        }

        impl FromStr for $name {
            type Err = InvalidId;

            fn from_str(text: &str) -> Result<Self, InvalidId> {
                parse(text).map(Self)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(self.as_str())
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        #[cfg(feature = "sqlx")]
        const _: () = {
            use sqlx::{
                Decode, Encode, Postgres, Type,
                encode::IsNull,
                error::BoxDynError,
                postgres::{PgArgumentBuffer, PgHasArrayType, PgTypeInfo, PgValueRef},
            };

            impl Type<Postgres> for $name {
                fn type_info() -> PgTypeInfo {
                    <&str as Type<Postgres>>::type_info()
                }
            }

            impl PgHasArrayType for $name {
                fn array_type_info() -> PgTypeInfo {
                    <&str as PgHasArrayType>::array_type_info()
                }
            }

            impl Encode<'_, Postgres> for $name {
                fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
                    <&str as Encode<Postgres>>::encode(self.as_str(), buffer)
                }
            }

            impl Decode<'_, Postgres> for $name {
                fn decode(value: PgValueRef<'_>) -> Result<Self, BoxDynError> {
                    Ok(<&str as Decode<Postgres>>::decode(value)?.parse()?)
                }
            }
        };
    )*};
}

ids! {
    ApiKeyId,
    AppId,
    ApprovalId,
    BuildId,
    CommandId,
    GrantId,
    InvitationId,
    NodeId,
    NodeTokenId,
    PersonId,
    SandboxId,
    SessionId,
    SnapshotId,
    /// One directory or bucket that holds a site's snapshots.
    StoreId,
    TemplateId,
    TenantId,
    UploadId,
    /// One VM on one node. A sandbox has many in its life, and a warm VM has no sandbox yet.
    VmId,
    VolumeId,
    WatcherId,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_random_id_parses_back() {
        let id = SandboxId::random();
        assert_eq!(id.to_string().parse(), Ok(id));
        assert_ne!(id, SandboxId::random());
    }

    #[test]
    fn text_that_is_unsafe_in_a_path_is_no_id() {
        for text in [
            "",
            "short",
            "../../../../etc/pass",
            "ABCDEFGHIJKLMNOPQRST",
            "éééééééééé",
        ] {
            assert_eq!(text.parse::<SandboxId>(), Err(InvalidId), "{text}");
        }
    }
}
