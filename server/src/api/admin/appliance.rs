//! The operator's routes for outdated sandboxes and for certificates.

use axum::{extract::State, http::StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{Created, Listed, Operator, created, done, whole};
use crate::{
    App, Result,
    api::extract::{Json, Path},
    manage::{
        Page,
        certificates::{self, CertificateInfo, NewRequest, Request, Status},
        fleet::{self, Outdated},
        trust,
    },
};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(count_outdated))
        .routes(routes!(
            get_certificate,
            install_certificate,
            remove_certificate
        ))
        .routes(routes!(request_certificate))
        .routes(routes!(list_trusted_cas, add_trusted_cas))
        .routes(routes!(remove_trusted_ca))
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewCertificate {
    /// PEM: the certificate and its intermediates.
    chain: String,
    /// PEM. Leave it out for a certificate that answers the signing request.
    #[schema(value_type = Option<String>)]
    key: Option<SecretString>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewAuthorities {
    pem: String,
}

/// Count the sandboxes that have an old guest kernel, template or VMM
#[utoipa::path(get, path = "/v1/admin/outdated", tag = "operator",
    responses((status = OK, description = "The tenants that have any, by name", body = Page<Outdated>)))]
async fn count_outdated(State(app): State<App>, Operator(actor): Operator) -> Listed<Outdated> {
    fleet::outdated(&app, &actor).await.map(whole)
}

/// Describe the HTTPS certificate
#[utoipa::path(get, path = "/v1/admin/certificate", tag = "operator",
    responses((status = OK, description = "It, and any warnings", body = Status)))]
async fn get_certificate(
    State(app): State<App>,
    Operator(actor): Operator,
) -> Result<Json<Status>> {
    certificates::status(&app, &actor).await.map(Json)
}

/// Install an HTTPS certificate
#[utoipa::path(put, path = "/v1/admin/certificate", tag = "operator", request_body = NewCertificate,
    responses((status = OK, description = "New connections get it", body = Status)))]
async fn install_certificate(
    State(app): State<App>,
    Operator(actor): Operator,
    Json(new): Json<NewCertificate>,
) -> Result<Json<Status>> {
    let key = new.key.as_ref().map(|key| key.expose_secret().as_bytes());
    certificates::install(&app, &actor, new.chain.as_bytes(), key)
        .await
        .map(Json)
}

/// Remove the uploaded HTTPS certificate
#[utoipa::path(delete, path = "/v1/admin/certificate", tag = "operator",
    responses((status = NO_CONTENT, description = "It is gone")))]
async fn remove_certificate(
    State(app): State<App>,
    Operator(actor): Operator,
) -> Result<StatusCode> {
    certificates::remove(&app, &actor).await.map(done)
}

/// Make a key and a signing request for it
#[utoipa::path(post, path = "/v1/admin/certificate/request", tag = "operator", request_body = NewRequest,
    responses((status = CREATED, description = "The request", body = Request)))]
async fn request_certificate(
    State(app): State<App>,
    Operator(actor): Operator,
    Json(new): Json<NewRequest>,
) -> Created<Request> {
    certificates::request(&app, &actor, new).await.map(created)
}

/// List the authorities that were added for outbound calls
#[utoipa::path(get, path = "/v1/admin/trusted-cas", tag = "operator",
    responses((status = OK, description = "Oldest first", body = Page<CertificateInfo>)))]
async fn list_trusted_cas(
    State(app): State<App>,
    Operator(actor): Operator,
) -> Listed<CertificateInfo> {
    trust::list(&app, &actor).await.map(whole)
}

/// Trust the authorities in a PEM file
#[utoipa::path(post, path = "/v1/admin/trusted-cas", tag = "operator", request_body = NewAuthorities,
    responses((status = OK, description = "Those in the file", body = Page<CertificateInfo>)))]
async fn add_trusted_cas(
    State(app): State<App>,
    Operator(actor): Operator,
    Json(new): Json<NewAuthorities>,
) -> Listed<CertificateInfo> {
    trust::add(&app, &actor, new.pem.as_bytes())
        .await
        .map(whole)
}

/// Stop trusting an authority
#[utoipa::path(delete, path = "/v1/admin/trusted-cas/{sha256}", tag = "operator",
    responses((status = NO_CONTENT, description = "It is gone")))]
async fn remove_trusted_ca(
    State(app): State<App>,
    Operator(actor): Operator,
    Path(sha256): Path<String>,
) -> Result<StatusCode> {
    trust::remove(&app, &actor, &sha256).await.map(done)
}
