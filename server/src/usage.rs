//! What a tenant uses of its quotas. Read it under [`crate::tenants::lock`], before the
//! transaction changes a sandbox: sandboxes are counted when it commits.

use bulkhead_protocol::TenantId;
use sqlx::PgConnection;

use crate::{
    Result,
    sandboxes::Shape,
    tenants::{Quota, Quotas},
};

#[derive(Debug, sqlx::FromRow)]
pub struct Usage {
    vms: i64,
    vcpus: i64,
    memory_mib: i64,
    disk_mib: i64,
}

impl Usage {
    pub async fn of(db: &mut PgConnection, tenant: TenantId) -> Result<Self> {
        let usage = sqlx::query_as(
            "SELECT coalesce(max(vms), 0) AS vms, coalesce(max(vcpus), 0) AS vcpus,
                    coalesce(max(memory_mib), 0) AS memory_mib,
                    coalesce(max(disk_mib), 0)
                        + (SELECT coalesce(sum(size_mib), 0) FROM volumes WHERE tenant_id = $1) AS disk_mib
             FROM tenant_loads WHERE tenant_id = $1",
        );
        Ok(usage.bind(tenant).fetch_one(db).await?)
    }

    /// Refuses unless `count` more VMs of this shape fit.
    pub fn check_vms(&self, quotas: &Quotas, shape: &Shape, count: u32) -> Result<()> {
        let total = |used: i64, each: u32| used.unsigned_abs() + u64::from(each) * u64::from(count);
        quotas.check(Quota::Sandboxes, total(self.vms, 1))?;
        quotas.check(Quota::Vcpus, total(self.vcpus, shape.vcpus.into()))?;
        quotas.check(Quota::MemoryMib, total(self.memory_mib, shape.memory_mib))
    }

    pub fn check_disk(&self, quotas: &Quotas, more_mib: u64) -> Result<()> {
        quotas.check(Quota::DiskMib, self.disk_mib.unsigned_abs() + more_mib)
    }
}
