//! What a node needs to start guests: the kernel, the templates and Firecracker.

mod cache;
mod recipe;
#[cfg(test)]
mod tests;

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use anyhow::{Context, Result, ensure};
use bulkhead_node::{
    Images, VmmChoice,
    host::{cpu_virtualises, find_firecracker},
};
use bulkhead_offline_bundle::Release;
use bulkhead_protocol::node::INTERPRETER_TEMPLATE;
use tokio_util::sync::CancellationToken;

pub use self::cache::Cache;
use self::recipe::Recipe;
use crate::{
    config::Config,
    host::{Program, require_kvm, require_root},
    signals::stop_token,
};

static GUEST_DAEMON: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bulkhead-guest"));

const KERNEL_FILE: &str = "vmlinux";
const MMDEBSTRAP: Program = Program("mmdebstrap", "mmdebstrap");

const KERNEL: Recipe<'_> = Recipe {
    name: "kernel",
    title: "the guest kernel",
    script: include_str!("../../../packaging/recipes/kernel.sh"),
    arguments: &[],
    files: &[],
    programs: &[
        MMDEBSTRAP,
        Program("depmod", "kmod"),
        Program("xz", "xz-utils"),
        Program("zstd", "zstd"),
    ],
};

const BASE: Recipe<'_> = Recipe {
    name: "base",
    title: "the base template",
    script: include_str!("../../../packaging/recipes/base.sh"),
    arguments: &[],
    files: &[],
    programs: &[MMDEBSTRAP, Program("mkfs.ext4", "e2fsprogs")],
};

macro_rules! interpreter_sources {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../packaging/interpreter/bulkhead_interpreter/", $name)))),*]
    };
}

/// It begins with a copy of the base template, whose key is therefore part of its own.
static INTERPRETER: LazyLock<Recipe<'_>> = LazyLock::new(|| Recipe {
    name: INTERPRETER_TEMPLATE,
    title: "the code interpreter's template",
    script: include_str!("../../../packaging/recipes/code-interpreter.sh"),
    arguments: vec![&*BASE.key().leak()].leak(),
    files: interpreter_sources!(
        "__init__.py",
        "__main__.py",
        "bash.py",
        "cell.py",
        "charts.py",
        "contexts.py",
        "extension.py",
        "identity.py",
        "python.py",
        "server.py"
    ),
    programs: &[Program("apt-get", "apt"), Program("mkfs.ext4", "e2fsprogs")],
});

fn images() -> [Recipe<'static>; 3] {
    [KERNEL, BASE, *INTERPRETER]
}

const FIRECRACKER: Recipe<'_> = Recipe {
    name: "firecracker",
    title: "Firecracker",
    script: include_str!("../../../packaging/recipes/firecracker.sh"),
    arguments: &[
        "https://github.com/firecracker-microvm/firecracker/releases/download/v1.16.1/firecracker-v1.16.1-x86_64.tgz",
        "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
    ],
    files: &[],
    programs: &[Program("curl", "curl")],
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vmm {
    /// As in the configuration; else Firecracker if it boots a guest here, otherwise QEMU
    #[serde(skip)]
    Auto,
    Firecracker,
    /// Software emulation: for evaluation and tests, and no security boundary
    Qemu,
}

impl From<Vmm> for VmmChoice {
    fn from(vmm: Vmm) -> Self {
        match vmm {
            Vmm::Auto => Self::Auto,
            Vmm::Firecracker => Self::Firecracker,
            Vmm::Qemu => Self::Qemu,
        }
    }
}

#[derive(Debug, Clone, clap::Args)]
pub struct GuestOptions {
    /// What runs the sandboxes
    #[arg(long, env = "BULKHEAD_VMM", default_value = "auto")]
    pub vmm: Vmm,
    /// A directory with `firecracker` and `jailer` [default: PATH, or else the official release]
    #[arg(long, env = "BULKHEAD_FIRECRACKER_DIR", value_name = "DIR")]
    pub firecracker_dir: Option<PathBuf>,
    #[command(flatten)]
    pub cache: Cache,
}

