//! A connector at its addresses, and which of its tools a request uses.

use bulkhead_protocol::{egress::Endpoint, gateway::Call};

use super::{
    Addresses, BaseUrl, Definition, Host, Invalid, Refusal, Tool, UrlTemplate, body, mcp,
    request::{Request, Segment, fold},
    route::Reading,
};

#[derive(Debug, Clone)]
pub struct Service<'a> {
    definition: &'a Definition,
    addresses: Addresses,
    /// One for each of the definition's hosts.
    urls: Vec<BaseUrl>,
}

#[derive(Debug, Clone)]
pub struct Match<'a> {
    /// For [`Auth::present`](super::Auth::present).
    pub host: &'a Host,
    pub intent: Intent<'a>,
}

#[derive(Debug, Clone)]
pub enum Intent<'a> {
    /// Classify it again, with its body.
    NeedsBody,
    Tool(&'a Tool),
    /// `tools/call`, with the tool's name.
    McpTool(String),
    /// What an MCP client needs to talk at all, `tools/list` included. It uses no tool.
    McpProtocol,
}

impl Definition {
    /// Fails if the file leaves a URL to the admin that `addresses` lacks.
    pub fn at(&self, addresses: &Addresses) -> Result<Service<'_>, Invalid> {
        let either = |set: &Option<BaseUrl>, own: &Option<BaseUrl>| set.clone().or(own.clone());
        let addresses = Addresses {
            base_url: either(&addresses.base_url, &self.base_url),
            login_url: either(&addresses.login_url, &self.login_url),
        };
        let is_self_hosted = addresses.base_url != self.base_url;
        let fill = |url: &UrlTemplate| {
            let missing = |setting| format!("the connector `{}` needs a `{setting}`", self.name);
            url.fill(&addresses).map_err(missing).map_err(Invalid::new)
        };
        let urls = self.hosts.iter().map(|host| match &host.self_hosted_url {
            Some(url) if is_self_hosted => fill(url),
            _ => fill(&host.url),
        });
        let urls = urls.collect::<Result<_, _>>()?;
        for url in self.auth.iter().flat_map(|auth| auth.urls()) {
            fill(url)?;
        }
        Ok(Service {
            definition: self,
            addresses,
            urls,
        })
    }
}

impl<'a> Service<'a> {
    /// Where credentials go. If these change, consent is void.
    pub fn urls(&self) -> &[BaseUrl] {
        &self.urls
    }

    pub fn endpoints(&self, private: bool) -> Vec<Endpoint> {
        let mut endpoints = Vec::new();
        for url in &self.urls {
            let endpoint = Endpoint {
                host: url.host.clone(),
                port: url.port,
                tls: url.tls,
                private,
            };
            if !endpoints.contains(&endpoint) {
                endpoints.push(endpoint);
            }
        }
        endpoints
    }

    /// `template` is one of this definition's.
    pub fn url(&self, template: &UrlTemplate) -> String {
        let url = template.fill(&self.addresses);
        url.map(String::from).unwrap_or_default()
    }

    /// Where to ask an MCP server for its tools.
    pub fn mcp(&self) -> Option<(&'a Host, &BaseUrl)> {
        let first = self.definition.hosts.first().zip(self.urls.first());
        first.filter(|_| self.definition.is_mcp)
    }

    /// Whether one of its URLs has the call's scheme, host and port.
    pub fn serves(&self, call: &Call) -> bool {
        self.urls.iter().any(|url| serves(url, call))
    }

    /// `body` is the call's, decoded. The answer does not depend on which tools are on, so a broad
    /// tool never stands in for a narrower one that is off.
    pub fn classify(&self, call: &Call, body: Option<&[u8]>) -> Result<Match<'a>, Refusal> {
        let definition = self.definition;
        if !self.serves(call) {
            return Err(Refusal::NoTool);
        }
        let request = Request::parse(call, &definition.forbidden)?;
        let (index, path) = self.host_of(call, &request.path)?;
        let host = &definition.hosts[index];
        if definition.is_mcp {
            if !path.is_empty() {
                return Err(Refusal::NoTool);
            }
            let intent = mcp::classify(definition, &request, body)?;
            return Ok(Match { host, intent });
        }

        let tool = self.tool_of(index, &request, path)?;
        let format = body::Format::of(&request)?.filter(|_| !tool.streams);
        let intent = match (format, body) {
            (Some(_), None) => Intent::NeedsBody,
            (Some(format), Some(body)) => {
                format.check(&request, body, &definition.forbidden)?;
                Intent::Tool(tool)
            }
            (None, _) => Intent::Tool(tool),
        };
        Ok(Match { host, intent })
    }

    /// The host with the longest URL takes all that is below it. Otherwise a pattern of git's, such
    /// as `/{owner}/{repo}/info/refs`, could reach into an API on the same server.
    fn host_of<'p>(
        &self,
        call: &Call,
        path: &'p [Segment],
    ) -> Result<(usize, &'p [Segment]), Refusal> {
        let covers = |url: &BaseUrl, same: fn(&str, &Segment) -> bool| {
            url.segments().count() <= path.len()
                && url.segments().zip(path).all(|(own, seen)| same(own, seen))
        };
        let (index, url) = (self.urls.iter().enumerate())
            .filter(|(_, url)| serves(url, call))
            .filter(|(_, url)| covers(url, |own, seen| fold(own) == fold(&seen.raw)))
            .max_by_key(|(_, url)| url.segments().count())
            .ok_or(Refusal::NoTool)?;
        if !covers(url, |own, seen| own == seen.raw) {
            return Err(Refusal::NoTool);
        }
        Ok((index, &path[url.segments().count()..]))
    }

    /// A route wins if it fits to the letter, and is narrower than each route of another tool that
    /// a lenient server could take the request for.
    fn tool_of(
        &self,
        host: usize,
        request: &Request,
        path: &[Segment],
    ) -> Result<&'a Tool, Refusal> {
        let (mut exact, mut lenient) = (Vec::new(), Vec::new());
        for tool in self.definition.tools.iter().filter(|t| t.host == host) {
            for route in &tool.routes {
                let fit = |reading| Ok(route.fit(request, path, reading)?.map(|fit| (tool, fit)));
                exact.extend(fit(Reading::Exact)?);
                lenient.extend(fit(Reading::Lenient)?);
            }
        }
        let winner = exact.iter().find(|(tool, fit)| {
            let mut rivals = lenient.iter().filter(|(other, _)| other.name != tool.name);
            rivals.all(|(_, rival)| fit.is_narrower_than(rival))
        });
        match winner {
            Some((tool, _)) => Ok(tool),
            None if exact.is_empty() => Err(Refusal::NoTool),
            None => Err(Refusal::Ambiguous),
        }
    }
}

fn serves(url: &BaseUrl, call: &Call) -> bool {
    (&url.host, url.port, url.tls) == (&call.host, call.port, call.tls)
}
