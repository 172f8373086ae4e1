//! The server side: dialling PostgreSQL and pooling the connections.

pub mod dial;
