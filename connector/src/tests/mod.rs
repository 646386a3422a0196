mod files;
mod imports;
mod mcp;
mod mcp_properties;
mod permits;
mod properties;
mod requests;

use bulkhead_protocol::{SandboxId, gateway::Call};
use url::Url;

use super::{Addresses, Definition, Intent, Refusal, built_in};

const BASE: &str = "https://forge.test";

fn definition(name: &str) -> &'static Definition {
    let mut all = built_in().iter().map(|each| &each.definition);
    all.find(|each| each.name == name).unwrap()
}

fn addresses(base: &str) -> Addresses {
    Addresses {
        base_url: Some(base.parse().unwrap()),
        login_url: None,
    }
}

/// `line` is a method and a path, which is sent as it is.
fn call(origin: &str, line: &str, headers: &[(&str, &str)]) -> Call {
    let (method, path) = line.split_once(' ').unwrap();
    let origin = Url::parse(origin).unwrap();
    let owned = |(name, value): &(&str, &str)| (name.to_string(), value.to_string());
    Call {
        sandbox: SandboxId::random(),
        host: origin.host_str().unwrap().parse().unwrap(),
        port: origin.port_or_known_default().unwrap(),
        tls: origin.scheme() == "https",
        method: method.into(),
        path: path.into(),
        headers: headers.iter().map(owned).collect(),
        body: None,
    }
}

/// The tool's name, at [`BASE`].
fn tool_with(
    definition: &Definition,
    line: &str,
    headers: &[(&str, &str)],
    body: &str,
) -> Result<String, Refusal> {
    let service = definition.at(&addresses(BASE)).unwrap();
    let found = service.classify(&call(BASE, line, headers), Some(body.as_bytes()))?;
    Ok(match found.intent {
        Intent::Tool(tool) => tool.name.clone(),
        Intent::McpTool(name) => name,
        Intent::McpProtocol => "(protocol)".into(),
        Intent::NeedsBody => panic!("it had the body"),
    })
}

fn tool(definition: &Definition, line: &str) -> Result<String, Refusal> {
    tool_with(definition, line, &[], "")
}

/// A file with a tool for each route.
fn file_of<S: AsRef<str>>(tools: &[(S, S)]) -> String {
    let table = |(name, route): &(S, S)| {
        format!(
            "[[tools]]\nname = '{}'\nroutes = ['{}']\n",
            name.as_ref(),
            route.as_ref()
        )
    };
    let tools: String = tools.iter().map(table).collect();
    format!("version = 1\nname = 'test'\n[[auth]]\nname = 'token'\nkind = 'bearer'\n{tools}")
}
