//! Moving entries' encrypted parts to the newest version of their tenant's key.

use bulkhead_protocol::TenantId;

use super::{chain::secret_mac, seal::seal, secret};
use crate::{App, Result, keys};

const BATCH: i64 = 1000;

#[derive(sqlx::FromRow)]
struct Row {
    seq: i64,
    mac: Vec<u8>,
    secret: Vec<u8>,
    secret_mac: Vec<u8>,
}

pub(crate) async fn reseal(app: &App, tenant: TenantId) -> Result<()> {
    seal(app).await?;
    let mut after = 0;
    loop {
        let key = keys::secrets(app, tenant).await?;
        let entries: Vec<Row> = sqlx::query_as(
            "SELECT seq, mac, secret, secret_mac FROM audit_entries
             WHERE tenant_id = $1 AND seq > $2 AND (secret, secret_mac) IS NOT NULL ORDER BY seq LIMIT $3",
        )
        .bind(tenant)
        .bind(after)
        .bind(BATCH)
        .fetch_all(app.db.pool())
        .await?;
        let Some(last) = entries.last() else {
            return Ok(());
        };
        after = last.seq;

        let (mut seqs, mut secrets, mut macs) = (Vec::new(), Vec::new(), Vec::new());
        for Row {
            seq,
            mac,
            secret,
            secret_mac: found,
        } in entries
        {
            // An entry that has been tampered with stays as it is, for verification to find.
            if found == secret_mac(&app.audit.key, &mac, &secret)
                && let Some(secret) = secret::reseal(&key, &secret)
            {
                seqs.push(seq);
                macs.push(secret_mac(&app.audit.key, &mac, &secret));
                secrets.push(secret);
            }
        }
        sqlx::query(
            "UPDATE audit_entries e SET secret = s.secret, secret_mac = s.mac
             FROM unnest($2::bigint[], $3::bytea[], $4::bytea[]) AS s (seq, secret, mac)
             WHERE e.tenant_id = $1 AND e.seq = s.seq",
        )
        .bind(tenant)
        .bind(seqs)
        .bind(secrets)
        .bind(macs)
        .execute(app.db.pool())
        .await?;
    }
}
