//! The admin API's handlers.

use axum::{
    Router,
    body::Body,
    extract::State,
    routing::{get, post},
};
use time::OffsetDateTime;

use super::{
    ApiKey, AuditEntry, AuditQuery, ChainReport, CreatedApiKey, Named, NewApiKey, NewLoginLink,
    Page, PageQuery, Portal, Revocation, SignInLink, Tenant, TenantChange,
};
use crate::{
    Actor::Operator,
    App, Result,
    api::{
        self,
        extract::{Json, Query},
    },
    api_keys,
    audit::{self, Chain, Filter},
    backup, custody,
    manage::admin_keys::{self, CreatedAdminKey, NewAdminKey},
    people, snapshots, tenants,
};

pub(crate) fn router(app: &App) -> Router {
    let tenants = get(list_tenants).post(create_tenant).patch(change_tenant);
    let router = Router::new()
        .route("/tenants", tenants)
        .route("/tenants/delete", post(delete_tenant))
        .route("/api-keys", get(list_api_keys).post(create_api_key))
        .route("/api-keys/revoke", post(revoke_api_key))
        .route("/admin-keys", post(create_admin_key))
        .route("/portal", get(describe_portal))
        .route("/login-links", post(create_login_link))
        .route("/keys", get(super::key::list).post(super::key::act))
        .route("/network", post(super::network::act))
        .merge(super::nodes::routes())
        .merge(super::store::routes())
        .route("/vmm-versions", get(list_vmm_versions))
        .route("/metrics", get(api::status::metrics))
        .route("/ca", get(certificate_authority))
        .route("/audit", get(list_audit))
        .route("/audit/verify", post(verify_audit))
        .route("/audit/acts", post(super::host_act::record))
        .route("/backup", post(back_up))
        .merge(api::system_templates());
    api::finish(app, router)
}

async fn list_tenants(State(app): State<App>) -> Result<Json<Vec<Tenant>>> {
    tenants::list(&mut *app.db.lookup().await?).await.map(Json)
}

async fn create_tenant(State(app): State<App>, Json(new): Json<Named>) -> Result<Json<Tenant>> {
    tenants::create(&app, &Operator, &new.name).await.map(Json)
}

async fn change_tenant(
    State(app): State<App>,
    Json(TenantChange { name, changes }): Json<TenantChange>,
) -> Result<Json<Tenant>> {
    let tenant = tenants::named(&app, &name).await?;
    Ok(Json(
        tenants::change(&app, &Operator, tenant, changes).await?,
    ))
}

async fn delete_tenant(State(app): State<App>, Json(tenant): Json<Named>) -> Result<Json<()>> {
    let tenant = tenants::named(&app, &tenant.name).await?;
    custody::delete_tenant(&app, &Operator, tenant)
        .await
        .map(Json)
}

async fn list_api_keys(
    State(app): State<App>,
    Query(tenant): Query<Named>,
) -> Result<Json<Vec<ApiKey>>> {
    let tenant = tenants::named(&app, &tenant.name).await?;
    let mut tx = app.db.tenant(tenant).await?;
    api_keys::list(&mut tx, tenant).await.map(Json)
}

async fn create_api_key(
    State(app): State<App>,
    Json(new): Json<NewApiKey>,
) -> Result<Json<CreatedApiKey>> {
    let tenant = tenants::named(&app, &new.tenant).await?;
    let now = OffsetDateTime::now_utc();
    Ok(Json(
        api_keys::create(&app, &Operator, tenant, new, now).await?,
    ))
}

async fn revoke_api_key(
    State(app): State<App>,
    Json(Revocation { tenant, id }): Json<Revocation>,
) -> Result<Json<ApiKey>> {
    let tenant = tenants::named(&app, &tenant).await?;
    Ok(Json(api_keys::revoke(&app, &Operator, tenant, id).await?))
}

async fn create_admin_key(
    State(app): State<App>,
    Query(owner): Query<AuditQuery>,
    Json(new): Json<NewAdminKey>,
) -> Result<Json<CreatedAdminKey>> {
    let owner = chain(&app, owner.tenant).await?;
    Ok(Json(admin_keys::create(&app, &Operator, owner, new).await?))
}

async fn chain(app: &App, tenant: Option<String>) -> Result<Chain> {
    match tenant {
        Some(name) => tenants::named(app, &name).await.map(Chain::Tenant),
        None => Ok(Chain::Operator),
    }
}

async fn describe_portal(State(app): State<App>) -> Result<Json<Portal>> {
    let sso = people::sso::get(&app, &Operator, Chain::Operator).await?;
    let url = sso.map(|sso| sso.portal_url);
    Ok(Json(Portal { url }))
}

async fn create_login_link(
    State(app): State<App>,
    Json(new): Json<NewLoginLink>,
) -> Result<Json<SignInLink>> {
    let realm = chain(&app, new.tenant).await?;
    people::links::create_as_root(&app, realm).await.map(Json)
}

async fn list_vmm_versions(State(app): State<App>) -> Result<Json<Vec<String>>> {
    snapshots::vmm_versions(&app).await.map(Json)
}

async fn certificate_authority(State(app): State<App>) -> Json<String> {
    Json(app.authorities.public.certificate().to_owned())
}

async fn list_audit(
    State(app): State<App>,
    Query(query): Query<AuditQuery>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<AuditEntry>>> {
    let chain = chain(&app, query.tenant).await?;
    Ok(Json(
        audit::search(&app, chain, &Filter::default(), &page).await?,
    ))
}

async fn verify_audit(State(app): State<App>) -> Result<Json<Vec<ChainReport>>> {
    audit::verify(&app).await.map(Json)
}

async fn back_up(State(app): State<App>) -> Body {
    backup::stream(&app)
}
