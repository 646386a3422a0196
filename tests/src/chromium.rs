//! Runs the steps in `tests/browser`, which drive a real Chromium.

use std::{env::consts::ARCH, path::Path, process::Stdio, thread};

use nix::libc;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use serde_json::Value;
use tokio::{process::Command, runtime::Handle};

use crate::Finished;

/// Asserts that every step of `script` passes. `world` tells them what has been started, and Node.js
/// trusts the authorities in the file `trusted`.
pub async fn in_chromium(script: &str, world: &Value, trusted: &Path) {
    let mut node = Command::new("node");
    node.args(["--test-reporter=spec", script])
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/browser"))
        .env("BULKHEAD_TEST_WORLD", world.to_string())
        .env("NODE_EXTRA_CA_CERTS", trusted)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let runtime = Handle::current();
    // A filter lasts as long as its thread, and passes to the processes that the thread starts.
    let node = thread::spawn(move || {
        let _runtime = runtime.enter();
        seccompiler::apply_filter(&without_netlink()).unwrap();
        node.spawn().unwrap()
    });
    // Each step has a deadline of its own.
    let run = Finished::from(node.join().unwrap().wait_with_output().await.unwrap());
    println!("{}{}", run.stdout, run.stderr);
    assert_eq!(run.code, Some(0));
}

/// Chromium gives up its requests when netlink tells it of a new address, and other tests add
/// addresses to this namespace.
fn without_netlink() -> BpfProgram {
    let netlink = libc::AF_NETLINK.try_into().unwrap();
    let family = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, netlink);
    let rule = SeccompRule::new(vec![family.unwrap()]).unwrap();
    let filter = SeccompFilter::new(
        [(libc::SYS_socket, vec![rule])].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EAFNOSUPPORT.unsigned_abs()),
        ARCH.try_into().unwrap(),
    );
    filter.unwrap().try_into().unwrap()
}
