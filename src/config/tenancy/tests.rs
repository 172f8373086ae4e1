//! No name or id can stand for two tenants.

use std::sync::Arc;

use super::*;

const UUID: &str = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";

fn tenant(name: &str, id: &str) -> Tenant {
    let (limits, settings) = (Arc::<Limits>::default(), Arc::<[_]>::default());
    let tier = Tier {
        name: "free".parse().unwrap(),
        limits: limits.clone(),
        total_connections: None,
        reserve: 0,
        settings: settings.clone(),
    };
    let (name, id) = (name.parse().unwrap(), id.parse().unwrap());
    Tenant {
        name,
        id,
        tier: tier.into(),
        limits,
        settings,
        placement: Arc::default(),
        status: Status::Active,
    }
}

fn user(name: &str, access: Access) -> User {
    User::new(name.parse().unwrap(), access)
}

#[test]
fn ids_that_applications_use_are_accepted() {
    for id in
        ["0", "1", "-5", UUID, "acme", "org_2NxQ", "01ARZ3NDEKTSV4RRFFQ69G5FAV", "507f1f77bcf86cd799439011"]
    {
        assert_eq!(id.parse::<TenantId>().unwrap().as_str(), id);
    }
}

#[test]
fn a_second_spelling_of_a_number_or_uuid_is_refused_with_the_first() {
    let (upper, regrouped) = (UUID.to_uppercase(), "a0ee-bc99-9c0b-4ef8-bb6d-6bb9-bd38-0a11");
    for (id, usual) in
        [("01", "1"), ("-0", "0"), ("1_000", "1000"), ("0x1F", "31"), (&upper, UUID), (regrouped, UUID)]
    {
        let error = id.parse::<TenantId>().unwrap_err().to_string();
        assert!(error.ends_with(&format!("write \"{usual}\"")), "{error}");
    }
}

#[test]
fn punctuation_and_lookalikes_are_refused() {
    for id in ["", " 1", "1 ", "+1", "1.0", "1'", "\u{661}", &format!("{{{UUID}}}"), &"x".repeat(129)] {
        assert!(id.parse::<TenantId>().is_err(), "{id}");
    }
    for name in ["", "*", "Acme", "a.b", "\u{430}cme", "-a", &"x".repeat(64)] {
        assert!(name.parse::<TenantName>().is_err(), "{name}");
    }
}

#[test]
fn ids_that_a_column_could_hold_equal_collide() {
    for (first, second) in [("Acme", "acme"), (UUID, &UUID.replace('-', "")), ("1", "1")] {
        let mut directory = Directory::default();
        directory.put_tenant(tenant("a", first)).unwrap();
        assert!(directory.put_tenant(tenant("b", second)).is_err(), "{second}");
        assert_eq!(directory.tenant_by_id(first).unwrap().name.as_str(), "a");
        assert_eq!(directory.tenant_by_id(second).is_some(), first == second);
    }
}

#[test]
fn a_replaced_or_removed_tenant_gives_up_its_id() {
    let mut directory = Directory::default();
    directory.put_tenant(tenant("a", "1")).unwrap();
    directory.put_tenant(tenant("a", "2")).unwrap();
    assert!(directory.tenant_by_id("1").is_none());
    directory.remove_tenant("a");
    directory.put_tenant(tenant("b", "2")).unwrap();
    assert_eq!(directory.tenants().len(), 1);
}

#[test]
fn a_dotted_login_has_one_meaning() {
    let service = || Access::Service(Membership::All);
    let mut directory = Directory::default();
    directory.put_user(user("web", service())).unwrap();
    directory.put_user(user("john.doe", Access::Admin)).unwrap();
    directory.put_user(user("john", Access::Admin)).unwrap();
    let resolve = |login| directory.resolve_login(login).map(|(user, tenant)| (user.name.as_str(), tenant));
    assert_eq!(resolve("web.acme"), Some(("web", Some("acme"))));
    assert_eq!(resolve("john.doe"), Some(("john.doe", None)));
    assert_eq!(resolve("john.acme"), None);

    assert!(directory.put_user(user("web.acme", Access::Admin)).is_err());
    assert!(directory.put_user(user("john", service())).is_err());
    directory.remove_user("john.doe");
    directory.put_user(user("john", service())).unwrap();
}
