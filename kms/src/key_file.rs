//! The file that holds the appliance key: one line, with the key itself or its wrapping.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use bulkhead_protocol::Key;
use zeroize::Zeroizing;

use crate::{ApplianceKey, KeyError, KeyRef, Provider, provider::key_from};

/// The file's name in the server's directory.
pub const KEY_FILE: &str = "appliance.key";
/// Outlives the process, since a service manager would restart it until the token locks.
const REFUSED_NAME: &str = "appliance.key.refused";
const PLAIN: &str = "bulkhead-appliance-key-v1:";
const WRAPPED: &str = "bulkhead-wrapped-appliance-key-v1:";

#[derive(Debug, thiserror::Error)]
pub enum KeyFileError {
    #[error("cannot read the appliance key {}", .0.display())]
    Read(PathBuf, #[source] io::Error),
    #[error("cannot write the appliance key {}", .0.display())]
    Write(PathBuf, #[source] io::Error),
    #[error("the appliance key {} is damaged or from a newer version; restore it from a backup", .0.display())]
    Format(PathBuf),
    #[error("the appliance key is wrapped, and the configuration has no [appliance_key]")]
    NoHolder,
    #[error("cannot unwrap the appliance key")]
    Unwrap(#[source] KeyError),
    #[error("cannot wrap the appliance key")]
    Wrap(#[source] KeyError),
    #[error(
        "the appliance key's provider refused the login at an earlier start, and more tries could \
         lock it; correct the credential, then remove server/{REFUSED_NAME} from the data directory"
    )]
    RefusedBefore,
}

#[derive(Debug)]
enum Content {
    Plain(Key),
    Wrapped(Vec<u8>),
}

impl Content {
    fn parse(line: &[u8], path: &Path) -> Result<Self, KeyFileError> {
        let bytes = |format: &str| {
            let digits = line.trim_ascii().strip_prefix(format.as_bytes())?;
            hex::decode(digits).ok()
        };
        let plain = bytes(PLAIN).and_then(|bytes| key_from(&Zeroizing::new(bytes)).ok());
        let content = plain.map(Self::Plain).or(bytes(WRAPPED).map(Self::Wrapped));
        content.ok_or_else(|| KeyFileError::Format(path.into()))
    }
}

#[derive(Debug)]
pub struct KeyFile {
    dir: PathBuf,
    holder: Option<Provider>,
    previous_holder: Option<Provider>,
}

impl KeyFile {
    /// The plain file in `dir`.
    pub fn in_dir(dir: &Path) -> Self {
        Self {
            dir: dir.into(),
            holder: None,
            previous_holder: None,
        }
    }

    /// Who is to hold the key, and who else may hold it now.
    pub fn held_by(self, holder: Option<Provider>, previous_holder: Option<Provider>) -> Self {
        Self {
            holder,
            previous_holder,
            ..self
        }
    }

    pub fn path(&self) -> PathBuf {
        self.dir.join(KEY_FILE)
    }

    pub fn is_wrapped(&self) -> Result<bool, KeyFileError> {
        Ok(matches!(self.read()?, Some(Content::Wrapped(_))))
    }

    /// The key in a file that was read from `path`, or `None` if it holds only a wrapping.
    pub fn plain_key(line: &[u8], path: &Path) -> Result<Option<ApplianceKey>, KeyFileError> {
        Ok(match Content::parse(line, path)? {
            Content::Plain(key) => Some(ApplianceKey(key)),
            Content::Wrapped(_) => None,
        })
    }

    /// Makes a key and writes it durably. It never replaces an existing file.
    pub async fn create(&self) -> Result<ApplianceKey, KeyFileError> {
        let key = Key::random();
        let line = self.encode(&key).await?;
        self.write(&line, false)?;
        Ok(ApplianceKey(key))
    }

    /// Opens the key, and leaves it with its holder. `None` if there is no file.
    pub async fn load(&self) -> Result<Option<ApplianceKey>, KeyFileError> {
        let key = match self.read()? {
            None => return Ok(None),
            Some(Content::Plain(key)) if self.holder.is_none() => key,
            Some(Content::Plain(key)) => {
                let plain = File::options().write(true).open(self.path());
                self.replace(&key).await?;
                plain
                    .and_then(overwrite)
                    .map_err(|error| KeyFileError::Write(self.path(), error))?;
                key
            }
            Some(Content::Wrapped(wrapped)) => self.open_wrapped(&wrapped).await?,
        };
        Ok(Some(ApplianceKey(key)))
    }

    async fn open_wrapped(&self, wrapped: &[u8]) -> Result<Key, KeyFileError> {
        let key = match self.unwrap(self.holder.as_ref(), wrapped).await {
            Err(_) if self.previous_holder.is_some() => {
                self.unwrap(self.previous_holder.as_ref(), wrapped).await
            }
            unwrapped => unwrapped,
        }?;
        // Even with the same holder, so that the wrapping follows the rotations of its key.
        self.replace(&key).await?;
        Ok(key)
    }

    async fn unwrap(&self, holder: Option<&Provider>, wrapped: &[u8]) -> Result<Key, KeyFileError> {
        let holder = holder.ok_or(KeyFileError::NoHolder)?;
        let unwrap = holder.unwrap(KeyRef::Appliance, wrapped);
        self.ask(unwrap).await?.map_err(KeyFileError::Unwrap)
    }

    async fn replace(&self, key: &Key) -> Result<(), KeyFileError> {
        self.write(&self.encode(key).await?, true)
    }

    async fn encode(&self, key: &Key) -> Result<Zeroizing<String>, KeyFileError> {
        let (format, digits) = match &self.holder {
            None => (PLAIN, hex::encode(key.expose())),
            Some(holder) => {
                let wrapped = self.ask(holder.wrap(KeyRef::Appliance, key)).await?;
                (WRAPPED, hex::encode(wrapped.map_err(KeyFileError::Wrap)?))
            }
        };
        Ok([format, &Zeroizing::new(digits), "\n"].concat().into())
    }

    async fn ask<T>(
        &self,
        call: impl Future<Output = Result<T, KeyError>>,
    ) -> Result<Result<T, KeyError>, KeyFileError> {
        let refused = self.dir.join(REFUSED_NAME);
        if refused.exists() {
            return Err(KeyFileError::RefusedBefore);
        }
        let answer = call.await;
        if let Err(KeyError::LoginRefused(reason)) = &answer {
            fs::write(&refused, reason).map_err(|error| KeyFileError::Write(refused, error))?;
        }
        Ok(answer)
    }

    fn read(&self) -> Result<Option<Content>, KeyFileError> {
        match fs::read(self.path()) {
            Ok(line) => Content::parse(&Zeroizing::new(line), &self.path()).map(Some),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(KeyFileError::Read(self.path(), error)),
        }
    }

    fn write(&self, line: &str, replace: bool) -> Result<(), KeyFileError> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
            file.write_all(line.as_bytes())?;
            file.as_file().sync_all()?;
            if replace {
                file.persist(self.path())?;
            } else {
                file.persist_noclobber(self.path())?;
            }
            File::open(&self.dir)?.sync_all()
        };
        write().map_err(|error| KeyFileError::Write(self.path(), error))
    }
}

