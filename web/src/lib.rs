//! The admin portal: pages rendered on the server, which work without JavaScript.
//!
//! It is a thin adapter. The server's subject modules authorise and audit, and a page only checks
//! a right itself before it shows a form.

mod admin_keys;
mod audit;
mod connectors;
mod context;
mod cookies;
mod guard;
mod home;
mod manual;
mod operator;
mod people;
mod templates;
mod tenant;
mod ui;
mod visitor;

use axum::{Router, middleware};
use bulkhead_server::{App, Error};

/// Every page, for the paths that the API leaves.
pub fn router(app: &App) -> Router<App> {
    let pages = home::routes()
        .merge(operator::routes())
        .merge(tenant::routes())
        .merge(templates::routes())
        .merge(connectors::routes())
        .merge(audit::routes())
        .merge(admin_keys::routes())
        .merge(people::routes())
        .merge(manual::routes())
        .layer(middleware::from_fn_with_state(
            app.clone(),
            ui::layout::with_navigation,
        ));
    let all = guard::signed_in(app, pages)
        .merge(people::public_routes())
        .merge(ui::assets::routes())
        .fallback(async || Error::not_found("page"));
    guard::protect(app, all).layer(middleware::from_fn(ui::layout::bare))
}
