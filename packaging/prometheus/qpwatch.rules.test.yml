# promtool test rules qpwatch.rules.test.yml
#
# Each test compares everything that fires, so it also shows that no other alert does.
# Only the tests named "with max_jobs" have series of jobs. The others have what the default settings give.
rule_files: [qpwatch.rules.yml]
group_eval_order: [qpwatch, qpwatch-fleet]
evaluation_interval: 1m

tests:
  - name: a stall raises an alert for each node and one for the cluster, until it ends
    interval: 1m
    input_series:
      - {series: 'qpwatch_qps{instance="n1",state="stuck"}', values: '0x2 2x7 0x10'}
      - {series: 'qpwatch_qps{instance="n2",state="stuck"}', values: '0x2 1x7 0x10'}
      - {series: 'qpwatch_complete{instance="n1"}', values: '1x20'}
      - {series: 'qpwatch_complete{instance="n2"}', values: '1x20'}
    alert_rule_test:
      - eval_time: 5m
        alertname: QpwatchJobStuck
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A job has stuck QPs on 2 node(s).
              description: The dashboard lists the nodes, and `qpwatch dump` there names the job.
    promql_expr_test:
      - expr: &firing 'count by (alertname, cluster, job_id, instance) (ALERTS{alertstate="firing"})'
        eval_time: 2m
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="QpwatchJobStuck"}', value: 1}
          - {labels: '{alertname="QpwatchNodeStuck",instance="n1"}', value: 1}
          - {labels: '{alertname="QpwatchNodeStuck",instance="n2"}', value: 1}
      - {expr: *firing, eval_time: 11m}

  - name: with max_jobs or without, a hung job raises one alert, and the time that it loses another
    interval: 1m
    input_series:
      - {series: 'qpwatch_hung_jobs{instance="n1",certain="true"}', values: '1x60 0x10'}
      - {series: 'qpwatch_job_hung{instance="n1",job_id="7",uid="1"}', values: '1x60 stale'}
      - {series: 'qpwatch_job_quiet{instance="n1",job_id="7",uid="1"}', values: '1x60 stale'}
      - {series: 'qpwatch_hung_jobs{instance="n2",certain="false"}', values: '1x60 0x10'}
      - {series: 'qpwatch_hung_node_seconds_total{instance="n1"}', values: '0+7200x60 432000x10'}
    alert_rule_test:
      - eval_time: 5m
        alertname: QpwatchJobHung
        exp_alerts:
          - exp_labels: {job_id: "7", uid: "1", severity: critical}
            exp_annotations:
              summary: Job 7 of uid 1 is hung.
              description: '`qpwatch job 7` names the rank, call or link to look at first.'
          - exp_labels: {instance: n2, severity: critical}
            exp_annotations:
              summary: n2 has found 1 hung job(s).
              description: '`qpwatch events` on the node names the job.'
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="QpwatchJobHung",job_id="7"}', value: 1}
          - {labels: '{alertname="QpwatchJobHung",instance="n2"}', value: 1}
      - expr: *firing
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="QpwatchNodeHoursLost"}', value: 1}

  - name: with max_jobs, a job that is stuck on several nodes raises one alert, and a namesake of another user its own
    interval: 1m
    input_series:
      - {series: 'qpwatch_job_qps{instance="n1",rack="a",job_id="7",uid="1",state="stuck"}', values: '4x10 stale'}
      - {series: 'qpwatch_job_qps{instance="n2",rack="b",job_id="7",uid="1",state="stuck"}', values: '1x10 stale'}
      - {series: 'qpwatch_job_qps{instance="n3",job_id="7",uid="2",state="stuck"}', values: '1x10 stale'}
      - {series: 'qpwatch_job_qps{instance="n5",job_id="7;reboot",uid="2",state="stuck"}', values: '1x10 stale'}
      - {series: 'qpwatch_job_qps{instance="n3",job_id="8",uid="2",state="suspect"}', values: '9x20'}
      - {series: 'qpwatch_job_quiet{instance="n4",job_id="7",uid="1"}', values: '1x10 0x9'}
      - {series: 'qpwatch_qps{instance="n3",state="stuck"}', values: '1x10 0x9'}
      - {series: 'qpwatch_complete{instance="n3"}', values: '1x20'}
    alert_rule_test:
      - eval_time: 5m
        alertname: QpwatchJobStuck
        exp_alerts:
          - exp_labels: {job_id: "7", uid: "1", severity: critical}
            exp_annotations:
              summary: Job 7 of uid 1 has stuck QPs on 2 node(s).
              description: '`qpwatch job 7` names the likeliest node and rank.'
          - exp_labels: {job_id: "7", uid: "2", severity: critical}
            exp_annotations:
              summary: Job 7 of uid 2 has stuck QPs on 1 node(s).
              description: '`qpwatch job 7` names the likeliest node and rank.'
          - exp_labels: {job_id: "7;reboot", uid: "2", severity: critical}
            exp_annotations:
              summary: Job 7;reboot of uid 2 has stuck QPs on 1 node(s).
              description: '`qpwatch job ID` names the likeliest node and rank.'
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="QpwatchJobStuck",job_id="7"}', value: 2}
          - {labels: '{alertname="QpwatchJobStuck",job_id="7;reboot"}', value: 1}
      - {expr: *firing, eval_time: 12m}

  - name: with max_jobs, a job is quiet while every node of it is quiet or suspended
    interval: 1m
    input_series:
      - {series: 'qpwatch_job_quiet{instance="n1",job_id="hung",uid="1"}', values: '1x10 0x9'}
      - {series: 'qpwatch_job_state{instance="n1",job_id="hung",uid="1",state="waiting"}', values: '1x20'}
      - {series: 'qpwatch_job_quiet{instance="n2",job_id="hung",uid="1"}', values: '0x20'}
      - {series: 'qpwatch_job_state{instance="n2",job_id="hung",uid="1",state="suspended"}', values: '1x20'}
      - {series: 'qpwatch_job_quiet{instance="n1",job_id="works",uid="1"}', values: '1x20'}
      - {series: 'qpwatch_job_quiet{instance="n2",job_id="works",uid="1"}', values: '0x20'}
      - {series: 'qpwatch_job_state{instance="n2",job_id="works",uid="1",state="working"}', values: '1x20'}
      - {series: 'qpwatch_job_quiet{instance="n1",job_id="unseen",uid="1"}', values: '1x20'}
      - {series: 'qpwatch_job_quiet{instance="n2",job_id="unseen",uid="1"}', values: '0x20'}
      - {series: 'qpwatch_job_state{instance="n2",job_id="unseen",uid="1",state="unknown"}', values: '1x20'}
      - {series: 'qpwatch_job_quiet{instance="n1",job_id="gpu",uid="1"}', values: '1x20'}
      - {series: 'qpwatch_job_quiet{instance="n2",job_id="gpu",uid="1"}', values: '0x20'}
      - {series: 'qpwatch_job_state{instance="n2",job_id="gpu",uid="1",state="waiting"}', values: '1x20'}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="QpwatchJobQuiet",job_id="hung"}', value: 1}]
      - {expr: *firing, eval_time: 11m}

  - name: with max_jobs and no scheduler, a user's healthy jobs do not hide a quiet one
    interval: 1m
    input_series:
      - {series: 'qpwatch_job_quiet{instance="n1",uid="1"}', values: '1x10 0x9'}
      - {series: 'qpwatch_job_state{instance="n1",uid="1",state="communicating"}', values: '1x20'}
      - {series: 'qpwatch_job_quiet{instance="n2",uid="1"}', values: '0x20'}
      - {series: 'qpwatch_job_state{instance="n2",uid="1",state="working"}', values: '1x20'}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: [{labels: '{alertname="QpwatchJobQuiet"}', value: 1}]}
      - {expr: *firing, eval_time: 11m}

  - name: sight is lost for as long as processes are out of it
    interval: 1m
    input_series:
      - {series: 'qpwatch_processes_out_of_sight{instance="n1"}', values: '4x60 0x9'}
      - {series: 'qpwatch_complete{instance="n1"}', values: '0x60 1x9'}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - {expr: *firing, eval_time: 60m, exp_samples: [{labels: '{alertname="QpwatchLostSightOfJob"}', value: 1}]}
      - {expr: *firing, eval_time: 61m}

  - name: with max_jobs, a loss of sight names the job, and one that is suspended everywhere raises nothing
    interval: 1m
    input_series:
      - {series: 'qpwatch_processes_out_of_sight{instance="n1"}', values: '4x30 0x9'}
      - {series: 'qpwatch_complete{instance="n1"}', values: '0x40'}
      - {series: 'qpwatch_job_processes_out_of_sight{instance="n1",job_id="lost",uid="1"}', values: '4x30 stale'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="part",uid="1",visibility="unresponsive"}', values: '1x30 stale'}
      - {series: 'qpwatch_job_state{instance="n1",job_id="part",uid="1",state="suspended"}', values: '1x30 stale'}
      - {series: 'qpwatch_job_state{instance="n2",job_id="part",uid="1",state="waiting"}', values: '1x40'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="suspended",uid="1",visibility="unresponsive"}', values: '4x40'}
      - {series: 'qpwatch_job_state{instance="n1",job_id="suspended",uid="1",state="suspended"}', values: '1x40'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="never",uid="1",visibility="no-vfs"}', values: '4x40'}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="QpwatchLostSightOfJob",job_id="lost"}', value: 1}
          - {labels: '{alertname="QpwatchLostSightOfJob",job_id="part"}', value: 1}
      - {expr: *firing, eval_time: 32m}

  - name: the faults of ports, adapters and QPs hold while they last
    interval: 1m
    input_series:
      - {series: 'qpwatch_port_fault{instance="n1",device="mlx5_0",port="1",fault="flapping"}', values: '1x60 0x9'}
      - {series: 'qpwatch_port_fault{instance="n2",device="mlx5_0",port="1",fault="adapter"}', values: '1x60 0x9'}
      - {series: 'qpwatch_events_total{instance="n2",event="adapter-fault"}', values: '0 1x69'}
      - {series: 'qpwatch_qps_in_error{instance="n3"}', values: '3x60 0x9'}
      - {series: 'qpwatch_events_total{instance="n3",event="qp-error"}', values: '0 3x69'}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: &faults
          - {labels: '{alertname="QpwatchPortFault",instance="n1"}', value: 1}
          - {labels: '{alertname="QpwatchAdapterFault",instance="n2"}', value: 1}
          - {labels: '{alertname="QpwatchQpError",instance="n3"}', value: 1}
      - {expr: *firing, eval_time: 60m, exp_samples: *faults}
      - {expr: *firing, eval_time: 61m}

  - name: what came and went between two scrapes is told for five minutes, and a restart is not
    interval: 1m
    input_series:
      - {series: 'qpwatch_events_total{instance="n1",event="lost"}', values: '0x4 1x14 0x9'}
      - {series: 'qpwatch_events_total{instance="n1",event="qp-error"}', values: '0x4 1x14 0x9'}
      - {series: 'qpwatch_events_total{instance="n1",event="adapter-fault"}', values: '0x4 1x14 0x9'}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="QpwatchQpLost",instance="n1"}', value: 1}
          - {labels: '{alertname="QpwatchQpError",instance="n1"}', value: 1}
          - {labels: '{alertname="QpwatchAdapterFault",instance="n1"}', value: 1}
      - {expr: *firing, eval_time: 11m}
      - {expr: *firing, eval_time: 21m}

  - name: with max_jobs, the textfile of a killed daemon raises only that the node is silent, until it reports again
    interval: 1m
    input_series:
      - {series: 'qpwatch_report_timestamp_seconds{instance="n1"}', values: '0+60x5 300x113 7200+60x10'}
      - {series: 'qpwatch_complete{instance="n1"}', values: '1x130'}
      - {series: 'qpwatch_qps{instance="n1",state="stuck"}', values: '2x119 0x10'}
      - {series: 'qpwatch_qps_in_error{instance="n1"}', values: '1x119 0x10'}
      - {series: 'qpwatch_processes_out_of_sight{instance="n1"}', values: '2x119 0x10'}
      - {series: 'qpwatch_port_fault{instance="n1",device="mlx5_0",port="1",fault="down"}', values: '1x119 0x10'}
      - {series: 'qpwatch_port_fault{instance="n1",device="mlx5_0",port="1",fault="adapter"}', values: '1x119 0x10'}
      - {series: 'qpwatch_job_qps{instance="n1",job_id="7",uid="1",state="stuck"}', values: '1x119 stale'}
      - {series: 'qpwatch_job_quiet{instance="n1",job_id="8",uid="1"}', values: '1x119 stale'}
      - {series: 'qpwatch_job_quiet{instance="n1",uid="1"}', values: '1x119 stale'}
      - {series: 'qpwatch_job_processes_out_of_sight{instance="n1",job_id="9",uid="1"}', values: '1x119 stale'}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: &silent [{labels: '{alertname="QpwatchAgentsSilent"}', value: 1}]}
      - {expr: *firing, eval_time: 119m, exp_samples: *silent}
      - {expr: *firing, eval_time: 121m}

  - name: a node is silent until it reports again or is no longer a target
    interval: 1m
    input_series:
      - {series: 'qpwatch_report_timestamp_seconds{cluster="listener",instance="n1"}', values: '0+60x5 stale _x233 14400+60x10'}
      - {series: 'up{cluster="listener",instance="n1"}', values: '1x5 0x233 1x10'}
      - {series: 'qpwatch_report_timestamp_seconds{cluster="textfile",instance="n1"}', values: '0+60x5 stale _x233 14400+60x10'}
      - {series: 'up{cluster="textfile",instance="n1"}', values: '1x250'}
      - {series: 'qpwatch_report_timestamp_seconds{cluster="retired",instance="n1"}', values: '0+60x5 stale'}
      - {series: 'up{cluster="retired",instance="n1"}', values: '1x5 0x24 stale'}
      - {series: 'up{cluster="never",instance="n1"}', values: '0x250'}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - &listener {labels: '{alertname="QpwatchAgentsSilent",cluster="listener"}', value: 1}
          - &textfile {labels: '{alertname="QpwatchAgentsSilent",cluster="textfile"}', value: 1}
          - {labels: '{alertname="QpwatchAgentsSilent",cluster="retired"}', value: 1}
      - {expr: *firing, eval_time: 32m, exp_samples: [*listener, *textfile]}
      - {expr: *firing, eval_time: 239m, exp_samples: [*listener, *textfile]}
      - {expr: *firing, eval_time: 241m}

  - name: a node whose clock is an hour behind is not silent, and its faults count
    interval: 1m
    input_series:
      - {series: 'qpwatch_report_timestamp_seconds{instance="n1"}', values: '-3600+60x30'}
      - {series: 'qpwatch_qps_in_error{instance="n1"}', values: '1x30'}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: [{labels: '{alertname="QpwatchQpError",instance="n1"}', value: 1}]}

  - name: a cluster that stops publishing has lost sight until it publishes again, unlike one that is idle or never did
    interval: 1m
    input_series:
      - {series: 'qpwatch_processes{cluster="lost",visibility="observed"}', values: '90x60 30x239 90x10'}
      - {series: 'qpwatch_processes{cluster="lost",visibility="no-vfs"}', values: '10x60 70x239 10x10'}
      - {series: 'qpwatch_processes{cluster="idle",visibility="observed"}', values: '90x60 0x250'}
      - {series: 'qpwatch_processes{cluster="never",visibility="observed"}', values: '0x310'}
      - {series: 'qpwatch_processes{cluster="never",visibility="no-vfs"}', values: '90x310'}
    promql_expr_test:
      - {expr: *firing, eval_time: 80m}
      - {expr: *firing, eval_time: 95m, exp_samples: &blind [{labels: '{alertname="QpwatchLostSightOfFleet",cluster="lost"}', value: 1}]}
      - {expr: *firing, eval_time: 300m, exp_samples: *blind}
      - {expr: *firing, eval_time: 302m}

  - name: only a lasting cost is reported, and only while it lasts
    interval: 1m
    input_series:
      - {series: 'qpwatch_agent_cpu_seconds_total{cluster="costly"}', values: '0+6x50 300+0.5x20'}
      - {series: 'qpwatch_agent_cpu_seconds_total{cluster="burst"}', values: '0+0.5x40 80+0.5x30'}
    promql_expr_test:
      - {expr: *firing, eval_time: 45m, exp_samples: [{labels: '{alertname="QpwatchAgentsCostly",cluster="costly"}', value: 1}]}
      - {expr: *firing, eval_time: 60m}
