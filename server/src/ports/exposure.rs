//! Who may reach a sandbox's ports, and how requests reach them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Exposure {
    /// Whether anyone who reaches the appliance may use them. By default, as the tenant has it.
    pub public: Option<bool>,
    /// The `Host` that its servers see. `${PORT}` stands for the port.
    pub host: Option<String>,
}
