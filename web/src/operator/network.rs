//! The site's settings for everything that leaves the appliance.

use askama::Template;
use axum::{Router, response::Response, routing::get};
use bulkhead_protocol::egress::{Target, parse_list};
use bulkhead_server::{
    App, Error, Result,
    network::site::{self, Mirrors, ProxySettings, Settings},
};

use crate::{
    context::Context,
    ui::{Field, Form, Input, done, page},
};

const PAGE: &str = "/operator/network";

pub fn routes() -> Router<App> {
    Router::new()
        .route("/operator/network", get(show))
        .route("/operator/network/bounds", get(bounds).post(bounds))
        .route(
            "/operator/network/resolvers",
            get(resolvers).post(resolvers),
        )
        .route("/operator/network/proxy", get(proxy).post(proxy))
        .route(
            "/operator/network/proxy/remove",
            get(remove_proxy).post(remove_proxy),
        )
        .route("/operator/network/mirrors", get(mirrors).post(mirrors))
}

#[derive(Template)]
#[template(path = "operator/network.html")]
struct Network {
    site: Settings,
}

struct Mirror<'a> {
    field: &'static str,
    label: &'static str,
    hint: &'static str,
    url: Option<&'a str>,
}

fn each_mirror<'a>(all: &'a Mirrors) -> [Mirror<'a>; 6] {
    let mirror = |field, label, url: &'a Option<String>, hint| Mirror {
        field,
        label,
        hint,
        url: url.as_deref(),
    };
    [
        mirror("pip", "pip", &all.pip, "As for --index-url."),
        mirror("npm", "npm", &all.npm, "As for --registry."),
        mirror("apt", "Debian", &all.apt, "The folder that has dists/."),
        mirror(
            "apt_security",
            "Debian security",
            &all.apt_security,
            "Set both of Debian's, or neither.",
        ),
        mirror("apt_ubuntu", "Ubuntu", &all.apt_ubuntu, ""),
        mirror(
            "docker",
            "Docker Hub",
            &all.docker,
            "For building templates. Sandboxes do not reach it.",
        ),
    ]
}

async fn show(cx: Context) -> Result<Response> {
    let site = site::get(&cx.app, cx.actor()).await?;
    page("Network", &Network { site })
}

async fn bounds(cx: Context, input: Input) -> Result<Response> {
    let site = site::get(&cx.app, cx.actor()).await?;
    let form = Form::new("Edit bounds", "Save bounds", PAGE)
        .intro("Give names, wildcards, addresses or ranges. Without a port, each means every port.")
        .loses("Connections outside the new bounds are closed at once, in every tenant.")
        .loses("A tenant whose key service or identity provider falls outside loses it, unless it is listed.")
        .fields([
            list("allow", "Tenants may allow", &site.allow)
                .hint("* is everything. If it is empty, no sandbox reaches anything."),
            list("deny", "But never", &site.deny)
                .optional()
                .hint("Include whatever leads back to the appliance, such as a load balancer, and the address of a proxy that you name."),
            list("services", "Listed services", &site.services)
                .optional()
                .placeholder("10.0.0.20:8200")
                .hint("The server may call these for any tenant, although they are outside the bounds. No sandbox can."),
        ]);
    let change = |site: &mut Settings| {
        site.allow = targets(&input, "allow")?;
        site.deny = targets(&input, "deny")?;
        site.services = targets(&input, "services")?;
        Ok(())
    };
    form.handle(&input, save(&cx, change, "The bounds are saved."))
        .await
}

async fn resolvers(cx: Context, input: Input) -> Result<Response> {
    let site = site::get(&cx.app, cx.actor()).await?;
    let field = list("resolvers", "Resolvers", &site.resolvers)
        .optional()
        .placeholder("10.0.0.53")
        .hint("Up to 4 addresses. Without any, names are resolved as on the host.");
    let form = Form::new("Edit resolvers", "Save resolvers", PAGE)
        .intro("The server's own calls use them too. If a mistake breaks single sign-on, bulkhead login-link still works.")
        .field(field);
    let change = |site: &mut Settings| {
        let text = input.text("resolvers").replace([',', ';'], " ");
        site.resolvers = text.split_whitespace().map(String::from).collect();
        Ok(())
    };
    form.handle(&input, save(&cx, change, "The resolvers are saved."))
        .await
}

