//! Reading ports from built and captured sysfs trees.
