//! Keeps the samples that led up to each stall.

use std::rc::Rc;

use super::hub::Hub;

pub async fn serve(_hub: Rc<Hub>) {}
