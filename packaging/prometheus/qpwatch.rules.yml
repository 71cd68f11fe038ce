# Alerts for a fleet of qpwatch daemons. docs/metrics.md explains each.
#
# A job spans many nodes, so its alerts keep only cluster, job_id and uid: one alert for each job.
# Jobs have series only where [metrics] max_jobs is set. The others share one alert without job_id and uid.
# A job id is text from a user, so only a plain one is put into a command.
# The cluster label is optional. Give it to your targets if job ids repeat between clusters.
groups:
  - name: qpwatch
    rules:
      # A daemon that was killed leaves its textfile, and what that says must raise nothing.
      # A node whose clock is behind has an old timestamp too, but it moves.
      - record: instance:qpwatch_report_frozen:seconds
        expr: |
          time() - qpwatch_report_timestamp_seconds > 300
            unless changes(qpwatch_report_timestamp_seconds[5m]) > 0

      - record: instance:qpwatch_qps_stuck_in_unnamed_jobs:sum
        expr: |
          sum without (state) (qpwatch_qps{state="stuck"})
            > (sum without (state, job_id, uid) (qpwatch_job_qps{state="stuck"}) or 0 * qpwatch_complete)
            unless on (cluster, job, instance) instance:qpwatch_report_frozen:seconds

      - alert: QpwatchNodeStuck
        expr: instance:qpwatch_qps_stuck_in_unnamed_jobs:sum
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} has {{ $value }} stuck QP(s).'
          description: '`qpwatch dump` there names the job.'

      - alert: QpwatchJobStuck
        expr: |
          count by (cluster, job_id, uid) (
            qpwatch_job_qps{state="stuck"} unless on (cluster, job, instance) instance:qpwatch_report_frozen:seconds
          )
          or count by (cluster) (instance:qpwatch_qps_stuck_in_unnamed_jobs:sum)
        labels:
          severity: critical
        annotations:
          summary: '{{ if $labels.uid }}Job {{ or $labels.job_id "(none)" }} of uid {{ $labels.uid }}{{ else }}A job{{ end }} has stuck QPs on {{ $value }} node(s).'
          description: '{{ if $labels.job_id }}`qpwatch job {{ if match "^[0-9][0-9A-Za-z._+-]*$" $labels.job_id }}{{ $labels.job_id }}{{ else }}ID{{ end }}` names the likeliest node and rank.{{ else }}The dashboard lists the nodes, and `qpwatch dump` there names the job.{{ end }}'

      # One node of a hung job has these series. Without max_jobs it has only the count.
      - alert: QpwatchJobHung
        expr: |
          count by (cluster, job_id, uid) (
            qpwatch_job_hung unless on (cluster, job, instance) instance:qpwatch_report_frozen:seconds
          )
          or sum by (cluster, instance) (
            qpwatch_hung_jobs > 0
              unless on (cluster, job, instance) qpwatch_job_hung
              unless on (cluster, job, instance) instance:qpwatch_report_frozen:seconds
          )
        labels:
          severity: critical
        annotations:
          summary: '{{ if $labels.uid }}Job {{ or $labels.job_id "(none)" }} of uid {{ $labels.uid }} is hung.{{ else }}{{ $labels.instance }} has found {{ $value }} hung job(s).{{ end }}'
          description: '{{ if $labels.job_id }}`qpwatch job {{ if match "^[0-9][0-9A-Za-z._+-]*$" $labels.job_id }}{{ $labels.job_id }}{{ else }}ID{{ end }}` names the rank, call or link to look at first.{{ else }}`qpwatch events` on the node names the job.{{ end }}'

      - alert: QpwatchNodeHoursLost
        expr: sum by (cluster) (increase(qpwatch_hung_node_seconds_total[1d])) / 3600 > 100
        labels:
          severity: warning
        annotations:
          summary: 'Hung jobs lost {{ printf "%.0f" $value }} node-hours in the last day.'
          description: '`qpwatch stats --since 1d` lists the nodes and ports that were suspected.'

      # Waiting is normal while another node works, is on its GPU or cannot be judged, so all must be quiet or
      # suspended. A stuck QP and a hung job have their own alerts.
      # Without a scheduler nothing joins a job's nodes, and a user's jobs share one empty id: any quiet node counts.
      - alert: QpwatchJobQuiet
        expr: |
          count by (cluster, job_id, uid) (qpwatch_job_quiet{job_id!=""} == 1)
            unless on (cluster, job_id, uid) (
              qpwatch_job_state{state!~"waiting|suspended"}
              or (qpwatch_job_quiet == 0 unless ignoring (state) qpwatch_job_state{state="suspended"})
              or qpwatch_job_qps{state="stuck"}
              or qpwatch_job_hung
              or (qpwatch_job_quiet and on (cluster, job, instance) instance:qpwatch_report_frozen:seconds)
            )
          or count by (cluster, uid) (
            qpwatch_job_quiet{job_id=""} == 1
              unless ignoring (state) qpwatch_job_qps{state="stuck"}
              unless on (cluster, job, instance) instance:qpwatch_report_frozen:seconds
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: 'Job {{ or $labels.job_id "(none)" }} of uid {{ $labels.uid }} makes no progress on {{ $value }} node(s).'
          description: '{{ if $labels.job_id }}`qpwatch job {{ if match "^[0-9][0-9A-Za-z._+-]*$" $labels.job_id }}{{ $labels.job_id }}{{ else }}ID{{ end }}` names the ranks that differ from the others.{{ else }}It has no scheduler, so it may be at work on other nodes. `qpwatch job --hosts` looks at all of them.{{ end }}'

      # A job that is suspended on all its nodes is no loss. One that is stopped on some of them only is.
      - alert: QpwatchLostSightOfJob
        expr: |
          count by (cluster, job_id, uid) (
            (qpwatch_job_processes_out_of_sight or ignoring (visibility) qpwatch_job_processes{visibility="unresponsive"})
              unless on (cluster, job, instance) instance:qpwatch_report_frozen:seconds
          )
          unless on (cluster, job_id, uid) (
            qpwatch_job_state{state="suspended"} unless on (cluster, job_id, uid) qpwatch_job_state{state!="suspended"}
          )
          or count by (cluster) (
            qpwatch_processes_out_of_sight
              > (sum without (job_id, uid) (qpwatch_job_processes_out_of_sight) or 0 * qpwatch_complete)
              unless on (cluster, job, instance) instance:qpwatch_report_frozen:seconds
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'qpwatch can no longer read the queues of {{ if $labels.uid }}job {{ or $labels.job_id "(none)" }} of uid {{ $labels.uid }}{{ else }}a job{{ end }} on {{ $value }} node(s).'
          description: 'A stall there would go unnoticed. The dashboard lists the nodes, and `qpwatch dump` there gives the reason.'

      - alert: QpwatchPortFault
        expr: |
          qpwatch_port_fault{fault!="adapter"} == 1
            unless on (cluster, job, instance) instance:qpwatch_report_frozen:seconds
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} {{ $labels.device }}:{{ $labels.port }}: {{ $labels.fault }}.'
          description: '`qpwatch dump` there gives the details.'

      # The event counts too, as a fault can come and go between two scrapes.
      - alert: QpwatchAdapterFault
        expr: |
          group without (device, port, fault, event) (
            qpwatch_port_fault{fault="adapter"} == 1 or increase(qpwatch_events_total{event="adapter-fault"}[5m]) > 0
          )
          unless on (cluster, job, instance) instance:qpwatch_report_frozen:seconds
        labels:
          severity: warning
        annotations:
          summary: 'An RDMA adapter of {{ $labels.instance }} has a fault.'
          description: '`qpwatch events` and `qpwatch dump` there name the adapter and the fault.'

      - alert: QpwatchQpError
        expr: |
          group without (event) (qpwatch_qps_in_error > 0 or increase(qpwatch_events_total{event="qp-error"}[5m]) > 0)
            unless on (cluster, job, instance) instance:qpwatch_report_frozen:seconds
        labels:
          severity: warning
        annotations:
          summary: 'A job on {{ $labels.instance }} waits on a QP in the error state.'
          description: '`qpwatch events` there names the job and the QP.'

      # The QP is gone, so there is no state to follow: this says that it happened within 5 minutes.
      - alert: QpwatchQpLost
        expr: sum without (event) (increase(qpwatch_events_total{event="lost"}[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: 'A stalled QP on {{ $labels.instance }} was closed, or its process ended.'
          description: 'A job may have died of a transport error. `qpwatch events` there names it.'

  - name: qpwatch-fleet
    interval: 1m
    rules:
      # Absent while nothing runs, so that an idle weekend does not count as blindness.
      - record: cluster:qpwatch_processes_observed:ratio
        expr: |
          sum by (cluster) (
            qpwatch_processes{visibility="observed"}
              unless on (cluster, job, instance) instance:qpwatch_report_frozen:seconds
          )
          / (
            sum by (cluster) (
              qpwatch_processes{visibility=~"observed|unresponsive|denied|no-vfs"}
                unless on (cluster, job, instance) instance:qpwatch_report_frozen:seconds
            ) > 0
          )

      # The mean of a week. It stands still while sight is lost, or blindness would soon pass for usual.
      - record: cluster:qpwatch_processes_observed:usual_ratio
        expr: |
          last_over_time(cluster:qpwatch_processes_observed:usual_ratio[1d])
            > 2 * last_over_time(cluster:qpwatch_processes_observed:ratio[7d])
          or avg_over_time(cluster:qpwatch_processes_observed:ratio[7d])

      - alert: QpwatchLostSightOfFleet
        expr: cluster:qpwatch_processes_observed:ratio < 0.5 * cluster:qpwatch_processes_observed:usual_ratio
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: 'qpwatch sees into {{ $value | humanizePercentage }} of UCX processes, under half of its usual share.'
          description: 'Has UCX, the prolog or the node image changed? Run `qpwatch doctor` on a busy node.'

      # When a node last reported, by the server's clock. The rule reads its own result, to remember a node for as
      # long as it is a target. A target that answers without qpwatch's series is forgotten after 30 days.
      - record: instance:qpwatch_last_report:timestamp_seconds
        expr: |
          (timestamp(qpwatch_report_timestamp_seconds) unless instance:qpwatch_report_frozen:seconds)
          or qpwatch_report_timestamp_seconds
          or (last_over_time(instance:qpwatch_last_report:timestamp_seconds[1d]) and on (cluster, job, instance) up == 0)
          or (
            last_over_time(instance:qpwatch_last_report:timestamp_seconds[1d]) > time() - 30 * 86400
              and on (cluster, job, instance) up
          )

      - alert: QpwatchAgentsSilent
        expr: count by (cluster) (time() - instance:qpwatch_last_report:timestamp_seconds > 300)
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
