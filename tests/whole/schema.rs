//! The JSON Schemas: current, true to real output, and open to what later versions add.

use serde_json::{Value, json};

use super::support::daemon::Setup;
use super::support::node::Node;
use super::support::{self, qpwatch};

fn committed(object: &str) -> Value {
    let file = format!("{}/schema/{object}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_str(&std::fs::read_to_string(file).unwrap()).unwrap()
}

/// The schema without its room for additions, which would also hide whatever it has left out.
fn closed(mut schema: Value) -> Value {
    fn close(part: &mut Value) {
        if part.get("properties").is_some() {
            part["additionalProperties"] = false.into();
        }
        if let Some(words) = part.get("examples").cloned() {
            part["enum"] = words;
        }
    }
    schema["$defs"].as_object_mut().unwrap().values_mut().for_each(close);
    close(&mut schema);
    schema
}

fn errors(schema: &Value, instance: &Value) -> Vec<String> {
    let validator = jsonschema::options().should_validate_formats(true).build(schema).unwrap();
    validator.iter_errors(instance).map(|error| error.to_string()).collect()
}

#[test]
fn the_committed_schemas_are_those_of_the_types() {
    for object in ["report", "event"] {
        let generated = support::json(qpwatch().args(["generate", "schema", object])).1;
        assert!(generated == committed(object), "run: qpwatch generate schema {object} > schema/{object}.json");
    }
}

#[test]
#[ignore = "needs FUSE"]
fn real_reports_and_events_fit_as_do_later_additions_but_broken_ones_do_not() {
    let node = Node::start("--transports rc_mlx5,dc_mlx5,rc_verbs,ud");
    let daemon = Setup::new().watch(node.parent()).start();
    node.stall(0, 0);
    let stuck = daemon.wait_for_event("stuck");
    let report = daemon.dump_all();
    let checked = support::json(qpwatch().args(["check", "--json", "-a", "-i", "1", "-p"]).arg(node.parent())).1;
    node.recover(0, 0);
    daemon.wait_for_event("recovered");
    assert_eq!(report["qps"].as_array().unwrap().len(), 32);

    for (object, real) in [("report", vec![report.clone(), checked]), ("event", daemon.events())] {
        let schema = closed(committed(object));
        real.iter().for_each(|one| assert_eq!(errors(&schema, one), [""; 0], "{one}"));
    }
    for (object, real, word, number) in
        [("report", report, "/qps/0/state", "/qps/0/pid"), ("event", stuck, "/event", "/pid")]
    {
        let fits_with = |pointer: &str, value: Value| {
            let mut changed = real.clone();
            changed["added_later"] = json!([1]);
            *changed.pointer_mut(pointer).unwrap() = value;
            errors(&committed(object), &changed).is_empty()
        };
        assert!(fits_with(word, json!("added-later")));
        assert!(!fits_with(word, json!(7)) && !fits_with(number, json!("7")) && !fits_with("/time", json!("noon")));
    }
}
