//! Properties of the session core.
