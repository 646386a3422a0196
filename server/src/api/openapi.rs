//! The OpenAPI document, and holding requests to it.

use std::sync::Arc;

use axum::{
    extract::{MatchedPath, Request, State},
    http::Method,
    middleware::Next,
    response::Response,
};
use utoipa::{
    PartialSchema,
    openapi::{
        self, Components, Content, OpenApi, Ref, RefOr, Required, Schema,
        path::{Operation, Parameter, ParameterIn},
        schema::ArrayItems,
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};

use super::extract;
use crate::{Problem, Result};

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Bulkhead", description = "Runs AI agents' code in microVMs."),
    components(schemas(Problem)),
    security(("api_key" = [])),
)]
pub(super) struct Base;

/// Adds what every operation has in common.
pub(super) fn complete(document: &mut OpenApi) {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("api_key", bearer);
    let named = components.clone();
    for schema in components.schemas.values_mut() {
        open_flattened(schema, &named);
    }

    let schema = Ref::from_schema_name("Problem");
    let problem = openapi::Response::builder()
        .description("An error")
        .content("application/problem+json", Content::new(Some(schema)));
    components
        .responses
        .insert("Problem".into(), problem.into());
    for (path, item) in &mut document.paths.paths {
        let operations = [
            &mut item.get,
            &mut item.post,
            &mut item.put,
            &mut item.patch,
            &mut item.delete,
        ];
        for operation in operations.into_iter().flatten() {
            declare_path_parameters(path, operation);
            let problem = RefOr::Ref(Ref::from_response_name("Problem"));
            operation
                .responses
                .responses
                .insert("default".into(), problem);
        }
    }
}

/// An object that refuses unknown fields in a request has others beside it where it is flattened.
fn open_flattened(schema: &mut RefOr<Schema>, named: &Components) {
    match schema {
        RefOr::T(Schema::Object(object)) => {
            for property in object.properties.values_mut() {
                open_flattened(property, named);
            }
        }
        RefOr::T(Schema::Array(array)) => {
            if let ArrayItems::RefOrSchema(item) = &mut array.items {
                open_flattened(item, named);
            }
        }
        RefOr::T(Schema::AllOf(whole)) => {
            for part in &mut whole.items {
                if let RefOr::Ref(reference) = part
                    && let Some((_, name)) = reference.ref_location.rsplit_once('/')
                    && let Some(RefOr::T(Schema::Object(object))) = named.schemas.get(name)
                    && object.additional_properties.is_some()
                {
                    let mut open = object.clone();
                    open.additional_properties = None;
                    *part = open.into();
                }
            }
        }
        _ => {}
    }
}

/// A document in which a path's parameter is not declared is invalid.
fn declare_path_parameters(path: &str, operation: &mut Operation) {
    let names = path.split(['{', '}']).skip(1).step_by(2);
    for name in names {
        if !takes(operation, ParameterIn::Path, name) {
            let parameter = Parameter::builder()
                .name(name)
                .parameter_in(ParameterIn::Path)
                .required(Required::True)
                .schema(Some(String::schema()));
            let parameters = operation.parameters.get_or_insert_default();
            parameters.push(RefOr::T(parameter.build()));
        }
    }
}

/// Refuses a query parameter that the route's description lacks, so that a typo is never ignored.
pub(super) async fn refuse_unknown_parameters(
    State(document): State<Arc<OpenApi>>,
    route: MatchedPath,
    request: Request,
    next: Next,
) -> Result<Response> {
    if let Some(query) = request.uri().query()
        && let Some(operation) = operation(&document, route.as_str(), request.method())
        && let Some((name, _)) = form_urlencoded::parse(query.as_bytes())
            .find(|(name, _)| !takes(operation, ParameterIn::Query, name))
    {
        return Err(extract::unknown("query parameter", &name));
    }
    Ok(next.run(request).await)
}

fn operation<'a>(document: &'a OpenApi, route: &str, method: &Method) -> Option<&'a Operation> {
    let item = document.paths.paths.get(route)?;
    match *method {
        Method::GET | Method::HEAD => item.get.as_ref(),
        Method::POST => item.post.as_ref(),
        Method::PUT => item.put.as_ref(),
        Method::PATCH => item.patch.as_ref(),
        Method::DELETE => item.delete.as_ref(),
        _ => None,
    }
}

fn takes(operation: &Operation, place: ParameterIn, name: &str) -> bool {
    let mut parameters = operation.parameters.iter().flatten();
    parameters.any(
        |parameter| matches!(parameter, RefOr::T(p) if p.name == name && p.parameter_in == place),
    )
}
