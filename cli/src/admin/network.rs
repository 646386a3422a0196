//! `bulkhead network`.

use std::io;

use anyhow::{Context, Result};
use bulkhead_protocol::{
    SandboxId,
    egress::{Action, Protocol},
};
use bulkhead_server::{
    admin::{NetworkAction, NetworkRequest},
    network::{
        Question,
        rules::{NewRules, OldRules},
    },
};

use super::{Client, Common, variant};
use crate::developer::output::Column;

const RULE: &[Column] = &[
    ("ACTION", "/action"),
    ("TARGET", "/target"),
    ("PROTOCOL", "/protocol"),
    ("PRIVATE", "/private"),
];
const HISTORY: &[Column] = &[("CREATED", "/created_at"), ("VOID BECAUSE", "/void")];

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Let the tenant's sandboxes reach these hosts: on ports 80 and 443, or on the port named
    Allow {
        #[command(flatten)]
        hosts: Hosts,
        /// The names may resolve to private addresses
        #[arg(long)]
        private: bool,
        /// http, tls (passed through) or tcp [default: http on 80 and 443, else tcp]
        #[arg(long, value_parser = variant::<Protocol>)]
        protocol: Option<Protocol>,
    },
    /// Forbid these hosts, whatever else allows them
    Deny(Hosts),
    /// List the tenant's rules
    #[command(visible_alias = "list")]
    Ls(Common),
    /// Remove the rules for these hosts
    #[command(visible_alias = "remove")]
    Rm {
        #[command(flatten)]
        hosts: Hosts,
        /// Only the rules that allow, or that deny
        #[arg(long, value_name = "allow|deny", value_parser = variant::<Action>)]
        action: Option<Action>,
    },
    /// Say whether a request would pass, and by which rule
    Explain {
        #[arg(value_name = "URL|HOST[:PORT]")]
        url: String,
        /// Matters for a connector's tools [default: GET]
        #[arg(long)]
        method: Option<String>,
        /// Ask for this sandbox, with its narrowing and its connectors
        #[arg(long, value_name = "ID")]
        sandbox: Option<SandboxId>,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Debug, clap::Args)]
pub struct Hosts {
    /// A name, *.name, an address, a range or a URL; `-` reads a list from standard input
    #[arg(value_name = "HOST[:PORT]", required = true)]
    hosts: Vec<String>,
    #[command(flatten)]
    common: Common,
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        let add = |action, hosts: Hosts, protocol, private| {
            let new = NewRules {
                action,
                hosts: hosts.text()?,
                protocol,
                private,
            };
            anyhow::Ok((hosts.common, NetworkAction::Add(new)))
        };
        let (Common { tenant, format }, action) = match self {
            Self::Allow {
                hosts,
                private,
                protocol,
            } => add(Action::Allow, hosts, protocol, private)?,
            Self::Deny(hosts) => add(Action::Deny, hosts, None, false)?,
            Self::Ls(common) => (common, NetworkAction::List),
            Self::Rm { hosts, action } => {
                let old = OldRules {
                    action,
                    hosts: hosts.text()?,
                };
                (hosts.common, NetworkAction::Remove(old))
            }
            Self::Explain {
                url,
                method,
                sandbox,
                common,
            } => (
                common,
                NetworkAction::Explain(sandbox, Question { url, method }),
            ),
        };
        let request = NetworkRequest { tenant, action };
        let columns = match request.action {
            NetworkAction::Explain(..) => return format.details(&client.network(&request).await?),
            NetworkAction::List => [RULE, HISTORY].concat(),
            NetworkAction::Add(_) | NetworkAction::Remove(_) => RULE.to_vec(),
        };
        format.list(client.network(&request).await?, &columns)
    }
}

impl Hosts {
    fn text(&self) -> Result<String> {
        let read = |host: &String| match host.as_str() {
            "-" => io::read_to_string(io::stdin()).context("cannot read the list as UTF-8 text"),
            _ => Ok(host.clone()),
        };
        let parts: Result<Vec<_>> = self.hosts.iter().map(read).collect();
        Ok(parts?.join("\n"))
    }
}
