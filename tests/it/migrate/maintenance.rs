//! A maintenance login that names a tenant.

use super::*;

const PLACE: &str = "select concat_ws(' ', current_database(), current_schema, current_user,
    nullif(current_setting('app.tenant_id', true), ''))";

#[tokio::test]
async fn a_maintenance_login_goes_to_the_place_of_the_tenant_that_it_names() {
    let estate = estate(0).await;
    estate.add_schema(1, "--stamp east").await;
    estate.ok("suspend t1").await;
    let jobs = format!(
        "[databases.app.maintenance]\nrole = 'migrator'\nrole_password = '{PASSWORD}'\n\
         [users.jobs]\npassword = '{PASSWORD}'\nmaintenance = true"
    );
    let pooler = estate.pooler(&jobs).await;
    let (own, shared) =
        (format!("{} t1 migrator 101", estate.east.name), format!("{} public migrator", estate.home.name));

    for startup in
        [pooler.startup("jobs.t1"), pooler.startup("jobs").parameter("options", "-c app.tenant_id=101")]
    {
        assert_eq!(startup.connect().await.unwrap().value(PLACE).await, own);
    }
    for startup in [pooler.startup("jobs.nobody"), pooler.startup("jobs.t1").parameter("app.tenant_id", "1")]
    {
        assert_eq!(startup.connect().await.err().unwrap().code, "28000");
    }

    let mut job = pooler.wire("jobs").await;
    assert_eq!(job.value(PLACE).await, shared);
    job.rows("set app.tenant_id = 101").await;
    job.rows("alter table notes add tag text").await;
    assert_eq!(job.value(PLACE).await, own);
    job.rows("set app.tenant_id = 1").await;
    assert_eq!(job.value(PLACE).await, format!("{shared} 1"));
    job.rows("reset app.tenant_id").await;
    job.rows("begin").await;
    job.rows("set local app.tenant_id = 101").await;
    assert_eq!(job.value(PLACE).await, own);
    job.rows("commit").await;
    assert_eq!(job.value(PLACE).await, shared);
}
