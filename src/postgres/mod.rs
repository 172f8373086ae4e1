//! Talking to one PostgreSQL server: streams, dialling, and the `landlord` schema.

pub(crate) mod dial;
pub(crate) mod net;
pub(crate) mod schema;
pub(crate) mod system_catalog;

use crate::protocol::seal::{SETTING, SealKeys, Sealer};

/// Makes a connection of our own act as a tenant, or as none with `""`, for the rest of its session.
pub(crate) async fn act_as(
    client: &impl tokio_postgres::GenericClient,
    keys: Option<&SealKeys>,
    tenant_setting: &str,
    tenant_id: &str,
) -> Result<(), tokio_postgres::Error> {
    const SET: &str = "SELECT pg_catalog.set_config($1, $2, false)";
    client.execute(SET, &[&tenant_setting, &tenant_id]).await?;
    if let Some(keys) = keys {
        let binding: String = client.query_one(Sealer::BINDING_SQL, &[]).await?.try_get(0)?;
        let seal = Sealer::new(keys, &binding).seal(tenant_id);
        client.execute(SET, &[&SETTING, &seal.as_str()]).await?;
    }
    Ok(())
}
