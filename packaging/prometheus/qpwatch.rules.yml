# Alerts for a fleet of qpwatch daemons. docs/metrics.md explains each.
#
# A job spans many nodes, so its alerts keep only cluster, job_id and uid: one alert for each job.
# The cluster label is optional. Give it to your targets if job ids repeat between clusters.
groups:
  - name: qpwatch-jobs
    rules:
      - alert: QpwatchJobStuck
        expr: count by (cluster, job_id, uid) (qpwatch_job_qps{state="stuck"})
        labels:
          severity: critical
        annotations:
          summary: 'Job {{ or $labels.job_id "(none)" }} of uid {{ $labels.uid }} has stuck QPs on {{ $value }} node(s).'
          description: '`qpwatch job ID` names the likeliest node and rank.'

      # A node that only waits is normal while another works, and a stuck QP is the better news.
      - alert: QpwatchJobQuiet
        expr: |
          count by (cluster, job_id, uid) (qpwatch_job_quiet == 1)
            unless on (cluster, job_id, uid) qpwatch_job_state{state=~"communicating|working"}
            unless on (cluster, job_id, uid) qpwatch_job_qps{state="stuck"}
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: 'Job {{ or $labels.job_id "(none)" }} of uid {{ $labels.uid }} only waits on {{ $value }} node(s), and works on none.'
          description: '`qpwatch job ID` names the ranks that differ from the others.'

      # More ranks are unseen, and fewer observed, than 15 minutes ago: ranks that ended or never published are no loss.
      # Nor is a job that is suspended on all its nodes.
      - alert: QpwatchLostSightOfJob
        expr: |
          count by (cluster, job_id, uid) (
            group without (visibility) (qpwatch_job_processes{visibility="unresponsive"})
            or
            group without (visibility) (
              qpwatch_job_processes{visibility=~"denied|no-vfs"}
                unless qpwatch_job_processes{visibility=~"denied|no-vfs"}
                  <= qpwatch_job_processes{visibility=~"denied|no-vfs"} offset 15m
            )
            and ignoring (visibility) (
              qpwatch_job_processes{visibility="observed"} offset 15m
                unless qpwatch_job_processes{visibility="observed"}
                  >= qpwatch_job_processes{visibility="observed"} offset 15m
            )
          )
          unless on (cluster, job_id, uid) (
            qpwatch_job_state{state="suspended"} unless on (cluster, job_id, uid) qpwatch_job_state{state!="suspended"}
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'qpwatch can no longer see into job {{ or $labels.job_id "(none)" }} of uid {{ $labels.uid }} on {{ $value }} node(s).'
          description: 'A stall there would go unnoticed. `qpwatch dump --job ID` on such a node gives the reason.'

  - name: qpwatch-nodes
    rules:
      - alert: QpwatchNodeStuck
        expr: |
          sum without (state) (qpwatch_qps{state="stuck"})
            > (sum without (state, job_id, uid) (qpwatch_job_qps{state="stuck"}) or 0 * qpwatch_complete)
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} has stuck QPs in jobs that have no series of their own.'
          description: 'It runs more jobs than [metrics] max_jobs. `qpwatch dump` there lists them.'

      - alert: QpwatchPortFault
        expr: qpwatch_port_fault == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} {{ $labels.device }}:{{ $labels.port }}: {{ $labels.fault }}.'
          description: '`qpwatch dump` there shows the counters that grew.'

  - name: qpwatch-fleet
    interval: 1m
    rules:
      # Absent while nothing runs, so that an idle weekend does not count as blindness.
      - record: cluster:qpwatch_processes_observed:ratio
        expr: |
          sum by (cluster) (qpwatch_processes{visibility="observed"})
            / (sum by (cluster) (qpwatch_processes{visibility=~"observed|unresponsive|denied|no-vfs"}) > 0)

      - alert: QpwatchLostSightOfFleet
        expr: |
          cluster:qpwatch_processes_observed:ratio
            < 0.5 * avg_over_time(cluster:qpwatch_processes_observed:ratio[7d])
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: 'qpwatch sees into {{ $value | humanizePercentage }} of UCX processes, under half of its usual share.'
          description: 'Has UCX, the prolog or the node image changed? Run `qpwatch doctor` on a busy node.'

      # A textfile outlives its daemon, so a series that is present may still be old.
      - alert: QpwatchAgentsSilent
        expr: |
          count by (cluster) (
            max_over_time(qpwatch_report_timestamp_seconds[1h])
              unless time() - qpwatch_report_timestamp_seconds < 300
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $value }} node(s) have stopped reporting, and are not watched.'
          description: 'The dashboard lists them. Look at `systemctl status qpwatch` there.'

      - alert: QpwatchAgentsCostly
        expr: count by (cluster) (rate(qpwatch_agent_cpu_seconds_total[10m]) > 0.05)
        for: 30m
        labels:
          severity: info
        annotations:
          summary: 'qpwatch uses over 5% of a core on {{ $value }} node(s).'
          description: '`qpwatch dump --json` there shows how each process is read.'
