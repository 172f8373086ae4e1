//! Service logins: one application pool that chooses a tenant for each transaction.

mod choosing;
mod refusals;
mod schemas;

const COUNT: &str = "select count(*) from orders";
const CHOOSE: &str = "select set_config('app.tenant_id', $1, true)";
