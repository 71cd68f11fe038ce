//! A site's commands, run on chosen events.

use std::rc::Rc;

use super::hub::Hub;

/// One `[[action]]` of the configuration.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct Action {}

pub async fn serve(_hub: Rc<Hub>) {}