pub struct Prepared {
    pub images: Images,
    /// `None` leaves the node to look on PATH.
    pub firecracker_dir: Option<PathBuf>,
}

/// `bulkhead prepare`: makes what is missing, and prints the directories that hold the images.
pub async fn prepare(guests: &GuestOptions) -> Result<()> {
    require_root()?;
    guests.prepare(&stop_token()?).await?;
    for dir in images()
        .iter()
        .filter_map(|recipe| guests.cache.find(recipe))
    {
        writeln!(io::stdout(), "{}", dir.display())?;
    }
    Ok(())
}

impl Cache {
    pub async fn fetch_firecracker(&self) -> Result<PathBuf> {
        self.ensure(&FIRECRACKER, &stop_token()?).await
    }
}

/// The guest kernel in a release's images, whichever version's recipe made it.
pub fn kernel_in(images: &Path) -> Result<PathBuf> {
    let entries = fs::read_dir(images)?.flatten();
    let mut kernels = entries.map(|entry| entry.path().join(KERNEL_FILE));
    kernels
        .find(|kernel| kernel.exists())
        .context("the bundle has no guest kernel")
}

pub fn is_built_in(template: &str) -> bool {
    [BASE.name, INTERPRETER.name].contains(&template)
}

impl GuestOptions {
    /// Fills in what the options leave open. A bundle's program never falls back to emulation.
    pub fn settle(&mut self, config: &Config) {
        let release = Release::of_this_program();
        if self.vmm == Vmm::Auto {
            let default = release.as_ref().map(|_| Vmm::Firecracker);
            self.vmm = config.node.vmm.or(default).unwrap_or(Vmm::Auto);
        }
        if self.firecracker_dir.is_none() {
            self.firecracker_dir = release.and_then(|release| release.firecracker());
        }
    }

    /// Makes whatever is missing.
    pub async fn prepare(&self, stop: &CancellationToken) -> Result<Prepared> {
        let firecracker_dir = self.prepare_firecracker(stop).await?;
        let kernel = self.cache.ensure(&KERNEL, stop).await?;
        let base = self.cache.ensure(&BASE, stop).await?;
        let interpreter = self.cache.ensure(&INTERPRETER, stop).await?;
        let templates = [(BASE.name, base), (INTERPRETER.name, interpreter)];
        let images = Images {
            kernel: kernel.join(KERNEL_FILE),
            modules: kernel.join("modules"),
            daemon: GUEST_DAEMON,
            templates: (templates.map(|(name, dir)| (name.to_owned(), dir.join("disk.ext4"))))
                .into(),
        };
        Ok(Prepared {
            images,
            firecracker_dir,
        })
    }

    async fn prepare_firecracker(&self, stop: &CancellationToken) -> Result<Option<PathBuf>> {
        if self.vmm == Vmm::Firecracker {
            require_kvm().context("Firecracker cannot run here, though `--vmm qemu` can")?;
        }
        if let Some(dir) = &self.firecracker_dir {
            ensure!(
                find_firecracker(Some(dir)).is_some(),
                "--firecracker-dir {} does not hold both `firecracker` and `jailer`",
                dir.display()
            );
            return Ok(Some(dir.canonicalize()?));
        }
        if self.vmm == Vmm::Qemu || !cpu_virtualises() || find_firecracker(None).is_some() {
            return Ok(None);
        }
        // A failed download must not quietly leave a host that could isolate guests emulating them.
        let fetched = self.cache.ensure(&FIRECRACKER, stop).await;
        fetched
            .map(Some)
            .context("pass --firecracker-dir with a local copy, or --vmm qemu")
    }

    pub fn has_firecracker(&self) -> bool {
        find_firecracker(self.firecracker_dir.as_deref()).is_some()
            || (self.firecracker_dir.is_none() && self.cache.find(&FIRECRACKER).is_some())
    }

    pub fn has_images(&self) -> bool {
        images()
            .iter()
            .all(|recipe| self.cache.find(recipe).is_some())
    }
}
