# For Prometheus's `rule_files`. Every worker reports the whole namespace's gauges, hence `max`, and its own
# counters, hence `sum`.
groups:
  - name: hpc-broker
    rules:
      - alert: HpcBrokerNoWorkerReady
        expr: absent(hpc_broker_ready == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No worker is running with both RabbitMQ and the database in reach
          description: Jobs run on, but nothing is submitted or announced. A worker's /readyz says what it lacks.

      - alert: HpcBrokerWorkerNotReady
        expr: hpc_broker_ready == 0 and on () max(hpc_broker_ready) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot reach RabbitMQ or the database, though other workers can"
          description: Its /readyz says which.

      - alert: HpcBrokerSiteDown
        expr: >-
          max by (cluster, site) (hpc_broker_site_up) == 0
          unless max by (cluster, site) (hpc_broker_site_login_needed) == 1
          unless max by (cluster, site) (hpc_broker_site_drained) == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: The broker cannot work on {{ $labels.site }}
          description: Its jobs wait. `hpc-broker clusters` gives the cause, and `hpc-broker check` the cure.

      - alert: HpcBrokerLoginNeeded
        expr: max by (cluster, site) (hpc_broker_site_login_needed) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.site }} waits for an operator to log in"
          description: Its jobs run on, but none is submitted or followed. Run `hpc-broker login {{ $labels.site }}`.

      - alert: HpcBrokerOutputUnreadable
        expr: sum by (site, query) (increase(hpc_broker_unreadable_rows_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The broker cannot read some of the scheduler's output on {{ $labels.site }} ({{ $labels.query }})
          description: Jobs there may not be seen to end. The worker's log quotes a row. Was the scheduler upgraded?

      - alert: HpcBrokerJobFault
        expr: sum by (stage) (increase(hpc_broker_job_faults_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The broker met an internal error in {{ $labels.stage }} a job
          description: Other jobs go on. The worker's log names the job, and has the traceback for a bug report.

      - alert: HpcBrokerDatabaseRestored
        expr: sum(increase(hpc_broker_restores_total[1h])) > 0
        labels:
          severity: warning
        annotations:
          summary: The database has gone back in time
          description: After a restore or a failover, workers compare it with the sites' spools before they submit.

      - alert: HpcBrokerJobsNotReconciled
        expr: max(hpc_broker_jobs_restored) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Jobs still wait to be compared with the sites' spools after a restore
          description: Look for a site that is down with `hpc-broker clusters`.

      - alert: HpcBrokerJobsUnfollowed
        expr: max(hpc_broker_jobs_unfollowed) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Unfinished jobs are on sites that are not in the settings
          description: Nobody follows them. `hpc-broker check` names the sites.

      - alert: HpcBrokerEventsDelayed
        expr: max(hpc_broker_outbox_age_seconds) > 60
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Events wait for over a minute to be published
          description: Look for a memory or disk alarm in RabbitMQ, or a subscriber's queue that is full or has lost its majority.

      - alert: HpcBrokerRequestsPileUp
        expr: max by (queue) (hpc_broker_queue_depth) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.queue }} queue has not been empty for ten minutes
          description: Requests come faster than they are stored. Look at the database's load, then add workers.

      - alert: HpcBrokerJobsInDoubt
        expr: max by (cluster) (hpc_broker_jobs_in_doubt) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The broker cannot tell whether {{ $labels.cluster }} took some jobs
          description: They wait until its scheduler answers. Do not submit them again under new ids.

      - alert: HpcBrokerJobsLost
        expr: sum by (cluster) (increase(hpc_broker_jobs_ended_total{state="lost"}[30m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Jobs on {{ $labels.cluster }} vanished without a record of their end
          description: Run `hpc-broker check`, and see that the compute nodes can write to the spool.

      - alert: HpcBrokerDeadLetters
        expr: max(hpc_broker_dead_letters) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Some requests were set aside as dead letters
          description: "`hpc-broker dead-letters` lists them with their causes, and replays or purges them."

      - alert: HpcBrokerSettingsNotInForce
        expr: max by (instance) (hpc_broker_settings_error + hpc_broker_settings_need_restart) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The worker {{ $labels.instance }} runs on other settings than its file has
          description: Its /healthz and its log give the cause. It would not start on a file that has an error.