/// Blanks the blocks of a file that was replaced, on filesystems that write in place.
fn overwrite(mut file: File) -> io::Result<()> {
    let metadata = file.metadata()?;
    // Another name for it is someone's backup.
    if metadata.nlink() == 0 {
        io::copy(&mut io::repeat(0).take(metadata.len()), &mut file)?;
    }
    file.sync_all()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::LocalKey;

    #[tokio::test]
    async fn the_file_is_private_and_never_replaced_by_a_new_key() {
        let dir = tempfile::tempdir().unwrap();
        let file = KeyFile::in_dir(dir.path());
        assert!(file.load().await.unwrap().is_none());
        file.create().await.unwrap();
        let mode = file.path().metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600);

        fs::write(file.path(), format!("{PLAIN}00")).unwrap();
        assert!(file.create().await.is_err());
        assert!(matches!(file.load().await, Err(KeyFileError::Format(_))));
    }

    #[tokio::test]
    async fn the_key_moves_between_holders_and_opens_only_with_its_own() {
        let dir = tempfile::tempdir().unwrap();
        let holder = |byte: Option<u8>| byte.map(|byte| LocalKey::provider(&[byte; 32]).unwrap());
        let file = |now, before| KeyFile::in_dir(dir.path()).held_by(holder(now), holder(before));
        let key = *file(None, None).create().await.unwrap().0.expose();

        for (now, before) in [(Some(1), None), (Some(2), Some(1)), (None, Some(2))] {
            for file in [file(now, before), file(now, None)] {
                assert_eq!(*file.load().await.unwrap().unwrap().0.expose(), key);
                let text = fs::read_to_string(file.path()).unwrap();
                assert_eq!(text.contains(&hex::encode(key)), now.is_none());
                assert_eq!(file.is_wrapped().unwrap(), now.is_some());
            }
            if now.is_some() {
                assert!(file(None, None).load().await.is_err());
                assert!(file(Some(9), None).load().await.is_err());
            }
        }
    }
}
