//! `bulkhead template`: packs, which carry a disk image across an air gap under a signature.
//!
//! An imported pack lies unpacked in `templates/NAME`, where the node finds it.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, symlink},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use bulkhead_node::IMPORTED_IMAGE;
use bulkhead_offline_bundle::{Archive, Label, Manifest, PublicKey, SigningKey, pack};
use bulkhead_server::admin::HostAct;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use secrecy::{ExposeSecret, SecretSlice};
use serde_json::{Value, json};
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::{
    admin,
    config::read_small_file,
    data_dir::DataDir,
    developer::{
        output::{Column, Format},
        template as built,
    },
    host::{require_room, require_root},
    images,
};

const KIND: &str = "template";
const MAX_NAME_BYTES: usize = 40;
const MAX_IMAGE_GIB: u64 = 256;
/// The node passes over names that start with a dot.
const PARTIAL: &str = ".partial";
const EXT4_MAGIC: (u64, [u8; 2]) = (1080, [0x53, 0xef]);

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Built(built::Command),
    /// Sign a disk image, and pack it for another appliance
    Export(Export),
    /// Verify a pack, and let every tenant create sandboxes from it
    Import(Import),
    /// List the imported templates, or with --all every one that your API key can use
    #[command(visible_alias = "list")]
    Ls {
        /// Built, built-in and imported ones; needs an API key in place of root
        #[arg(long, short, conflicts_with = "system")]
        all: bool,
        #[command(flatten)]
        whose: built::Whose,
        #[command(flatten)]
        format: Format,
    },
    /// Remove an imported template
    Rm { name: String },
}

