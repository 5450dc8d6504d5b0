//! What the API's requests act on.

use std::time::Instant;

use crate::shutdown::PowerdownRequest;
use crate::vm::VmHandle;

pub struct ApiState {
    pub vm: VmHandle,
    pub powerdown: PowerdownRequest,
    pub started: Instant,
    /// The layers of the sandbox.
    pub sandbox: Vec<&'static str>,
}

impl ApiState {
    pub fn is_shutting_down(&self) -> bool {
        self.powerdown.cause().is_some()
    }
}
