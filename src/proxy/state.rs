//! What every part of a running pooler shares.

use std::sync::Arc;

use crate::catalog::Catalog;
use crate::config::{Config, Published};
use crate::pool::metering::{Meter, Recent, Statements};
use crate::pool::{Listeners, Pools};
use crate::proxy::auth::{Authenticator, SetupError};
use crate::proxy::clients::Clients;
use crate::proxy::consoles::Consoles;
use crate::proxy::relay::{Destinations, Greetings};
use crate::util::Control;
use crate::util::memory::Memory;

pub(crate) struct State {
    pub(crate) published: Arc<Published>,
    pub(crate) auth: Authenticator,
    pub(crate) pools: Arc<Pools>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) clients: Clients,
    pub(crate) destinations: Destinations,
    pub(crate) greetings: Greetings,
    pub(crate) consoles: Consoles,
    pub(crate) listeners: Arc<Listeners>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) meter: Arc<Meter>,
    pub(crate) recent: Recent,
    pub(crate) statements: Statements,
    pub(crate) service: Control,
}

impl State {
    pub(crate) fn new(config: Config) -> Result<Arc<Self>, SetupError> {
        let auth = Authenticator::new(&config)?;
        let memory = Memory::new(config.memory);
        let published = Arc::new(Published::new(config));
        let (pools, meter) = (Arc::new(Pools::new(published.clone())), Arc::<Meter>::default());
        Ok(Arc::new(Self {
            catalog: Arc::new(Catalog::new(published.clone(), pools.clone(), meter.clone())),
            listeners: Listeners::new(published.clone()),
            published,
            auth,
            pools,
            memory,
            clients: Clients::new(meter.clone()),
            meter,
            destinations: Destinations::default(),
            greetings: Greetings::default(),
            consoles: Consoles::default(),
            recent: Recent::default(),
            statements: Statements::default(),
            service: Control::default(),
        }))
    }
}