#[derive(Debug, clap::Args)]
pub struct Export {
    /// What sandboxes will ask for
    name: String,
    /// For people to tell its builds apart by
    #[arg(long)]
    version: String,
    /// An ext4 filesystem, with no partition table
    #[arg(long, value_name = "FILE")]
    image: PathBuf,
    /// An Ed25519 private key, in PEM
    #[arg(long, value_name = "FILE")]
    signing_key: PathBuf,
    /// The pack to write, which must not exist
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, clap::Args)]
pub struct Import {
    file: PathBuf,
    /// The signer's public key, in PEM
    #[arg(long, value_name = "PUBLIC_KEY")]
    key: PathBuf,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub async fn run(self, dir: &DataDir) -> Result<ExitCode> {
        match self {
            Self::Built(command) => return command.run(dir.path()).await,
            Self::Export(export) => export.run(),
            Self::Import(import) => import.run(dir).await,
            Self::Ls { all, whose, format } if all || whose.system => {
                whose.list(dir.path(), format).await
            }
            Self::Ls { format, .. } => list(dir, format),
            Self::Rm { name } => remove(dir, name).await,
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

impl Export {
    fn run(self) -> Result<()> {
        check_name(&self.name)?;
        let pem = SecretSlice::from(read_small_file(&self.signing_key)?);
        let key = SigningKey::from_pem(pem.expose_secret()).context("cannot use --signing-key")?;
        let image = self.image.display();
        let bytes = check_image(&self.image).with_context(|| format!("cannot use {image}"))?;
        let output = std::path::absolute(&self.output)?;
        ensure!(!output.exists(), "{} exists already", output.display());
        require_room(&output, bytes)?;

        let contents = tempfile::tempdir()?;
        symlink(
            self.image.canonicalize()?,
            contents.path().join(IMPORTED_IMAGE),
        )?;
        let label = Label {
            kind: KIND.into(),
            name: self.name,
            version: self.version,
            created: OffsetDateTime::now_utc().truncate_to_second(),
        };
        let manifest = pack(contents.path(), label, &key, &output)?;
        let (output, signer) = (output.display(), &manifest.signer);
        let text = format!("Wrote {output}, signed by the key with the fingerprint\n{signer}");
        self.format.either(&describe(&manifest)?, &text)
    }
}

impl Import {
    async fn run(self, dir: &DataDir) -> Result<()> {
        let key = PublicKey::from_pem(&read_small_file(&self.key)?).context("cannot use --key")?;
        let templates = lock(dir)?;
        let partial = dir.templates().join(PARTIAL);
        let refusing = || format!("refusing {}", self.file.display());
        let archive = Archive::open(&self.file, &key).with_context(refusing)?;
        let home = check_pack(dir, archive.manifest()).with_context(refusing)?;
        let manifest = archive.unpack(&partial).with_context(refusing)?;
        let imported = async {
            check_image(&partial.join(IMPORTED_IMAGE)).with_context(refusing)?;
            let act = HostAct::ImportTemplate {
                name: manifest.label.name.clone(),
                version: manifest.label.version.clone(),
                signer: manifest.signer.clone(),
            };
            record(dir, &act).await?;
            let how = match home.exists() {
                true => RenameFlags::RENAME_EXCHANGE,
                false => RenameFlags::RENAME_NOREPLACE,
            };
            renameat2(AT_FDCWD, &partial, AT_FDCWD, &home, how)?;
            anyhow::Ok(templates.sync_all()?)
        };
        imported.await.and(discard_partial(dir))?;
        let Label { name, version, .. } = &manifest.label;
        let text = format!("Imported {name} {version}. The node offers it within seconds.");
        self.format.either(&describe(&manifest)?, &text)
    }
}

/// Returns where it belongs.
fn check_pack(dir: &DataDir, manifest: &Manifest) -> Result<PathBuf> {
    let label = &manifest.label;
    label.require_kind(KIND)?;
    check_name(&label.name)?;
    let home = dir.templates().join(&label.name);
    // An old pack keeps its good signature, and its flaws.
    if let Ok(Manifest { label: present, .. }) = Manifest::of_unpacked(&home) {
        ensure!(
            label.created >= present.created,
            "it is older than version {}; to go back, first run `bulkhead template rm {}`",
            present.version,
            present.name
        );
    }
    require_room(&home, manifest.total_bytes())?;
    Ok(home)
}

fn check_name(name: &str) -> Result<()> {
    let is_allowed = |it: char| matches!(it, 'a'..='z' | '0'..='9' | '-' | '_' | '.');
    ensure!(
        name.len() <= MAX_NAME_BYTES
            && name.starts_with(char::is_alphanumeric)
            && name.chars().all(is_allowed),
        "a template's name has up to {MAX_NAME_BYTES} of a-z, 0-9, `-`, `_` and `.`, and starts with a letter or digit"
    );
    ensure!(
        !images::is_built_in(name),
        "{name} is built in; choose another name"
    );
    Ok(())
}

/// Returns its size. The host never mounts an image, so only a guest can tell more.
fn check_image(path: &Path) -> Result<u64> {
    let (bytes, (offset, expected)) = (path.metadata()?.len(), EXT4_MAGIC);
    let mut magic = [0; 2];
    ensure!(
        path.is_file()
            && File::open(path)?.read_exact_at(&mut magic, offset).is_ok()
            && magic == expected,
        "the image is not a bare ext4 filesystem, as `mkfs.ext4 -d DIR FILE SIZE` makes"
    );
    ensure!(
        bytes <= MAX_IMAGE_GIB << 30,
        "the image is larger than {MAX_IMAGE_GIB} GiB"
    );
    Ok(bytes)
}

fn list(dir: &DataDir, format: Format) -> Result<()> {
    const COLUMNS: &[Column] = &[
        ("NAME", "/name"),
        ("VERSION", "/version"),
        ("CREATED", "/created_at"),
        ("MIB", "/size_mib"),
        ("SIGNER", "/signer"),
    ];
    let _lock = lock(dir).context(
        "cannot list the imported templates (for all that an API key can use, add --all)",
    )?;
    let mut templates = Vec::new();
    for entry in fs::read_dir(dir.templates())? {
        templates.push(describe(&Manifest::of_unpacked(&entry?.path())?)?);
    }
    templates.sort_by_key(|template| template["name"].to_string());
    format.list(templates, COLUMNS)
}

async fn remove(dir: &DataDir, name: String) -> Result<()> {
    check_name(&name)?;
    let templates = lock(dir)
        .context("cannot remove an imported template (for a built one, use `template delete`)")?;
    let home = dir.templates().join(&name);
    ensure!(
        home.exists(),
        "no template {name} has been imported; `bulkhead template delete` removes a built one"
    );
    record(dir, &HostAct::RemoveTemplate { name }).await?;
    fs::rename(home, dir.templates().join(PARTIAL))?;
    templates.sync_all()?;
    discard_partial(dir)
}

fn describe(
    Manifest {
        signer,
        label,
        files,
    }: &Manifest,
) -> Result<Value> {
    let image = files.iter().find(|file| file.path == IMPORTED_IMAGE);
    Ok(json!({
        "name": label.name,
        "version": label.version,
        "created_at": label.created.format(&Rfc3339)?,
        "size_mib": image.map(|image| image.size.div_ceil(1 << 20)),
        "signer": signer,
    }))
}

/// Waits for other changes to the templates, and clears away one that was interrupted.
fn lock(dir: &DataDir) -> Result<File> {
    require_root()?;
    let path = dir.path().display();
    ensure!(
        dir.node().exists(),
        "{path} has no node: name another --data-dir"
    );
    fs::create_dir_all(dir.templates())?;
    let lock = File::open(dir.templates())?;
    lock.lock()?;
    discard_partial(dir).map(|()| lock)
}

fn discard_partial(dir: &DataDir) -> Result<()> {
    let partial = dir.templates().join(PARTIAL);
    if partial.exists() {
        fs::remove_dir_all(partial)?;
    }
    Ok(())
}

/// A host with only a node has no audit log.
async fn record(dir: &DataDir, act: &HostAct) -> Result<()> {
    if dir.server().join(bulkhead_kms::KEY_FILE).exists() {
        admin::Client::new(dir.path()).record(act).await?;
    }
    Ok(())
}
