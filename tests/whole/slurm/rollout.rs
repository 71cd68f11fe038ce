//! The plugin that preloads the bridge in every task, on nodes and in containers that have it or not.

use serde_json::Value;

use super::OWNER;
use super::cluster::{CGROUP, Cluster, LAB, sh, shell};
use crate::support::json;
use crate::support::node::isolated;
use crate::support::ucx::{PERFTEST_LOOP, cache};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
const BRIDGE: &str = "/usr/lib/qpwatch/libqpwatch_bridge.so";
const LIBM: &str = "/lib/x86_64-linux-gnu/libm.so.6";
/// Prints the task's preloads, or "none" if the variable is unset.
const SHOW: &str = "/bin/sh -c 'echo ${LD_PRELOAD-none}'";

/// A cluster with the shipped line in its plugstack.conf, behind a stand-in for pyxis. Only n1 has the package.
fn half_rolled_out() -> Cluster {
    let cluster = Cluster::start("", CGROUP);
    cluster.build_package();
    sh(
        0,
        &format!(
            "set -e; cd {LAB}
            cc -shared -fPIC -o container.so '{CHECKOUT}/tests/data/container-plugin.c'
            echo required {LAB}/container.so | cat - packaging/slurm/plugstack.conf >/etc/slurm/plugstack.conf

            mkdir -p image/bin image/etc image/usr/lib/qpwatch; mkdir -m 1777 image/tmp
            cp /bin/sh image/bin
            cp --parents {LIBM} $(ldd /bin/sh bin/qpwatch package/lib/qpwatch/*bridge.so | grep -o '/lib[^ ]*[.]so[.][0-9]' | sort -u) image
            grep -e ^root -e ^nobody /etc/passwd >image/etc/passwd; cp /etc/group image/etc"
        ),
    );
    // A /usr/lib/qpwatch of the machine's own must not show on n2.
    sh(0, &format!("mkdir -p {LAB}/no-package; mknod {LAB}/no-package/qpwatch c 0 0"));
    for (node, layer) in [("n1", "package/lib"), ("n2", "no-package")] {
        cluster.on(node, &format!("mount -t overlay -o lowerdir={LAB}/{layer}:/usr/lib package /usr/lib"));
    }
    cluster
}

/// Runs a batch script on n1, in a job of both nodes, and gives all that the job printed.
#[track_caller]
fn output_of(cluster: &Cluster, environment: &str, script: &str) -> Vec<String> {
    cluster.install("script", script);
    let id = sh(OWNER, &format!("{environment} sbatch --parsable -N2 -o {LAB}/out/%j.log {LAB}/bin/script"));
    let state = crate::support::wait_for("the job to end", || {
        let state = sh(0, &format!("squeue -h -t all -j {id} -o %T"));
        ["COMPLETED", "FAILED"].contains(&state.as_str()).then_some(state)
    });
    let output = cluster.log(&format!("out/{id}.log"));
    assert_eq!(state, "COMPLETED", "{output}");
    output.lines().map(str::to_owned).collect()
}

fn doctor(cluster: &Cluster, node: &str) -> (i32, Value) {
    json(&mut shell(0, &format!("nsenter -m -p -u -t {} qpwatch doctor --json", cluster.daemon_pid(node))))
}

/// What `doctor` finds wrong with the node, which must be one thing.
#[track_caller]
fn problem(cluster: &Cluster, node: &str) -> String {
    let diagnosis = doctor(cluster, node).1;
    let failed: Vec<_> =
        diagnosis["checks"].as_array().unwrap().iter().filter(|check| check["status"] != "ok").collect();
    assert_eq!(failed.len(), 1, "{diagnosis}");
    format!("{}: {}", failed[0]["name"].as_str().unwrap(), failed[0]["detail"].as_str().unwrap())
}

#[test]
#[ignore = "needs root, cgroups, Slurm and UCX"]
fn a_node_with_the_package_watches_every_task_and_one_without_prints_nothing() {
    isolated(|| {
        let cluster = half_rolled_out();
        let script = format!("{SHOW}\nsrun -N1 -w n1 {SHOW}\nsrun -N1 -w n2 {SHOW}");
        assert_eq!(output_of(&cluster, "", &script), [BRIDGE, BRIDGE, "none"]);
        let both = format!("{LIBM}:{BRIDGE}");
        assert_eq!(output_of(&cluster, &format!("LD_PRELOAD={LIBM}"), &script), [&both, &both, LIBM]);
        assert_eq!(output_of(&cluster, "QPWATCH_DISABLE=yes", &script), ["none"; 3]);
        let late = format!("QPWATCH_DISABLE=1 srun -N1 -w n1 --export=ALL,LD_PRELOAD={BRIDGE}:{LIBM} {SHOW}");
        assert_eq!(output_of(&cluster, "", &late), [LIBM]);

        let (code, diagnosis) = doctor(&cluster, "n1");
        assert_eq!(code, 0, "{diagnosis}");
        assert!(problem(&cluster, "n2").starts_with("rollout: /usr/lib/qpwatch/spank.conf is missing"));

        // Debian's UCX has no FUSE module.
        let ucx = format!("UCX_TLS=posix,self srun nice -n 19 ucx_perftest {}", PERFTEST_LOOP.join(" "));
        let id = cluster.submit(OWNER, "-w n1", &ucx);
        cluster.wait_for_process("n1", |process| {
            process["job"] == id && process["visibility"] == "observed" && process["coverage"]["source"] == "bridge"
        });
    });
}

#[test]
#[ignore = "needs root, cgroups, Slurm and AddressSanitizer"]
fn a_sanitized_program_runs_unchanged_with_its_own_options() {
    isolated(|| {
        let cluster = half_rolled_out();
        // Its own defaults hide those that the bridge offers.
        let source = r#"const char *__asan_default_options(void) { return "detect_leaks=0"; } int main(void) {}"#;
        sh(0, &format!("echo '{source}' | cc -fsanitize=address -o {LAB}/bin/sanitized -x c -"));
        let script = "set -e; sanitized; srun sanitized; srun -N1 -w n1 printenv ASAN_OPTIONS";
        assert_eq!(output_of(&cluster, "ASAN_OPTIONS=exitcode=9", script), ["verify_asan_link_order=0:exitcode=9"]);
    });
}

#[test]
#[ignore = "needs root, cgroups, user namespaces and Slurm"]
fn a_task_that_enters_a_container_keeps_its_preloads_and_gets_the_bridge_only_if_it_is_there() {
    isolated(|| {
        let cluster = half_rolled_out();
        let mounted = "IMAGE_MOUNT=/usr/lib/qpwatch";
        let steps = [String::new(), mounted.into(), format!("{mounted} IMAGE_PRELOAD={LIBM}")];
        let script = steps.map(|more| format!("IMAGE={LAB}/image {more} srun -N1 -w n1 {SHOW}")).join("\n");
        assert_eq!(output_of(&cluster, "", &script), ["none", BRIDGE, &format!("{LIBM}:{BRIDGE}")]);
    });
}

#[test]
#[ignore = "needs root, cgroups, user namespaces, Slurm and Apptainer"]
fn apptainer_runs_as_without_qpwatch_and_takes_the_bridge_on_request() {
    isolated(|| {
        let cluster = half_rolled_out();
        sh(0, &format!("cd {LAB}/image; mkdir -p dev proc sys var/tmp mnt; touch etc/hosts etc/localtime"));
        let exec = format!("srun -N1 -w n1 {}/apptainer/bin/apptainer --silent exec", cache().display());
        let script = [
            format!("{exec} {LAB}/image /bin/sh -c 'echo ${{LD_PRELOAD:-none}}'"),
            format!("LD_PRELOAD={LIBM} {exec} --writable {LAB}/image {SHOW}"),
            format!("SINGULARITY_BIND={LAB}/package/lib:/mnt {exec} {LAB}/image /bin/sh -c 'echo /mnt/*'"),
            format!("{exec} --bind /usr/local/bin/qpwatch {LAB}/image qpwatch run {SHOW} | grep -o libqpwatch_bridge"),
        ];
        assert_eq!(output_of(&cluster, "", &script.join("\n")), ["none", LIBM, "/mnt/qpwatch", "libqpwatch_bridge"]);
    });
}

#[test]
#[ignore = "needs root, cgroups and Slurm"]
fn a_damaged_installation_fails_no_task_and_doctor_names_the_damage() {
    isolated(|| {
        let cluster = half_rolled_out();
        let damage = |command: &str| {
            cluster.on("n1", &format!("mount --bind {LAB}/package/lib/qpwatch /usr/lib/qpwatch"));
            sh(0, &format!("cd {LAB}/package/lib/qpwatch && {command}"));
        };
        let script = format!("{SHOW}\nsrun {SHOW}");
        for command in ["truncate -s 5000 *bridge.so", "echo text >libqpwatch_bridge.so", "rm *bridge.so"] {
            damage(command);
            assert_eq!(output_of(&cluster, "", &script), ["none"; 3], "{command}");
            assert!(problem(&cluster, "n1").starts_with(&format!("rollout: {BRIDGE} cannot be preloaded")));
        }

        // As after an upgrade of Slurm to a release that the plugin does not know.
        damage(&format!(
            "sed 's/{{38,/{{0,/' {LAB}/packaging/bridge/spank.c | cc -shared -fPIC -o spank_qpwatch.so -x c -"
        ));
        assert!(problem(&cluster, "n1").contains("Incompatible Slurm plugin"));
        let output = output_of(&cluster, "", &script);
        assert_eq!(output.iter().filter(|line| *line == "none").count(), 3, "{output:?}");
    });
}
