//! What a site's configuration changes in a job's verdict.

use model::report::Visibility;
use model::units::Span;

#[derive(Clone, Debug)]
pub struct Settings {
    /// How long a job may wait without traffic.
    pub quiet_after: Span,
    /// Blind spots that leave the status alone.
    pub accept: Vec<Visibility>,
}
