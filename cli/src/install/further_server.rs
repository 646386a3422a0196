//! What `--appliance-key` adds: this host becomes one more server of a site that exists.

use std::{os::unix::fs::lchown, path::Path};

use anyhow::{Context, Result, bail, ensure};
use bulkhead_kms::{KEY_FILE, KeyFile};
use bulkhead_server::site_check::{self, SiteError};
use nix::unistd::User;
use secrecy::{ExposeSecret, SecretSlice};

use super::{appliance::Appliance, checks, say};
use crate::{
    admin,
    config::{Config, read_small_file},
    data_dir::{DataDir, replace_file},
    doctor::{Check, Status::Failed},
};

/// The content of the site's key file.
pub struct SiteKey(SecretSlice<u8>);

impl SiteKey {
    /// A key that this host has already counts in the place of `file`.
    pub async fn checked(file: &Path, appliance: &Appliance) -> Result<Self> {
        let Appliance { config, dir, .. } = appliance;
        let own = dir.server().join(KEY_FILE);
        let file = if own.exists() { &own } else { file };
        let key = Self(read_small_file(file)?.into());
        let finding = key.fits_site(file, config, dir).await;
        checks::report(&[Check::new("site", Failed, finding)])?;
        Ok(key)
    }

    async fn fits_site(&self, file: &Path, config: &Config, dir: &DataDir) -> Result<String> {
        let Some(database) = &config.database_url else {
            bail!(
                "a further server shares the site's PostgreSQL: first write {} with its `database_url`",
                dir.config().display()
            );
        };
        let key = KeyFile::plain_key(self.0.expose_secret(), file)?;
        ensure!(
            key.is_some()
                || config.appliance_key.is_some()
                || config.previous_appliance_key.is_some(),
            "{} is wrapped: give this host the site's [appliance_key] section, and its credential",
            file.display()
        );
        let file = file.display();
        match site_check::check(database.0.clone(), key.as_ref()).await {
            Ok(()) if key.is_some() => Ok(format!("its database fits, and {file} opens it")),
            Ok(()) => Ok("its database fits; a wrapped key is tried when the server starts".into()),
            Err(SiteError::WrongKey) => bail!("{file} does not open this database"),
            // Peer authentication admits the server's user, and not root.
            Err(SiteError::Connect(error))
                if database.0.get_socket().is_some() && error.as_database_error().is_some() =>
            {
                Ok(format!("not checked, since root is refused: {error}"))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// It never replaces a key, which might be the last copy.
    pub fn adopt(&self, dir: &DataDir, service: &User) -> Result<()> {
        let own = dir.server().join(KEY_FILE);
        if !own.exists() {
            replace_file(&own, self.0.expose_secret(), 0o600)?;
        }
        lchown(&own, Some(service.uid.as_raw()), Some(service.gid.as_raw()))
            .with_context(|| format!("cannot give {} to the server", own.display()))
    }
}

/// Only a running server can try the store, since its settings are sealed.
pub async fn check_what_it_shares(appliance: &Appliance) -> Result<()> {
    let store = appliance.admin.store().await?;
    if let Some(fault) = &store.fault {
        let place = admin::store::describe(&store);
        bail!("the site's store should be {place}, but {fault}");
    }
    let recovery_key = appliance.dir.recovery_key();
    if !recovery_key.exists() {
        say(&format!(
            "warning: this host makes no backup until you copy {} from another server",
            recovery_key.display()
        ));
    }
    Ok(())
}
