//! What a session keeps, what pins it, and what the next tenant never sees.

mod code;
mod code_refusals;
mod copy;
mod departure;
mod handover;
mod isolation;
mod limits;
mod pins;
mod protocol;
mod sequences;

const COUNT: &str = "select count(*) from orders";
