

/// What a server connection holds.
pub(crate) struct ServerState;

impl ServerState {
    pub(crate) fn new(_parameters: Vec<(String, String)>) -> Self {
        Self
    }

    pub(crate) fn has_leftovers(&self) -> bool {
        false
    }
}
