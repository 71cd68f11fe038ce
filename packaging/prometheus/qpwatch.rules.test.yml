# promtool test rules qpwatch.rules.test.yml
#
# Most tests compare everything that fires, so each also shows that no other alert does.
rule_files: [qpwatch.rules.yml]
evaluation_interval: 1m

tests:
  - name: a job that is stuck and quiet on several nodes raises one alert, and a namesake of another user its own
    interval: 1m
    input_series:
      - {series: 'qpwatch_job_qps{instance="n1",rack="a",job_id="7",uid="1",state="stuck"}', values: '4x10 stale'}
      - {series: 'qpwatch_job_qps{instance="n2",rack="b",job_id="7",uid="1",state="stuck"}', values: '1x10 stale'}
      - {series: 'qpwatch_job_qps{instance="n3",job_id="7",uid="2",state="stuck"}', values: '1x10 stale'}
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
              description: &job '`qpwatch job ID` names the likeliest node and rank.'
          - exp_labels: {job_id: "7", uid: "2", severity: critical}
            exp_annotations:
              summary: Job 7 of uid 2 has stuck QPs on 1 node(s).
              description: *job
    promql_expr_test:
      - expr: &firing 'count by (alertname, job_id, instance) (ALERTS{alertstate="firing"})'
        eval_time: 5m
        exp_samples: [{labels: '{alertname="QpwatchJobStuck",job_id="7"}', value: 2}]
      - {expr: *firing, eval_time: 12m, exp_samples: []}

  - name: a job is quiet only if no node of it works
    interval: 1m
    input_series:
      - {series: 'qpwatch_job_quiet{instance="n1",job_id="7",uid="1"}', values: '1x10'}
      - {series: 'qpwatch_job_quiet{instance="n2",job_id="7",uid="1"}', values: '1x10'}
      - {series: 'qpwatch_job_state{instance="n3",job_id="7",uid="1",state="suspended"}', values: '1x10'}
      - {series: 'qpwatch_job_quiet{instance="n1",job_id="8",uid="1"}', values: '1x10'}
      - {series: 'qpwatch_job_state{instance="n2",job_id="8",uid="1",state="working"}', values: '1x10'}
      - {series: 'qpwatch_job_quiet{instance="n1",job_id="9",uid="1"}', values: '0x10'}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="QpwatchJobQuiet",job_id="7"}', value: 1}]

  - name: sight is lost when ranks stop answering or publishing, not when they end or never published
    interval: 1m
    input_series:
      - {series: 'qpwatch_job_processes{instance="n1",job_id="lost",uid="1",visibility="observed"}', values: '4x19 stale'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="lost",uid="1",visibility="no-vfs"}', values: '_x20 4x20'}
      - {series: 'qpwatch_job_processes{instance="n2",job_id="lost",uid="1",visibility="observed"}', values: '4x19 stale'}
      - {series: 'qpwatch_job_processes{instance="n2",job_id="lost",uid="1",visibility="no-vfs"}', values: '_x20 4x20'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="part",uid="1",visibility="observed"}', values: '4x19 3x20'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="part",uid="1",visibility="denied"}', values: '_x20 1x20'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="mute",uid="1",visibility="unresponsive"}', values: '1x40'}
      - {series: 'qpwatch_job_state{instance="n1",job_id="mute",uid="1",state="suspended"}', values: '1x40'}
      - {series: 'qpwatch_job_state{instance="n2",job_id="mute",uid="1",state="waiting"}', values: '1x40'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="suspended",uid="1",visibility="unresponsive"}', values: '4x40'}
      - {series: 'qpwatch_job_state{instance="n1",job_id="suspended",uid="1",state="suspended"}', values: '1x40'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="never",uid="1",visibility="no-vfs"}', values: '4x40'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="mixed",uid="1",visibility="observed"}', values: '4x40'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="mixed",uid="1",visibility="no-vfs"}', values: '1x40'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="ended",uid="1",visibility="observed"}', values: '4x19 stale'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="ended",uid="1",visibility="no-vfs"}', values: '1x40'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="less",uid="1",visibility="observed"}', values: '4x19 3x20'}
      - {series: 'qpwatch_job_processes{instance="n1",job_id="less",uid="1",visibility="no-vfs"}', values: '1x40'}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="QpwatchLostSightOfJob",job_id="lost"}', value: 1}
          - {labels: '{alertname="QpwatchLostSightOfJob",job_id="part"}', value: 1}
          - {labels: '{alertname="QpwatchLostSightOfJob",job_id="mute"}', value: 1}

  - name: a stall without job series and a port's fault name their node
    interval: 1m
    input_series:
      - {series: 'qpwatch_qps{instance="n1",state="stuck"}', values: '2x10'}
      - {series: 'qpwatch_complete{instance="n1"}', values: '1x10'}
      - {series: 'qpwatch_port_fault{instance="n2",device="mlx5_0",port="1",fault="flapping"}', values: '1x10'}
      - {series: 'qpwatch_port_fault{instance="n3",device="mlx5_0",port="1",fault="flapping"}', values: '0x10'}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="QpwatchNodeStuck",instance="n1"}', value: 1}
          - {labels: '{alertname="QpwatchPortFault",instance="n2"}', value: 1}

  - name: a cluster that stops publishing has lost sight, and one that is idle or never published has not
    interval: 1m
    input_series:
      - {series: 'qpwatch_processes{cluster="lost",visibility="observed"}', values: '90x120 1x60'}
      - {series: 'qpwatch_processes{cluster="lost",visibility="no-vfs"}', values: '10x120 99x60'}
      - {series: 'qpwatch_processes{cluster="idle",visibility="observed"}', values: '90x120 0x60'}
      - {series: 'qpwatch_processes{cluster="never",visibility="observed"}', values: '0x180'}
      - {series: 'qpwatch_processes{cluster="never",visibility="no-vfs"}', values: '90x180'}
    promql_expr_test:
      - expr: count by (alertname, cluster) (ALERTS{alertstate="firing"})
        eval_time: 160m
        exp_samples: [{labels: '{alertname="QpwatchLostSightOfFleet",cluster="lost"}', value: 1}]

  - name: a daemon that is gone and one whose textfile has stopped make one alert
    interval: 1m
    input_series:
      - {series: 'qpwatch_report_timestamp_seconds{instance="well"}', values: '0+60x30'}
      - {series: 'qpwatch_report_timestamp_seconds{instance="gone"}', values: '0+60x5 stale'}
      - {series: 'qpwatch_report_timestamp_seconds{instance="stopped"}', values: '0+60x5 300x25'}
    alert_rule_test:
      - {eval_time: 5m, alertname: QpwatchAgentsSilent}
      - eval_time: 20m
        alertname: QpwatchAgentsSilent
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 2 node(s) have stopped reporting, and are not watched.
              description: The dashboard lists them. Look at `systemctl status qpwatch` there.

  - name: only a lasting cost is reported
    interval: 1m
    input_series:
      - {series: 'qpwatch_agent_cpu_seconds_total{cluster="costly"}', values: '0+6x60'}
      - {series: 'qpwatch_agent_cpu_seconds_total{cluster="burst"}', values: '0+0.5x40 80+0.5x20'}
    promql_expr_test:
      - expr: count by (alertname, cluster) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{alertname="QpwatchAgentsCostly",cluster="costly"}', value: 1}]