async fn proxy(cx: Context, input: Input) -> Result<Response> {
    let site = site::get(&cx.app, cx.actor()).await?;
    let old = site.proxy.unwrap_or_default();
    let form = Form::new("Upstream proxy", "Save proxy", PAGE)
        .intro("Everything is tunnelled, so the proxy must allow CONNECT to port 80 and to any other that rules name.")
        .fields([
            Field::text("url", "Address")
                .value(old.url)
                .placeholder("http://proxy.example.com:3128"),
            Field::text("user", "User name")
                .optional()
                .value(old.user.unwrap_or_default()),
            Field::password("password", "Password")
                .optional()
                .hint("Left empty, it stays as long as the address and the user name do."),
            list("except", "Reach without the proxy", &old.except)
                .optional()
                .placeholder("*.corp.example\n10.0.0.0/8"),
            Field::checkbox("by_name", "The proxy filters by name", old.by_name)
                .hint("It is then asked for names, and must itself refuse the addresses that are out of bounds."),
        ]);
    let change = |site: &mut Settings| {
        site.proxy = Some(ProxySettings {
            url: input.required("url")?,
            user: input.optional("user"),
            password: input.optional("password").map(Into::into),
            except: targets(&input, "except")?,
            by_name: input.has("by_name"),
        });
        Ok(())
    };
    form.handle(&input, save(&cx, change, "The proxy is saved."))
        .await
}

async fn remove_proxy(cx: Context, input: Input) -> Result<Response> {
    cx.operate()?;
    let form = Form::new("Stop using the proxy?", "Remove proxy", PAGE)
        .loses("Sandboxes and the server connect directly, and lose what only the proxy reaches.")
        .loses("Its address, its password and the exceptions are erased.");
    let change = |site: &mut Settings| {
        site.proxy = None;
        Ok(())
    };
    form.handle(&input, save(&cx, change, "The proxy is removed."))
        .await
}

async fn mirrors(cx: Context, input: Input) -> Result<Response> {
    let site = site::get(&cx.app, cx.actor()).await?;
    let field = |mirror: Mirror| {
        Field::text(mirror.field, mirror.label)
            .optional()
            .value(mirror.url.unwrap_or_default())
            .hint(mirror.hint)
    };
    let form = Form::new("Package mirrors", "Save mirrors", PAGE)
        .intro("Give the URL of each that you have. It must need no login, and every sandbox can then reach all of its host and port.")
        .fields(each_mirror(&site.mirrors).map(field));
    let change = |site: &mut Settings| {
        site.mirrors = Mirrors {
            pip: input.optional("pip"),
            npm: input.optional("npm"),
            apt: input.optional("apt"),
            apt_security: input.optional("apt_security"),
            apt_ubuntu: input.optional("apt_ubuntu"),
            docker: input.optional("docker"),
        };
        Ok(())
    };
    form.handle(&input, save(&cx, change, "The mirrors are saved."))
        .await
}

async fn save(
    cx: &Context,
    change: impl FnOnce(&mut Settings) -> Result<()>,
    notice: &str,
) -> Result<Response> {
    site::update(&cx.app, cx.actor(), change).await?;
    done(PAGE, notice)
}

fn list(name: &'static str, label: &str, entries: &[impl ToString]) -> Field {
    let lines = Vec::from_iter(entries.iter().map(ToString::to_string));
    Field::lines(name, label).value(lines.join("\n"))
}

fn targets(input: &Input, name: &'static str) -> Result<Vec<Target>> {
    parse_list(&input.text(name)).map_err(|error| Error::invalid(error.to_string()).in_field(name))
}
